#include "shaders/spirv.h"

#include <array>

namespace quern {
namespace {

constexpr uint32_t kVector[] = {
#include "vector.inc"
};
constexpr uint32_t kTiled[] = {
#include "tiled.inc"
};
constexpr uint32_t kCoopmat[] = {
#include "coopmat.inc"
};
constexpr uint32_t kCoopmatStaged[] = {
#include "coopmat_staged.inc"
};
constexpr uint32_t kCoopmatInt8[] = {
#include "coopmat_int8.inc"
};
constexpr uint32_t kCoopmat2[] = {
#include "coopmat2.inc"
};
constexpr uint32_t kInputs[] = {
#include "inputs.inc"
};
constexpr uint32_t kOutputs[] = {
#include "outputs.inc"
};
constexpr uint32_t kProbeMatrix[] = {
#include "probe_matrix.inc"
};
constexpr uint32_t kProbeSubnormals[] = {
#include "probe_subnormals.inc"
};

// In the order of Shader.
constexpr auto kAll =
    std::to_array<std::span<const uint32_t>>({kVector, kTiled, kCoopmat, kCoopmatStaged, kCoopmatInt8, kCoopmat2,
                                              kInputs, kOutputs, kProbeMatrix, kProbeSubnormals});

}  // namespace

std::span<const uint32_t> Spirv(Shader shader) { return kAll.at(static_cast<size_t>(shader)); }

}  // namespace quern
