#include "kernels/plan/variant.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"

namespace quern {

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
  if (shader == Shader::kVector || shader == Shader::kTiled || feed == Feed::kFloats) return Form::kFloats;
  if (shader == Shader::kCoopmatInt8) return Form::kInt8;
  return shader == Shader::kCoopmat2 ? Form::kHalfRows : Form::kHalfFragments;
}

bool Variant::teams_are_independent() const {
  return shader != Shader::kTiled && shader != Shader::kCoopmat2 && feed != Feed::kShared;
}

// Up to 16 KiB, which would otherwise be first-level cache.
uint32_t Variant::shared_fragments() const {
  if (!teams_are_independent()) return 0;
  const bool stages = shader == Shader::kCoopmatStaged || shader == Shader::kCoopmatInt8;
  return teams * std::clamp(stages ? 1 : 32 / teams, 1U, row_tiles * CeilDiv(tokens, 8));
}

uint32_t Variant::SharedBytes(const Layout& layout) const {
  const uint32_t rows = row_tiles * kTileRows, groups = 4 * layout.groups, offsets = layout.offsets ? 1 : 0;
  const uint32_t common = 4 * layout.table_words + 16 * kTeamLanes * shared_fragments() + 128;
  switch (shader) {
    case Shader::kVector:
      return common + teams * tokens * 4 * 9 * 16;
    case Shader::kTiled:
      return common + 32 * 4 * (teams * rows + 8) + tokens * 9 * 16;
    case Shader::kCoopmatStaged:
      return common + teams * ((rows + tokens) * 5 * 16 + rows * tokens * 4);
    case Shader::kCoopmatInt8:
      return common + teams * (rows * (32 * groups + 16 + 4 * groups * (1 + offsets)) +
                               tokens * (144 + 16 + 4 * groups * offsets) + rows * tokens * 4);
    case Shader::kCoopmat2:
      return common + 4 * (teams * rows + tokens);
    default:
      return common + (feed == Feed::kShared ? 2 * tokens * kStepColumns * 2 : feed == Feed::kFloats ? teams * 4 * 36 * 16 : 0);
  }
}

bool Variant::Fits(const DeviceFacts& facts, const Layout& layout) const {
  const uint32_t invocations = teams * kTeamLanes;
  return invocations <= facts.max_invocations && invocations % facts.subgroup_size == 0 && SharedBytes(layout) <= facts.shared_bytes;
}

std::vector<uint32_t> Variant::Constants(const DeviceFacts& facts, const Layout& layout) const {
  const bool whole_workgroup = shader == Shader::kTiled || shader == Shader::kCoopmat2;
  MatrixShape matrix = (shader == Shader::kCoopmatInt8 ? facts.int8_matrices : facts.half_matrices).value_or(MatrixShape{});
  if (shader == Shader::kCoopmat2) matrix.k = experiment & 8 ? 64 : 32;
  std::vector<uint32_t> constants = {teams * kTeamLanes, facts.subgroup_size, whole_workgroup ? teams * row_tiles : row_tiles, tokens, double_buffered,
          shared_fragments(), static_cast<uint32_t>(feed), matrix.m, matrix.n, matrix.k,
          static_cast<uint32_t>(layout.code), layout.unit_words, layout.code_step, layout.code_zero, layout.index_bits,
          layout.table_words, static_cast<uint32_t>(layout.field), layout.field_bits, layout.groups, layout.offsets,
          layout.factors, layout.scale_shift};
  constants.resize(40);
  for (uint32_t bit = 0; bit < 8; ++bit) constants.push_back(experiment >> bit & 1);
  return constants;
}

std::string Variant::Describe() const {
  constexpr std::array kShaders = {"vector", "tiled", "coopmat", "staged", "int8", "coopmat2"};
  constexpr std::array kFeeds = {"", " shared", " floats", " late"};
  return absl::StrFormat("%s %dx%dx%d%s%s", kShaders.at(static_cast<size_t>(shader)), teams, row_tiles * kTileRows, tokens,
                         kFeeds.at(static_cast<size_t>(feed)), double_buffered ? "" : " single");
}

std::vector<Variant> Menu(const DeviceFacts& facts, const Layout& layout, std::optional<Kernel> forced) {
  std::vector<Variant> menu;
  const auto wanted = [&](Kernel kernel) { return !forced || forced == kernel; };
  if (wanted(Kernel::kVector)) menu.push_back({Shader::kVector, 2, 1, 2});
  if (forced != Kernel::kVector) menu.push_back({Shader::kTiled, 2, 1, 16});
  if (wanted(Kernel::kCoopmat) && facts.half_matrices) {
    if (facts.known_ownership) {
      menu.push_back({Shader::kCoopmat, 4, 1, 8});
      menu.push_back({Shader::kCoopmat, 4, 1, 4, true, Feed::kFloats});
      menu.push_back({Shader::kCoopmat, 4, 2, 32, false});
      menu.push_back({Shader::kCoopmat, 4, 2, 64, false, Feed::kShared});
    } else {
      menu.push_back({Shader::kCoopmatStaged, 2, 1, 16});
    }
    if (facts.int8_matrices && layout.quantized()) menu.push_back({Shader::kCoopmatInt8, 2, 1, 16});
  }
  if (forced == Kernel::kCoopmat2) menu.push_back({Shader::kCoopmat2, 4, 1, 32});
  std::erase_if(menu, [&](const Variant& variant) { return !variant.Fits(facts, layout); });
  return menu;
}

}  // namespace quern
