#include "kernels/formats/codebooks.h"

#include <array>
#include <string_view>

namespace quern {
namespace {

template <size_t kEntries, size_t kWidth>
constexpr std::array<int8_t, kEntries * kWidth> ExpandGrid(std::array<int8_t, 8> levels, std::string_view digits) {
  std::array<int8_t, kEntries * kWidth> grid{};
  for (size_t i = 0; i < grid.size(); ++i) grid[i] = levels[digits[i + i / kWidth] - '0'];
  return grid;
}

#include "kernels/formats/grids.inc"

constexpr std::array<int8_t, 16> kIq4 = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// Twice the E2M1 values, which makes them integers. The types' scales are halved to match.
constexpr std::array<int8_t, 16> kFp4 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

}  // namespace

Codebook CodebookOf(WeightType type) {
  using enum WeightType;
  switch (type) {
    case kIQ1_S:
    case kIQ1_M:
      return {8, kIq1Grid};
    case kIQ2_XXS:
      return {8, kIq2XxsGrid};
    case kIQ2_XS:
      return {8, kIq2XsGrid};
    case kIQ2_S:
      return {8, kIq2SGrid};
    case kIQ3_XXS:
      return {4, kIq3XxsGrid};
    case kIQ3_S:
      return {4, kIq3SGrid};
    case kIQ4_NL:
    case kIQ4_XS:
      return {1, kIq4};
    case kMXFP4:
    case kNVFP4:
      return {1, kFp4};
    default:
      return {};
  }
}

}  // namespace quern
