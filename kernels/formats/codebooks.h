// The tables that some types' codes are looked up in. Their numbers are part of the formats, which are ggml's.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/formats/weight_type.h"

namespace quern {

struct Codebook {
  uint32_t width = 0;  // Consecutive codes that one entry gives.
  std::span<const int8_t> values;

  uint32_t entries() const { return width == 0 ? 0 : values.size() / width; }
  std::span<const int8_t> operator[](uint32_t entry) const { return values.subspan(size_t{entry} * width, width); }
};

// Empty for a type that stores its codes directly.
Codebook CodebookOf(WeightType type);

}  // namespace quern
