// The one place that knows where each quantized type keeps its bits. The CPU reference and the packer both start here.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/formats/codebooks.h"
#include "kernels/formats/weight_type.h"

namespace quern {

inline constexpr uint32_t kMaxBlockElements = 256;

// What the number stored for each group means. shaders/layout.glsl has the same values.
enum class FieldKind : uint8_t {
  kNone,  // 1
  kHalf,
  kUnsigned,
  kSigned,  // One byte, two's complement.
  kOdd,     // 2n + 1
  kE8M0,    // 2^(n - 128)
  kUe4m3,
};

// A group's scale is its field times the block's factor times 2^-shift. Its offset, if any, is formed likewise.
struct ScaleRule {
  uint32_t group = 32;  // Weights that share a scale.
  FieldKind field = FieldKind::kNone;
  bool has_factor = false;
  bool has_offset = false;
  uint32_t shift = 0;
};

// A block taken apart: weight i is Scale(i / group) * codes[i] + Offset(i / group).
struct Block {
  std::array<int8_t, kMaxBlockElements> codes;
  std::array<uint16_t, kMaxBlockElements> entries;  // Of the codebook, where the type has one.
  std::array<uint16_t, 16> scale_fields;
  std::array<uint16_t, 16> offset_fields;
  uint16_t scale_factor;  // Half floats.
  uint16_t offset_factor;

  float Scale(const ScaleRule& rule, uint32_t group) const;
  float Offset(const ScaleRule& rule, uint32_t group) const;
};

struct BlockFormat {
  ScaleRule rule;
  // Fills those parts of `block` that the type has.
  void (*unpack)(const uint8_t* __restrict bytes, Block& __restrict block) = nullptr;
};

// `type` is quantized.
BlockFormat FormatOf(WeightType type);

}  // namespace quern
