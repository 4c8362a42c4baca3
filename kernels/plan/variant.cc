#include "kernels/plan/variant.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"

namespace quern {

namespace {

// As the shaders declare them.
uint32_t SharedBytes(const Variant& variant, const DeviceFacts& facts, const Layout& layout) {
  const uint32_t teams = variant.teams, tokens = variant.tokens, rows = variant.row_tiles * kTileRows;
  const uint32_t common = 4 * layout.table_words + 16 * kTeamLanes * variant.shared_fragments() + 8 * tokens + 128;
  switch (variant.shader) {
    case Shader::kVector:
      return common + teams * tokens * 4 * 9 * 16;
    case Shader::kTiled:
      return common + 32 * 4 * (teams * rows + 8) + tokens * 9 * 16;
    case Shader::kCoopmatStaged:
      return common + teams * ((rows + tokens) * 5 * 16 + rows * tokens * 4);
    case Shader::kCoopmatInt8: {
      const uint32_t groups = 4 * layout.groups, unit_bytes = facts.int8_matrices->k == 8 ? 64 : 32;
      const uint32_t offset_bytes = layout.offsets ? 4 * groups : 0;
      return common + teams * (rows * (groups * (unit_bytes + 4) + 16 + offset_bytes) +
                               tokens * (4 * (unit_bytes + 4) + 16 + offset_bytes) + rows * tokens * 4);
    }
    case Shader::kCoopmat2:
      return common + 4 * (teams * rows + tokens);
    default:
      return common + (variant.shared_x ? 2 * (tokens <= 64 ? 4 : 2) * tokens * kUnitColumns * 2 : 0);
  }
}

}  // namespace

std::string_view KernelName(Kernel kernel) {
  return std::array{"vector", "tiled", "coopmat", "coopmat2"}.at(static_cast<size_t>(kernel));
}

std::vector<Kernel> KernelsOf(const DeviceFacts& facts) {
  std::vector<Kernel> kernels = {Kernel::kVector, Kernel::kTiled};
  if (facts.half_matrices) kernels.push_back(Kernel::kCoopmat);
  if (facts.workgroup_matrices) kernels.push_back(Kernel::kCoopmat2);
  return kernels;
}

Form Variant::form() const {
  if (shader == Shader::kVector || shader == Shader::kTiled) return Form::kFloats;
  if (shader == Shader::kCoopmatInt8) return Form::kInt8;
  return shader == Shader::kCoopmat2 ? Form::kHalfRows : Form::kHalfFragments;
}

bool Variant::teams_can_divide_k() const {
  return shader != Shader::kTiled && shader != Shader::kCoopmat2 && !shared_x;
}

// Up to 16 KiB, which would otherwise be first-level cache.
uint32_t Variant::shared_fragments() const {
  if (!teams_can_divide_k()) return 0;
  const bool stages = shader == Shader::kCoopmatStaged || shader == Shader::kCoopmatInt8;
  return teams * std::clamp(stages ? 1 : 32 / teams, 1U, row_tiles * CeilDiv(tokens, 8));
}

bool Variant::Fits(const DeviceFacts& facts, const Layout& layout) const {
  const uint32_t invocations = teams * kTeamLanes;
  return tokens <= invocations && invocations <= facts.max_invocations && invocations % facts.subgroup_size == 0 &&
         SharedBytes(*this, facts, layout) <= facts.shared_bytes;
}

std::vector<uint32_t> Variant::Constants(const DeviceFacts& facts, const Layout& layout) const {
  const bool whole_workgroup = shader == Shader::kTiled || shader == Shader::kCoopmat2;
  const MatrixShape matrix =
      (shader == Shader::kCoopmatInt8 ? facts.int8_matrices : facts.half_matrices).value_or(MatrixShape{});
  // clang-format off
  return {teams * kTeamLanes, facts.subgroup_size, whole_workgroup ? teams * row_tiles : row_tiles, tokens,
          double_buffered, shared_fragments(), shared_x, matrix.m, matrix.n, matrix.k,
          static_cast<uint32_t>(layout.code), layout.unit_words, layout.code_step, layout.code_zero, layout.index_bits,
          layout.table_words, static_cast<uint32_t>(layout.field), layout.field_bits, layout.groups, layout.offsets,
          layout.factors, layout.scale_shift};
  // clang-format on
}

std::string Variant::Describe() const {
  constexpr std::array kShaders = {"vector", "tiled", "coopmat", "staged", "int8", "coopmat2"};
  return absl::StrFormat("%s %dx%dx%d%s", kShaders.at(static_cast<size_t>(shader)), teams, row_tiles * kTileRows,
                         tokens, shared_x ? " shared" : "");
}

}  // namespace quern
