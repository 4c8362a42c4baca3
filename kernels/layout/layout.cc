#include "kernels/layout/layout.h"

#include <algorithm>

#include "kernels/formats/element.h"

namespace quern {
namespace {

using enum CodeKind;

// What the type's ScaleRule does not already say.
Layout CodesOf(WeightType type) {
  using enum WeightType;
  const auto linear = [](uint32_t bits, uint32_t zero, uint32_t field_bits) {
    return Layout{.unit_words = bits, .code_zero = zero, .field_bits = field_bits};
  };
  const auto grid = [](uint32_t index_words, uint32_t index_bits) {
    return Layout{.code = kSignedGrid, .unit_words = index_words + 1, .index_bits = index_bits, .field_bits = 4};
  };
  const auto ternary = [](uint32_t index_bits, uint32_t field_bits) {
    return Layout{kTernaryGrid, 1, 2, 9, index_bits, 0, FieldKind::kNone, field_bits};
  };
  // clang-format off
  switch (type) {
    case kQ1_0:                           return {.unit_words = 1, .code_step = 2, .code_zero = 1};
    case kQ2_0: case kTQ1_0: case kTQ2_0: return linear(2, 1, 0);
    case kQ2_K:                           return linear(2, 0, 4);
    case kQ3_K:                           return linear(3, 4, 8);
    case kQ4_0:                           return linear(4, 8, 16);
    case kQ4_1:                           return linear(4, 0, 16);
    case kQ4_K:                           return linear(4, 0, 8);
    case kQ5_0:                           return linear(5, 16, 16);
    case kQ5_1:                           return linear(5, 0, 16);
    case kQ5_K:                           return linear(5, 0, 8);
    case kQ6_K:                           return linear(6, 32, 8);
    case kQ8_0: case kQ8_1:               return linear(8, 128, 16);
    case kIQ1_S:                          return ternary(13, 3);
    case kIQ1_M:                          return ternary(16, 4);
    case kIQ2_XXS:                        return grid(1, 0);
    case kIQ2_XS:                         return grid(1, 4);
    case kIQ2_S:                          return grid(1, 8);
    case kIQ3_XXS:                        return grid(2, 0);
    case kIQ3_S:                          return grid(2, 8);
    case kIQ4_NL:                         return {.code = kNibbleTable, .unit_words = 4, .field_bits = 16};
    case kIQ4_XS:                         return {.code = kNibbleTable, .unit_words = 4, .field_bits = 8};
    case kMXFP4: case kNVFP4:             return {.code = kFp4, .unit_words = 4, .field_bits = 8};
    case WeightType::kF16:                return {.code = CodeKind::kF16, .unit_words = 16};
    case WeightType::kBF16:               return {.code = CodeKind::kBF16, .unit_words = 16};
    case WeightType::kF32:                return {.code = CodeKind::kF32, .unit_words = 32};
  }
  // clang-format on
  return {};
}

uint32_t TableWords(CodeKind code, const Codebook& book) {
  if (code == kNibbleTable) return 256;
  if (code == kSignedGrid) return book.values.size() / 4;
  return code == kTernaryGrid ? book.entries() : 0;
}

uint32_t TableWord(CodeKind code, const Codebook& book, uint32_t index) {
  uint32_t word = 0;
  if (code == kNibbleTable) {  // Two codes as half floats, over 1024.
    for (uint32_t i = 0; i < 2; ++i) {
      word |= uint32_t{FloatToHalf(static_cast<float>(book.values[index >> 4 * i & 15]) / 1024)} << 16 * i;
    }
  } else if (code == kSignedGrid) {  // Four times four magnitudes, even codes in the low half.
    for (uint32_t i = 0; i < 4; ++i) word |= 4U * book.values[4 * index + i] << (i % 2 * 16 + i / 2 * 8);
  } else {  // Eight linear codes of four bits, for a grid that is moved down.
    for (uint32_t i = 0; i < 8; ++i) word |= 4U * (book[index][i] + 1) << (i % 2 * 16 + i / 2 * 4);
  }
  return word;
}

}  // namespace

Layout LayoutOf(WeightType type) {
  Layout layout = CodesOf(type);
  if (!layout.quantized()) return layout;
  const ScaleRule rule = FormatOf(type).rule;
  layout.table_words = TableWords(layout.code, CodebookOf(type));
  layout.field = rule.field;
  layout.groups = CeilDiv(kUnitColumns, rule.group);
  layout.offsets = rule.has_offset;
  // A block's factors are repeated for each step, so that a tile is complete in itself.
  if (rule.has_factor) layout.factors = CeilDiv(kStepColumns, Info(type).block_elements) * (rule.has_offset ? 2 : 1);
  layout.scale_shift = rule.shift;
  return layout;
}

std::vector<uint32_t> DecoderTable(WeightType type) {
  const Layout layout = LayoutOf(type);
  std::vector<uint32_t> table(layout.table_words);
  for (uint32_t i = 0; i < table.size(); ++i) table[i] = TableWord(layout.code, CodebookOf(type), i);
  return table;
}

}  // namespace quern
