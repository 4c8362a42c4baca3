#include "kernels/formats/weight_type.h"

#include <algorithm>
#include <array>

namespace quern {
namespace {

using enum WeightType;

constexpr auto kTypes = std::to_array<TypeInfo>({
    {kF32, "F32", 1, 4},
    {kF16, "F16", 1, 2},
    {kBF16, "BF16", 1, 2},
    {kQ1_0, "Q1_0", 128, 18},
    {kQ2_0, "Q2_0", 64, 18},
    {kQ4_0, "Q4_0", 32, 18},
    {kQ4_1, "Q4_1", 32, 20},
    {kQ5_0, "Q5_0", 32, 22},
    {kQ5_1, "Q5_1", 32, 24},
    {kQ8_0, "Q8_0", 32, 34},
    {kQ8_1, "Q8_1", 32, 36},
    {kQ2_K, "Q2_K", 256, 84},
    {kQ3_K, "Q3_K", 256, 110},
    {kQ4_K, "Q4_K", 256, 144},
    {kQ5_K, "Q5_K", 256, 176},
    {kQ6_K, "Q6_K", 256, 210},
    {kIQ1_S, "IQ1_S", 256, 50},
    {kIQ1_M, "IQ1_M", 256, 56},
    {kIQ2_XXS, "IQ2_XXS", 256, 66},
    {kIQ2_XS, "IQ2_XS", 256, 74},
    {kIQ2_S, "IQ2_S", 256, 82},
    {kIQ3_XXS, "IQ3_XXS", 256, 98},
    {kIQ3_S, "IQ3_S", 256, 110},
    {kIQ4_NL, "IQ4_NL", 32, 18},
    {kIQ4_XS, "IQ4_XS", 256, 136},
    {kTQ1_0, "TQ1_0", 256, 54},
    {kTQ2_0, "TQ2_0", 256, 66},
    {kMXFP4, "MXFP4", 32, 17},
    {kNVFP4, "NVFP4", 64, 36},
});

template <typename Predicate>
std::optional<WeightType> FindType(Predicate matches) {
  const auto* found = std::ranges::find_if(kTypes, matches);
  return found == kTypes.end() ? std::nullopt : std::optional(found->type);
}

}  // namespace

std::span<const TypeInfo> AllTypes() { return kTypes; }

const TypeInfo& Info(WeightType type) { return *std::ranges::find(kTypes, type, &TypeInfo::type); }

std::optional<WeightType> TypeFromId(uint32_t gguf_id) {
  return FindType([&](const TypeInfo& info) { return static_cast<uint32_t>(info.type) == gguf_id; });
}

std::optional<WeightType> TypeFromName(std::string_view name) {
  return FindType([&](const TypeInfo& info) { return info.name == name; });
}

}  // namespace quern
