#include "kernels/layout/pack.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "kernels/layout/layout.h"

namespace quern {
namespace {

constexpr uint32_t kInfinityBits = 0x7F800000;

struct Unit {
  std::array<uint32_t, 32> words;
  uint32_t tail;
};

// The upper half of range_factor() in shaders/common.glsl, except that a row of zeros gets 1: the decoder's product of
// the largest factor and a block's own would overflow, and turn those zeros into NaNs.
uint16_t RangeFactor(uint32_t largest_magnitude_bits) {
  if (largest_magnitude_bits == 0) return std::bit_cast<uint32_t>(1.0F) >> 16;
  return std::min((267 - (largest_magnitude_bits >> 23)) | 1, 253U) << 7;
}

uint32_t MagnitudeBits(float value) { return std::bit_cast<uint32_t>(value) & 0x7FFFFFFF; }

template <uint32_t kBits>
void EncodeLinear(const Layout& layout, const int8_t* codes, Unit& unit) {
  std::array<uint16_t, 32> stored{};
  for (uint32_t i = 0; i < 32; ++i) stored[i] = (codes[i] + layout.code_zero) >> (kBits == 1 ? 1 : 0);
  const auto pairs = std::bit_cast<std::array<uint32_t, 16>>(stored);
  std::fill_n(unit.words.begin(), kBits, 0);
#pragma GCC unroll 16
  for (uint32_t pair = 0; pair < 16; ++pair) {
    const uint32_t word = pair * kBits / 16, at = pair * kBits % 16, here = std::min(kBits, 16 - at);
    const uint32_t mask = ((1U << here) - 1) * 0x10001;
    unit.words[word] |= (pairs[pair] & mask) << at;
    if (here < kBits) unit.words[word + 1] |= (pairs[pair] & ~mask) >> here;
  }
}

void EncodeFp4(const uint16_t* entries, Unit& unit) {
  constexpr std::array<uint32_t, 4> kSignAt = {15, 12, 14, 13};
  for (size_t word = 0; word < 4; ++word) {
    unit.words[word] = 0;
    for (size_t pair = 0; pair < 4; ++pair) {
      const uint32_t both = entries[8 * word + 2 * pair] | uint32_t{entries[8 * word + 2 * pair + 1]} << 16;
      unit.words[word] |= (both & 0x70007) << (9 - 3 * pair) | (both >> 3 & 0x10001) << kSignAt[pair];
    }
  }
}

// Puts the low `low_bits` of each entry into the unit's words, and the `high_bits` above those into its tail.
void EncodeEntries(std::span<const uint16_t> entries, uint32_t low_bits, uint32_t high_bits, Unit& unit) {
  std::fill_n(unit.words.begin(), entries.size() * low_bits / 32, 0);
  for (uint32_t i = 0; i < entries.size(); ++i) {
    unit.words[i * low_bits / 32] |= (entries[i] & ((1U << low_bits) - 1)) << i * low_bits % 32;
    unit.tail |= entries[i] >> low_bits << i * high_bits;
  }
}

void EncodeCodes(const Layout& layout, const Block& block, size_t index, Unit& unit) {
  const int8_t* codes = &block.codes[index * kUnitColumns];
  const auto entries = [&](size_t count) { return std::span(block.entries).subspan(index * count, count); };
  switch (layout.code) {
    case CodeKind::kFp4:
      return EncodeFp4(entries(32).data(), unit);
    case CodeKind::kNibbleTable:
      return EncodeEntries(entries(32), 4, 0, unit);
    case CodeKind::kSignedGrid: {
      const uint32_t count = 4 * (layout.unit_words - 1);
      EncodeEntries(entries(count), 8, layout.index_bits / count, unit);
      uint32_t signs = 0;
      for (uint32_t i = 0; i < 32; ++i) signs |= (codes[i] < 0 ? 1U : 0U) << (i % 2 * 16 + i / 2);
      unit.words[layout.unit_words - 1] = signs;
      return;
    }
    case CodeKind::kTernaryGrid:
      EncodeEntries(entries(4), 8, 3, unit);
      for (size_t octet = 0; octet < layout.index_bits - 12; ++octet) {
        unit.tail |= ((codes[8 * octet] & 7) == 1 ? 1U : 0U) << (12 + octet);
      }
      return;
    default:
      static constexpr std::array kByBits = {EncodeLinear<1>, EncodeLinear<2>, EncodeLinear<3>, EncodeLinear<4>,
                                             EncodeLinear<5>, EncodeLinear<6>, EncodeLinear<7>, EncodeLinear<8>};
      return kByBits[layout.unit_words - 1](layout, codes, unit);
  }
}

// Writes one row into a row of tiles that starts out as zeros.
class RowWriter {
 public:
  RowWriter(const Layout& layout, uint32_t* tiles, uint32_t row)
      : layout_(layout), tiles_(tiles), tile_words_(layout.tile_bytes() / 4), row_(row) {}

  // `index` counts units along the row.
  void WriteUnit(size_t index, const Unit& unit) const {
    uint32_t* tile = Tile(index);
    const uint32_t lane = row_ / 2 * 4 + static_cast<uint32_t>(index % 4), side = row_ % 2, words = layout_.unit_words;
    for (uint32_t word = 0; word < words; ++word) {
      const uint32_t i = side * words + word, width = i / 4 < words / 2 ? 4 : 2;
      tile[i / 4 * 4 * kTeamLanes + lane * width + i % 4] = unit.words[word];
    }
    uint32_t* plane = tile + layout_.code_bytes() / 4;
    uint64_t tail = unit.tail;
    for (uint32_t left = layout_.tail_bits(); left > 0;) {
      const uint32_t bits = std::bit_floor(left), at = (2 * lane + side) * bits;
      plane[at / 32] |= (tail & ((uint64_t{1} << bits) - 1)) << at % 32;
      plane += size_t{2} * bits, tail >>= bits, left -= bits;
    }
  }

