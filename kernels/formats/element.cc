#include "kernels/formats/element.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace quern {

uint16_t FloatToBfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return bits >> 16 | 0x40;
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

std::vector<float> ToFloats(ElementType type, std::span<const std::byte> elements) {
  std::vector<float> values(elements.size() / ElementBytes(type));
  if (type == ElementType::kF32) {
    std::ranges::copy(elements.first(values.size() * 4), std::as_writable_bytes(std::span(values)).begin());
    return values;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, &elements[2 * i], 2);
    values[i] = type == ElementType::kF16 ? HalfToFloat(bits) : Bfloat16ToFloat(bits);
  }
  return values;
}

std::vector<std::byte> FromFloats(ElementType type, std::span<const float> values) {
  if (type == ElementType::kF32) return {std::as_bytes(values).begin(), std::as_bytes(values).end()};
  std::vector<std::byte> elements(values.size() * 2);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t bits = type == ElementType::kF16 ? FloatToHalf(values[i]) : FloatToBfloat16(values[i]);
    std::memcpy(&elements[2 * i], &bits, 2);
  }
  return elements;
}

}  // namespace quern
