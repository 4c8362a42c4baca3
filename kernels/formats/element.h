// The number types in which activations and results travel.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/formats/weight_type.h"

namespace quern {

enum class ElementType : uint8_t { kF32, kF16, kBF16 };

constexpr size_t ElementBytes(ElementType type) { return type == ElementType::kF32 ? 4 : 2; }

// Spelled out because loading calls it for every scale, and without F16C a cast is a slow library call.
inline float HalfToFloat(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  const float value = magnitude < 0x400
                          ? static_cast<float>(magnitude) * 0x1p-24F
                          : std::bit_cast<float>((magnitude << 13) + ((magnitude < 0x7C00 ? 112 : 224) << 23));
  return bits == magnitude ? value : -value;
}

// Narrowing rounds to nearest, ties to even.
inline uint16_t FloatToHalf(float value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }
inline float Bfloat16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
uint16_t FloatToBfloat16(float value);

// `type` is F32, F16 or BF16.
constexpr ElementType ElementTypeOf(WeightType type) {
  return type == WeightType::kF32   ? ElementType::kF32
         : type == WeightType::kF16 ? ElementType::kF16
                                    : ElementType::kBF16;
}

std::vector<float> ToFloats(ElementType type, std::span<const std::byte> elements);
std::vector<std::byte> FromFloats(ElementType type, std::span<const float> values);

}  // namespace quern
