#include "kernels/formats/gguf_weights.h"

#include <algorithm>
#include <numeric>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/formats/gguf_part.h"

namespace quern {
namespace {

bool IsWeight(const GgufTensor& tensor) {
  const std::optional<WeightType> type = tensor.type();
  const std::string& name = tensor.name;
  return type && tensor.bytes > 0 && (tensor.shape.size() >= 2 || Info(*type).quantized()) &&
         !name.ends_with(".bias") && !name.ends_with(".scale") && !name.ends_with(".input_scale");
}

const GgufTensor* Companion(const GgufModel& model, std::string_view weight, std::string_view suffix) {
  return absl::ConsumeSuffix(&weight, ".weight") ? model.Find(absl::StrCat(weight, suffix)) : nullptr;
}

uint64_t Elements(const GgufTensor& tensor) {
  return std::reduce(tensor.shape.begin(), tensor.shape.end(), uint64_t{1}, std::multiplies());
}

absl::Status Misfit(const GgufModel& model, const GgufTensor& companion, const GgufWeight& weight) {
  return InFile(model.PathOf(companion),
                absl::InvalidArgumentError(
                    absl::StrCat("tensor ", Quoted(companion.name), " has the shape ", ShapeText(companion.shape),
                                 ", which does not fit its weight's ", ShapeText(weight.shape))));
}

// Beside other types the suffix has other meanings, so there it is not applied.
absl::Status AttachScales(const GgufModel& model, GgufWeight& weight) {
  const GgufTensor* scale = Companion(model, weight.tensor->name, ".scale");
  if (scale == nullptr || weight.spec.type != WeightType::kNVFP4) return absl::OkStatus();
  if (Elements(*scale) != 1 && Elements(*scale) != weight.spec.matrices) return Misfit(model, *scale, weight);
  ABSL_ASSIGN_OR_RETURN(weight.spec.scales, model.ReadFloats(*scale));
  const float first = weight.spec.scales.front();
  weight.spec.scales.resize(weight.spec.matrices, first);
  return absl::OkStatus();
}

absl::Status AttachBias(const GgufModel& model, GgufWeight& weight) {
  const GgufTensor* bias = Companion(model, weight.tensor->name, ".bias");
  if (bias == nullptr) return absl::OkStatus();
  if (Elements(*bias) != uint64_t{weight.spec.matrices} * weight.spec.rows || bias->shape.empty() ||
      bias->shape.back() != weight.spec.rows) {
    // A convolution's bias has another shape and nothing here would add it. Dropping an FFN's would change results.
    return absl::StrContains(bias->name, "ffn_") ? Misfit(model, *bias, weight) : absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(weight.spec.bias, model.ReadFloats(*bias));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<GgufWeights> SelectWeights(const GgufModel& model, const NameFilter& filter) {
  GgufWeights result{.skipped_tensors = model.tensors().size()};
  for (const GgufTensor& tensor : model.tensors()) {
    const std::optional<WeightType> type = tensor.type();
    if (!type || !IsWeight(tensor) || (filter && !filter(tensor.name))) continue;
    GgufWeight& weight = result.weights.emplace_back(GgufWeight{.tensor = &tensor, .shape = tensor.shape});
    if (weight.shape.size() == 1) weight.shape.insert(weight.shape.begin(), 1);
    const absl::StatusOr<WeightSpec> spec = SpecOfShape(*type, weight.shape);
    if (!spec.ok()) {
      return InFile(model.PathOf(tensor), absl::InvalidArgumentError(absl::StrCat("tensor ", Quoted(tensor.name), ": ",
                                                                                  spec.status().message())));
    }
    weight.spec = *spec;
    ABSL_RETURN_IF_ERROR(AttachScales(model, weight));
    ABSL_RETURN_IF_ERROR(AttachBias(model, weight));
    result.skipped_tensors -= 1 + (weight.spec.scales.empty() ? 0 : 1) + (weight.spec.bias.empty() ? 0 : 1);
  }
  return result;
}

absl::StatusOr<WeightSpec> SpecOfShape(WeightType type, std::span<const uint64_t> shape) {
  if (shape.size() < 2 || shape.size() > 4) {
    return absl::InvalidArgumentError(absl::StrCat("shape has ", shape.size(), " dimensions; expected 2, 3 or 4"));
  }
  const auto refuse = [&](std::string_view expected) {
    return absl::InvalidArgumentError(absl::StrCat("shape is ", ShapeText(shape), "; expected ", expected));
  };
  if (std::ranges::min(shape) == 0) return refuse("no dimension of 0");
  const uint64_t matrices = std::reduce(shape.begin(), shape.end() - 2, uint64_t{1}, std::multiplies());
  if (std::max(std::ranges::max(shape), matrices) > UINT32_MAX) return refuse("dimensions below 2^32");
  const TypeInfo& info = Info(type);
  if (shape.back() % info.block_elements != 0) {
    return refuse(absl::StrCat("K to be a multiple of ", info.block_elements, " for ", info.name));
  }
  return WeightSpec{.type = type,
                    .matrices = static_cast<uint32_t>(matrices),
                    .rows = static_cast<uint32_t>(shape[shape.size() - 2]),
                    .columns = static_cast<uint32_t>(shape.back())};
}

}  // namespace quern