  void WriteFactor(size_t unit_index, uint32_t which, uint32_t half) const {
    uint32_t* factors = Tile(unit_index + 4) - kTileRows / 2 * size_t{layout_.factors};
    const uint32_t at = row_ * layout_.factors + which;
    factors[at / 2] |= half << at % 2 * 16;
  }

 private:
  uint32_t* Tile(size_t unit_index) const { return tiles_ + unit_index / 4 * tile_words_; }

  const Layout& layout_;
  uint32_t* tiles_;
  uint32_t tile_words_;
  uint32_t row_;
};

bool HasOnlyZeroCodes(const Block& block, const ScaleRule& rule, size_t group) {
  return std::ranges::all_of(std::span(block.codes).subspan(group * rule.group, rule.group), std::logical_not());
}

// Both of these return the bits of the magnitude that the row's range factor has to bring into range, or 0 for none.
uint32_t PackFloatRow(const Layout& layout, std::span<const std::byte> row, const RowWriter& writer) {
  const size_t unit_bytes = size_t{4} * layout.unit_words;
  uint32_t largest = 0;
  const auto note = [&](uint32_t bits) { largest = std::max(largest, bits < kInfinityBits ? bits : 0); };
  for (size_t at = 0; at < row.size(); at += unit_bytes) {
    Unit unit{};
    std::memcpy(unit.words.data(), &row[at], std::min(unit_bytes, row.size() - at));
    writer.WriteUnit(at / unit_bytes, unit);
    if (layout.code == CodeKind::kF16) continue;
    for (const uint32_t word : unit.words) {
      note(word & 0x7FFF0000);
      note(layout.code == CodeKind::kBF16 ? word << 16 & 0x7FFF0000 : 0);
    }
  }
  return largest;
}

uint32_t PackQuantizedRow(WeightType type, const Layout& layout, std::span<const std::byte> row,
                          const RowWriter& writer) {
  const TypeInfo& info = Info(type);
  const auto [rule, unpack] = FormatOf(type);
  const uint32_t units = info.block_elements / kUnitColumns;
  uint32_t largest = 0;
  Block block{};
  Unit unit{};
  for (size_t at = 0, index = 0; at < row.size(); at += info.block_bytes) {
    unpack(reinterpret_cast<const uint8_t*>(&row[at]), block);
    for (uint32_t group = 0; group * rule.group < info.block_elements; ++group) {
      uint32_t scale = MagnitudeBits(block.Scale(rule, group));
      // Zeros under a huge scale must not set the range for the rest of the row.
      if (scale > largest && scale < kInfinityBits && HasOnlyZeroCodes(block, rule, group)) {
        (rule.field == FieldKind::kNone ? block.scale_factor : block.scale_fields[group]) = 0;
        scale = 0;
      }
      // Codes take up to 8 bits of a half float's range, which an offset has to itself.
      largest = std::max({largest, scale, MagnitudeBits(block.Offset(rule, group) / 256)});
    }
    for (uint32_t i = 0; i < units; ++i, ++index) {
      unit.tail = 0;
      EncodeCodes(layout, block, i, unit);
      for (uint32_t group = 0; group < layout.groups && layout.field_bits > 0; ++group) {
        const uint32_t from = i * layout.groups + group, to = layout.index_bits + group * layout.field_bits;
        unit.tail |= uint32_t{block.scale_fields[from]} << to;
        if (layout.offsets)
          unit.tail |= uint32_t{block.offset_fields[from]} << (to + layout.groups * layout.field_bits);
      }
      writer.WriteUnit(index, unit);
      if (layout.factors > 0 && i % 4 == 0) {
        writer.WriteFactor(index, index % 4 / 2, block.scale_factor);
        if (layout.offsets) writer.WriteFactor(index, 1, block.offset_factor);
      }
    }
  }
  return largest;
}

}  // namespace

absl::Status PackRows(const WeightSpec& spec, uint64_t first_row, std::span<const std::byte> rows,
                      std::span<std::byte> sections) {
  const Layout layout = LayoutOf(spec.type);
  const uint64_t row_bytes = spec.RowBytes(), count = rows.size() / row_bytes, row_tiles = CeilDiv(count, kTileRows);
  const Sections sizes(spec, row_tiles);
  std::ranges::fill(sections, std::byte{0});
  auto* ranges = reinterpret_cast<uint16_t*>(sections.data());
  auto* tiles = reinterpret_cast<uint32_t*>(&sections[sizes.range_bytes]);

  std::fill_n(ranges, row_tiles * kTileRows, RangeFactor(0));
  for (uint64_t row = 0; row < count; ++row) {
    const RowWriter writer(layout, tiles + row / kTileRows * (sizes.tile_bytes / row_tiles / 4), row % kTileRows);
    const auto bytes = rows.subspan(row * row_bytes, row_bytes);
    const uint32_t largest =
        layout.quantized() ? PackQuantizedRow(spec.type, layout, bytes, writer) : PackFloatRow(layout, bytes, writer);
    if (largest >= kInfinityBits) {
      return absl::InvalidArgumentError(
          absl::StrFormat("row %d has a scale that is infinite or NaN; the data is damaged or is not %s",
                          first_row + row, Info(spec.type).name));
    }
    ranges[row] = RangeFactor(largest);
  }
  if (!spec.bias.empty()) std::memcpy(sections.last(sizes.bias_bytes).data(), &spec.bias[first_row], 4 * count);
  return absl::OkStatus();
}

}  // namespace quern
