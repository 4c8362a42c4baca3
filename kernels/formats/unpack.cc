#include "kernels/formats/unpack.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/formats/element.h"

namespace quern {
namespace {

using enum WeightType;
using Bytes = const uint8_t* __restrict;
using Out = Block& __restrict;

// The `width` bits, 16 at most, that start `position` bits after `bytes`.
uint16_t Bits(Bytes bytes, uint32_t position, uint32_t width) {
  uint32_t window = 0;
  for (uint32_t i = 0; 8 * i < position % 8 + width; ++i) window |= uint32_t{bytes[position / 8 + i]} << 8 * i;
  return window >> position % 8 & ((1U << width) - 1);
}

uint16_t Half(Bytes bytes) { return Bits(bytes, 0, 16); }
uint16_t NegatedHalf(Bytes bytes) { return Half(bytes) ^ 0x8000; }

// Most types stripe their codes: each run of kStripe bytes holds kStripe codes in its lowest kWidth bits, the next
// kStripe in the bits above, and so on. Calls use(i, bits) for each of kCount codes.
template <uint32_t kCount, uint32_t kWidth, uint32_t kStripe, typename Use>
void ForStriped(Bytes bytes, Use use) {
  constexpr uint32_t kPerByte = 8 / kWidth;
  for (uint32_t stripe = 0; stripe < kCount / kStripe; ++stripe) {
    for (uint32_t i = 0; i < kStripe; ++i) {
      use(stripe * kStripe + i,
          bytes[stripe / kPerByte * kStripe + i] >> (stripe % kPerByte * kWidth) & ((1 << kWidth) - 1));
    }
  }
}

template <uint32_t kCount, uint32_t kWidth, uint32_t kStripe>
void SetCodes(Bytes bytes, int zero, Out out) {
  ForStriped<kCount, kWidth, kStripe>(bytes,
                                      [&](uint32_t i, int bits) { out.codes[i] = static_cast<int8_t>(bits - zero); });
}

template <uint32_t kCount, uint32_t kWidth, uint32_t kStripe>
void AddHighBits(Bytes bytes, int shift, Out out) {
  ForStriped<kCount, kWidth, kStripe>(
      bytes, [&](uint32_t i, int bits) { out.codes[i] = static_cast<int8_t>(out.codes[i] + (bits << shift)); });
}

template <WeightType kType, uint32_t kCount, uint32_t kStripe>
void LookUpNibbles(Bytes bytes, Out out) {
  const Codebook book = CodebookOf(kType);
  ForStriped<kCount, 4, kStripe>(bytes, [&](uint32_t i, int entry) {
    out.entries[i] = entry;
    out.codes[i] = book.values[entry];
  });
}

void SetFields(Bytes bytes, uint32_t count, uint32_t width, Out out) {
  for (uint32_t g = 0; g < count; ++g) out.scale_fields[g] = Bits(bytes, g * width, width);
}

// IQ2 and IQ3: entry(n) names the n-th entry of the grid, and signs(n) has a bit for each code of the n-th eight.
template <WeightType kType, typename Entry, typename Signs>
void LookUpSigned(Entry entry, Signs signs, Out out) {
  const Codebook book = CodebookOf(kType);
  const uint32_t per_octet = 8 / book.width;
  for (uint32_t n = 0; n < 32 * per_octet; ++n) {
    out.entries[n] = entry(n);
    std::ranges::copy(book[out.entries[n]], &out.codes[size_t{n} * book.width]);
  }
  for (uint32_t n = 0; n < 32; ++n) {
    const uint32_t negative = signs(n);
    for (uint32_t i = 0; i < 8; ++i) {
      out.codes[8 * n + i] = static_cast<int8_t>(out.codes[8 * n + i] * (1 - 2 * static_cast<int>(negative >> i & 1)));
    }
  }
}

// Seven signs are stored; the eighth makes the number of minuses even.
uint32_t WithParity(uint32_t seven) { return seven | std::popcount(seven) % 2 << 7; }

// IQ1: a ternary grid moved up or down by an eighth, which times 8 is an integer.
void LookUpTernary(uint32_t octet, uint32_t entry, bool down, Out out) {
  const auto trits = CodebookOf(kIQ1_S)[entry];
  out.entries[octet] = entry;
  for (uint32_t i = 0; i < 8; ++i) out.codes[8 * octet + i] = static_cast<int8_t>(8 * trits[i] + (down ? -1 : 1));
}

void UnpackQ1_0(Bytes in, Out out) {
  out.scale_factor = Half(in);
  ForStriped<128, 1, 1>(in + 2, [&](uint32_t i, int bit) { out.codes[i] = static_cast<int8_t>(2 * bit - 1); });
}

void UnpackQ2_0(Bytes in, Out out) {
  out.scale_factor = Half(in);
  SetCodes<64, 2, 1>(in + 2, 1, out);
}

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <int kBits, bool kOffset>
void UnpackNibbles(Bytes in, Out out) {
  out.scale_fields[0] = Half(in);
  if (kOffset) out.offset_fields[0] = Half(in + 2);
  Bytes high = in + (kOffset ? 4 : 2);
  SetCodes<32, 4, 16>(kBits == 5 ? high + 4 : high, kOffset ? 0 : 1 << (kBits - 1), out);
  if (kBits == 5) AddHighBits<32, 1, 1>(high, 4, out);
}

template <int kCodesAt>
void UnpackQ8(Bytes in, Out out) {
  out.scale_fields[0] = Half(in);
  std::memcpy(out.codes.data(), in + kCodesAt, 32);
}

void UnpackQ2_K(Bytes in, Out out) {
  for (uint32_t g = 0; g < 16; ++g) out.scale_fields[g] = in[g] & 15, out.offset_fields[g] = in[g] >> 4;
  SetCodes<256, 2, 32>(in + 16, 0, out);
  out.scale_factor = Half(in + 80);
  out.offset_factor = NegatedHalf(in + 82);
}

void UnpackQ3_K(Bytes in, Out out) {
  SetCodes<256, 2, 32>(in + 32, 4, out);
  AddHighBits<256, 1, 32>(in, 2, out);
  for (uint32_t g = 0; g < 16; ++g) {
    out.scale_fields[g] =
        static_cast<uint8_t>(Bits(in + 96 + g % 8, g / 8 * 4, 4) + 16 * Bits(in + 104 + g % 4, g / 4 * 2, 2) - 32);
  }
  out.scale_factor = Half(in + 108);
}

// Q4_K and Q5_K.
template <int kBits>
void UnpackNibblesK(Bytes in, Out out) {
  out.scale_factor = Half(in);
  out.offset_factor = NegatedHalf(in + 2);
  for (uint32_t g = 0; g < 4; ++g) {
    out.scale_fields[g] = in[4 + g] & 63;
    out.offset_fields[g] = in[8 + g] & 63;
    out.scale_fields[4 + g] = (in[12 + g] & 15) | in[4 + g] >> 6 << 4;
    out.offset_fields[4 + g] = in[12 + g] >> 4 | in[8 + g] >> 6 << 4;
  }
  SetCodes<256, 4, 32>(in + (kBits == 5 ? 48 : 16), 0, out);
  if (kBits == 5) AddHighBits<256, 1, 32>(in + 16, 4, out);
}

void UnpackQ6_K(Bytes in, Out out) {
  SetCodes<256, 4, 64>(in, 32, out);
  AddHighBits<256, 2, 32>(in + 128, 4, out);
  SetFields(in + 192, 16, 8, out);
  out.scale_factor = Half(in + 208);
}

void UnpackIq1S(Bytes in, Out out) {
  out.scale_factor = Half(in);
  for (uint32_t n = 0; n < 32; ++n) {
    const uint16_t group = Bits(in + 34, n / 4 * 16, 16);
    out.scale_fields[n / 4] = group >> 12 & 7;
    LookUpTernary(n, in[2 + n] + 256 * (group >> n % 4 * 3 & 7), group >> 15 != 0, out);
  }
}

void UnpackIq1M(Bytes in, Out out) {
  for (uint32_t n = 0; n < 32; ++n) {
    LookUpTernary(n, in[n] + 256 * Bits(in + 32, 4 * n, 3), Bits(in + 32, 4 * n + 3, 1) != 0, out);
  }
  for (uint32_t g = 0; g < 16; ++g) out.scale_fields[g] = Bits(in + 48, g / 4 * 16 + g % 4 * 3, 3);
  out.scale_factor = in[49] >> 4 | in[51] >> 4 << 4 | in[53] >> 4 << 8 | in[55] >> 4 << 12;
}

// IQ2_XXS and IQ3_XXS have a word for each group, `stride` bits apart: four times seven signs, then the field.
template <WeightType kType, typename Entry>
void UnpackXxs(Bytes in, Bytes words, uint32_t stride, Entry entry, Out out) {
  out.scale_factor = Half(in);
  LookUpSigned<kType>(entry, [&](uint32_t n) { return WithParity(Bits(words, n / 4 * stride + n % 4 * 7, 7)); }, out);
  for (uint32_t g = 0; g < 8; ++g) out.scale_fields[g] = Bits(words, g * stride + 28, 4);
}

void UnpackIq2Xxs(Bytes in, Out out) {
  UnpackXxs<kIQ2_XXS>(in, in + 6, 64, [&](uint32_t n) { return in[2 + n / 4 * 8 + n % 4]; }, out);
}

void UnpackIq3Xxs(Bytes in, Out out) {
  UnpackXxs<kIQ3_XXS>(in, in + 66, 32, [&](uint32_t n) { return in[2 + n]; }, out);
}

void UnpackIq2Xs(Bytes in, Out out) {
  out.scale_factor = Half(in);
  LookUpSigned<kIQ2_XS>([&](uint32_t n) { return Bits(in + 2, 16 * n, 9); },
                        [&](uint32_t n) { return WithParity(Bits(in + 2, 16 * n + 9, 7)); }, out);
  SetFields(in + 66, 16, 4, out);
}

void UnpackIq2S(Bytes in, Out out) {
  out.scale_factor = Half(in);
  LookUpSigned<kIQ2_S>([&](uint32_t n) { return in[2 + n] + 256 * Bits(in + 66, 2 * n, 2); },
                       [&](uint32_t n) { return in[34 + n]; }, out);
  SetFields(in + 74, 16, 4, out);
}

void UnpackIq3S(Bytes in, Out out) {
  out.scale_factor = Half(in);
  LookUpSigned<kIQ3_S>([&](uint32_t n) { return in[2 + n] + 256 * Bits(in + 66, n, 1); },
                       [&](uint32_t n) { return in[74 + n]; }, out);
  SetFields(in + 106, 8, 4, out);
}

void UnpackIq4Nl(Bytes in, Out out) {
  out.scale_fields[0] = Half(in);
  LookUpNibbles<kIQ4_NL, 32, 16>(in + 2, out);
}

void UnpackIq4Xs(Bytes in, Out out) {
  out.scale_factor = Half(in);
  for (uint32_t g = 0; g < 8; ++g)
    out.scale_fields[g] = static_cast<uint8_t>(Bits(in + 4, 4 * g, 4) + 16 * Bits(in + 2, 2 * g, 2) - 32);
  LookUpNibbles<kIQ4_XS, 256, 16>(in + 8, out);
}

// A byte is a fraction of 256 whose base-3 digits are the codes, striped over runs of 32, 16 and 4 bytes.
void UnpackTq1_0(Bytes in, Out out) {
  struct Run {
    uint32_t bytes, digits;
  };
  int8_t* code = out.codes.data();
  for (const Run run : {Run{32, 5}, Run{16, 5}, Run{4, 4}}) {
    for (uint32_t digit = 0, power = 1; digit < run.digits; ++digit, power *= 3) {
      for (uint32_t i = 0; i < run.bytes; ++i)
        *code++ = static_cast<int8_t>(3 * static_cast<uint8_t>(in[i] * power) / 256 - 1);
    }
    in += run.bytes;
  }
  out.scale_factor = Half(in);
}

void UnpackTq2_0(Bytes in, Out out) {
  SetCodes<256, 2, 32>(in, 1, out);
  out.scale_factor = Half(in + 64);
}

void UnpackMxfp4(Bytes in, Out out) {
  out.scale_fields[0] = in[0];
  LookUpNibbles<kMXFP4, 32, 16>(in + 1, out);
}

void UnpackNvfp4(Bytes in, Out out) {
  // The NaN of E4M3 counts as zero, and the sign bit is ignored.
  for (uint32_t g = 0; g < 4; ++g) out.scale_fields[g] = in[g] == 0x7F ? 0 : in[g] & 0x7F;
  LookUpNibbles<kNVFP4, 64, 8>(in + 4, out);
}

float FieldValue(FieldKind kind, uint16_t field) {
  switch (kind) {
    case FieldKind::kNone:
      return 1;
    case FieldKind::kHalf:
      return HalfToFloat(field);
    case FieldKind::kUnsigned:
      return field;
    case FieldKind::kSigned:
      return static_cast<int8_t>(field);
    case FieldKind::kOdd:
      return static_cast<float>(2 * field + 1);
    case FieldKind::kE8M0:
      return std::bit_cast<float>(field < 2 ? 0x200000U << field : (field - 1U) << 23);
    case FieldKind::kUe4m3:
      return HalfToFloat(field << 7) * 256;
  }
  return NAN;
}

float Combine(const ScaleRule& rule, uint16_t factor, uint16_t field) {
  return (rule.has_factor ? HalfToFloat(factor) : 1) * FieldValue(rule.field, field) /
         static_cast<float>(1 << rule.shift);
}

}  // namespace

float Block::Scale(const ScaleRule& rule, uint32_t group) const {
  return Combine(rule, scale_factor, scale_fields[group]);
}

float Block::Offset(const ScaleRule& rule, uint32_t group) const {
  return rule.has_offset ? Combine(rule, offset_factor, offset_fields[group]) : 0;
}

BlockFormat FormatOf(WeightType type) {
  using enum FieldKind;
  const auto factor_only = [](uint32_t group) { return ScaleRule{.group = group, .has_factor = true}; };
  const auto multiple = [](uint32_t group, FieldKind field, uint32_t shift = 0) {
    return ScaleRule{.group = group, .field = field, .has_factor = true, .shift = shift};
  };
  const auto with_offset = [](ScaleRule rule) { return rule.has_offset = true, rule; };
  const ScaleRule half{.field = kHalf};
  // clang-format off
  switch (type) {
    case kQ1_0:    return {factor_only(128), UnpackQ1_0};
    case kQ2_0:    return {factor_only(64), UnpackQ2_0};
    case kQ4_0:    return {half, UnpackNibbles<4, false>};
    case kQ4_1:    return {with_offset(half), UnpackNibbles<4, true>};
    case kQ5_0:    return {half, UnpackNibbles<5, false>};
    case kQ5_1:    return {with_offset(half), UnpackNibbles<5, true>};
    case kQ8_0:    return {half, UnpackQ8<2>};
    case kQ8_1:    return {half, UnpackQ8<4>};
    case kQ2_K:    return {with_offset(multiple(16, kUnsigned)), UnpackQ2_K};
    case kQ3_K:    return {multiple(16, kSigned), UnpackQ3_K};
    case kQ4_K:    return {with_offset(multiple(32, kUnsigned)), UnpackNibblesK<4>};
    case kQ5_K:    return {with_offset(multiple(32, kUnsigned)), UnpackNibblesK<5>};
    case kQ6_K:    return {multiple(16, kSigned), UnpackQ6_K};
    case kIQ1_S:   return {multiple(32, kOdd, 3), UnpackIq1S};
    case kIQ1_M:   return {multiple(16, kOdd, 3), UnpackIq1M};
    case kIQ2_XXS: return {multiple(32, kOdd, 3), UnpackIq2Xxs};
    case kIQ2_XS:  return {multiple(16, kOdd, 3), UnpackIq2Xs};
    case kIQ2_S:   return {multiple(16, kOdd, 3), UnpackIq2S};
    case kIQ3_XXS: return {multiple(32, kOdd, 2), UnpackIq3Xxs};
    case kIQ3_S:   return {multiple(32, kOdd), UnpackIq3S};
    case kIQ4_NL:  return {half, UnpackIq4Nl};
    case kIQ4_XS:  return {multiple(32, kSigned), UnpackIq4Xs};
    case kTQ1_0:   return {factor_only(256), UnpackTq1_0};
    case kTQ2_0:   return {factor_only(256), UnpackTq2_0};
    case kMXFP4:   return {{.field = kE8M0}, UnpackMxfp4};
    case kNVFP4:   return {{.group = 16, .field = kUe4m3, .shift = 1}, UnpackNvfp4};
    case kF32: case kF16: case kBF16: break;
  }
  // clang-format on
  return {};
}

}  // namespace quern
