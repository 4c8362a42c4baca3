// The weight types of GGUF. Their ids and block layouts are ggml's.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace quern {

// Each value is the type's id in a GGUF file.
enum class WeightType : uint8_t {
  kF32 = 0,
  kF16 = 1,
  kQ4_0 = 2,
  kQ4_1 = 3,
  kQ5_0 = 6,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ8_1 = 9,
  kQ2_K = 10,
  kQ3_K = 11,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kIQ2_XXS = 16,
  kIQ2_XS = 17,
  kIQ3_XXS = 18,
  kIQ1_S = 19,
  kIQ4_NL = 20,
  kIQ3_S = 21,
  kIQ2_S = 22,
  kIQ4_XS = 23,
  kIQ1_M = 29,
  kBF16 = 30,
  kTQ1_0 = 34,
  kTQ2_0 = 35,
  kMXFP4 = 39,
  kNVFP4 = 40,
  kQ1_0 = 41,
  kQ2_0 = 42,
};

struct TypeInfo {
  WeightType type;
  std::string_view name;  // As ggml's tools spell it, such as "Q4_K".
  uint32_t block_elements;
  uint32_t block_bytes;

  bool quantized() const { return block_elements > 1; }
  // `columns` is a multiple of block_elements.
  uint64_t RowBytes(uint64_t columns) const { return columns / block_elements * block_bytes; }
};

std::span<const TypeInfo> AllTypes();
const TypeInfo& Info(WeightType type);
std::optional<WeightType> TypeFromId(uint32_t gguf_id);
std::optional<WeightType> TypeFromName(std::string_view name);

}  // namespace quern
