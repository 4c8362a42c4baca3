#include "kernels/engine/probe.h"

#include <algorithm>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "shaders/spirv.h"

namespace quern {
namespace {

// Floats for each thing that a probe reports. No matrix has more than 16 x 32 elements, though lanes may repeat them.
constexpr size_t kSection = 2048;

// Runs one subgroup, giving it the address of four sections.
template <typename MakeJob>
absl::StatusOr<std::vector<float>> RunProbe(gpu::Device& device, Shader shader, MatrixShape shape, MakeJob make_job) {
  const uint32_t lanes = device.info().facts.subgroup_size;
  const std::array<uint32_t, 10> constants = {lanes, lanes, 0, 0, 0, 0, 0, shape.m, shape.n, shape.k};
  ABSL_ASSIGN_OR_RETURN(const auto pipeline, device.Compile(Spirv(shader), constants));
  ABSL_ASSIGN_OR_RETURN(const auto buffer, device.Allocate(4 * kSection * sizeof(float), gpu::Placement::kHost));
  ABSL_ASSIGN_OR_RETURN(const auto commands, device.NewCommands(0));
  const std::span floats(reinterpret_cast<float*>(buffer->mapped()), 4 * kSection);
  std::ranges::fill(floats, -1);

  const auto job = make_job(buffer->address());
  ABSL_RETURN_IF_ERROR(commands->Begin());
  commands->Dispatch(*pipeline, std::as_bytes(std::span(&job, 1)), {1, 1, 1});
  ABSL_RETURN_IF_ERROR(commands->End());
  ABSL_RETURN_IF_ERROR(commands->Run());
  return std::vector(floats.begin(), floats.end());
}

// All of the probe's numbers are exact in F32, in any order of addition.
bool ProductIsRight(MatrixShape shape, std::span<const float> product) {
  for (uint32_t i = 0; i < shape.m * shape.n; ++i) {
    uint32_t sum = 0;
    for (uint32_t k = 0; k < shape.k; ++k) sum += (i / shape.n * shape.k + k) % 16 * ((k * shape.n + i % shape.n) % 16);
    if (std::abs(product[i] - (i + sum * 0x1p-20)) > i * 0x1p-22) return false;
  }
  return true;
}

// With g = lane / 4 and c = lane % 4 * 2. A: rows g then g + 8, each at columns c, c + 1, c + 8, c + 9. B: column g
// at those rows. The accumulator: rows g then g + 8, each at columns c, c + 1.
bool OwnershipIsKnown(std::span<const float> owned) {
  for (uint32_t lane = 0; lane < 32; ++lane) {
    const uint32_t g = lane / 4, c = lane % 4 * 2;
    const auto holds = [&](size_t matrix, size_t element, uint32_t index) {
      return owned[matrix * kSection + element * 32 + lane] == static_cast<float>(index);
    };
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t k = c + i % 2 + i / 2 * 8;
      if (!holds(0, i, 16 * g + k) || !holds(0, 4 + i, 16 * (g + 8) + k) || !holds(1, i, 8 * k + g) ||
          !holds(2, i, 8 * (g + i / 2 * 8) + c + i % 2)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<DeviceFacts> ProbeDevice(gpu::Device& device) {
  DeviceFacts facts = device.info().facts;
  struct SubnormalJob {
    gpu::Address widened;
    uint32_t bits;
  };
  ABSL_ASSIGN_OR_RETURN(
      const std::vector<float> widened,
      RunProbe(device, Shader::kProbeSubnormals, {}, [](gpu::Address out) { return SubnormalJob{out, 3}; }));
  if (widened[0] != 0x3p-24F) {
    return absl::FailedPreconditionError(
        absl::StrCat(device.info().name, " flushes subnormal half floats to zero, which would corrupt GGUF's scales"));
  }
  if (!facts.half_matrices) return facts;

  struct MatrixJob {
    gpu::Address owned, product;
    uint32_t section;
  };
  const MatrixShape shape = *facts.half_matrices;
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> report,
                        RunProbe(device, Shader::kProbeMatrix, shape, [](gpu::Address out) {
                          return MatrixJob{out, out + 3 * kSection * sizeof(float), kSection};
                        }));
  if (ProductIsRight(shape, std::span(report).last(kSection))) {
    facts.known_ownership = facts.subgroup_size == 32 && shape == MatrixShape{16, 8, 16} && OwnershipIsKnown(report);
  } else {
    LOG(WARNING) << device.info().name << " got a test product wrong, so its cooperative matrices are not used";
    facts.RemoveMatrices();
  }
  return facts;
}

}  // namespace quern
