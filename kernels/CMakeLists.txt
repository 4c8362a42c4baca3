add_subdirectory(formats)
add_subdirectory(vulkan)

file(GLOB sources CONFIGURE_DEPENDS layout/*.cc plan/*.cc engine/*.cc)
add_library(quern_engine STATIC ${sources})
target_link_libraries(quern_engine PUBLIC
  quern_formats quern_shaders quern_vulkan absl::flat_hash_map absl::inlined_vector absl::log Threads::Threads)
set_source_files_properties(layout/pack.cc PROPERTIES COMPILE_OPTIONS -O3)
