// The shaders of this folder, compiled by the build.
#pragma once

#include <cstdint>
#include <span>

namespace quern {

enum class Shader : uint8_t {
  kVector,
  kTiled,
  kCoopmat,
  kCoopmatStaged,
  kCoopmatInt8,
  kCoopmat2,
  kInputs,
  kOutputs,
  kProbeMatrix,
  kProbeSubnormals,
};

std::span<const uint32_t> Spirv(Shader shader);

}  // namespace quern
