// How each type lies in GPU memory. shaders/layout.glsl draws the tile and is the other half of this agreement.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "kernels/formats/operation.h"
#include "kernels/formats/rounding.h"
#include "kernels/formats/unpack.h"

namespace quern {

inline constexpr uint32_t kTileRows = 16;
inline constexpr uint32_t kStepColumns = 128;
inline constexpr uint32_t kUnitColumns = 32;
inline constexpr uint32_t kTeamLanes = 32;

enum class CodeKind : uint8_t {
  kLinear,       // An unsigned number of unit_words bits.
  kFp4,          // E2M1, its bits placed to become a half float.
  kNibbleTable,  // Four-bit indices, looked up two at a time.
  kSignedGrid,   // Grid indices, then a word of signs.
  kTernaryGrid,  // Grid indices, with the grid's direction in the tail.
  kF16,
  kBF16,
  kF32,
};

// A code reader and a scale reader. Each member is a specialization constant of the shaders, in this order.
struct Layout {
  CodeKind code = CodeKind::kLinear;
  uint32_t unit_words = 0;  // For 32 codes, so also the bits of one.
  uint32_t code_step = 1;   // A linear code is its stored number * code_step - code_zero.
  uint32_t code_zero = 0;
  uint32_t index_bits = 0;  // Those of a unit's grid indices that its words have no room for.
  uint32_t table_words = 0;
  FieldKind field = FieldKind::kNone;
  uint32_t field_bits = 0;
  uint32_t groups = 1;  // Scales in a unit.
  bool offsets = false;
  uint32_t factors = 0;  // Half floats for each row and step.
  uint32_t scale_shift = 0;

  auto operator<=>(const Layout&) const = default;

  bool quantized() const { return code < CodeKind::kF16; }
  uint32_t tail_bits() const { return index_bits + field_bits * groups * (offsets ? 2 : 1); }
  uint32_t code_bytes() const { return 2 * kTeamLanes * 4 * unit_words; }
  uint32_t tile_bytes() const { return code_bytes() + 2 * kTeamLanes * tail_bits() / 8 + kTileRows * 2 * factors; }
};

Layout LayoutOf(WeightType type);

// The type's codebook in the form that its decoder reads; empty if it needs none.
std::vector<uint32_t> DecoderTable(WeightType type);

// The three sections that hold whole rows of a matrix, back to back.
struct Sections {
  uint64_t range_bytes = 0;
  uint64_t tile_bytes = 0;
  uint64_t bias_bytes = 0;

  Sections(const WeightSpec& spec, uint64_t row_tiles)
      : range_bytes(row_tiles * kTileRows * 2),
        tile_bytes(row_tiles * CeilDiv(spec.columns, kStepColumns) * LayoutOf(spec.type).tile_bytes()),
        bias_bytes(spec.bias.empty() ? 0 : row_tiles * kTileRows * 4) {}

  uint64_t total() const { return range_bytes + tile_bytes + bias_bytes; }
};

}  // namespace quern
