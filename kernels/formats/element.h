// The number types in which activations and results travel.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace quern {

enum class ElementType : uint8_t { kF32, kF16, kBF16 };

constexpr size_t ElementBytes(ElementType type) { return type == ElementType::kF32 ? 4 : 2; }

// Narrowing rounds to nearest, ties to even.
inline float HalfToFloat(uint16_t bits) { return static_cast<float>(std::bit_cast<_Float16>(bits)); }
inline uint16_t FloatToHalf(float value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }
inline float Bfloat16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
uint16_t FloatToBfloat16(float value);

std::vector<float> ToFloats(ElementType type, std::span<const std::byte> elements);
std::vector<std::byte> FromFloats(ElementType type, std::span<const float> values);

}  // namespace quern
