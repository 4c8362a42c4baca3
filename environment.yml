name: quern
channels:
  - conda-forge
dependencies:
  # Build
  - cxx-compiler=2.0.0
  - gxx=15.3
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - glslang=16.6.0
  - spirv-tools=2026.4
  - patchelf=0.19
  # Libraries
  - libgrpc=1.83.1
  - libprotobuf=7.35.1
  - libabseil=20260526.0
  - libvulkan-loader=1.4.341
  - libvulkan-headers=1.4.341
  - vulkan-memory-allocator=3.3.0
  - prometheus-cpp=1.3.0
  - cli11=2.7.2
  - xxhash=0.8.3
  - nlohmann_json=3.12.0
  # Tests and lint
  - gtest=1.17.0
  - gmock=1.17.0
  - mesa-lavapipe=26.2.3
  - vulkan-validation-layers=1.4.341
  - clang-tools=22.1
  - clang-22=22.1 # For the built-in headers that clang-tidy needs.
  - buf=1.66.0
  - grpcurl=1.9.3
  - shellcheck=0.11.0
