#include "server/rpc/model_messages.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/formats/gguf.h"
#include "kernels/formats/gguf_weights.h"

namespace quern {
namespace {

absl::StatusOr<WeightPlan> PlanOfWeight(const v1::UploadWeight& weight) {
  const std::optional<WeightType> type = TypeFromName(weight.type());
  if (!type) {
    return absl::InvalidArgumentError(
        absl::StrCat("type is ", Quoted(weight.type()), "; expected a weight type, such as \"Q4_K\" or \"F16\""));
  }
  WeightPlan plan{
      .name = weight.name(), .shape = {weight.shape().begin(), weight.shape().end()}, .digest = weight.digest()};
  ABSL_ASSIGN_OR_RETURN(plan.spec, SpecOfShape(*type, plan.shape));
  plan.spec.scales.assign(weight.scales().begin(), weight.scales().end());
  plan.spec.bias.assign(weight.bias().begin(), weight.bias().end());
  return plan;
}

}  // namespace

v1::Model DescribeModel(const Model& model) {
  v1::Model description;
  description.set_name(model.name());
  description.set_digest(model.digest());
  description.set_architecture(model.architecture());
  for (const NamedWeight& resident : model.weights()) {
    const WeightSpec& spec = resident.spec();
    v1::Weight& weight = *description.add_weights();
    weight.set_name(resident.name);
    weight.set_type(Info(spec.type).name);
    weight.mutable_shape()->Assign(resident.shape.begin(), resident.shape.end());
    weight.set_digest(resident.digest);
    weight.set_file_bytes(spec.FileBytes());
    weight.set_resident_bytes(ResidentBytes(spec));
    weight.set_has_scales(!spec.scales.empty());
    weight.set_has_bias(!spec.bias.empty());
  }
  return description;
}

absl::StatusOr<ModelPlan> PlanOfManifest(const v1::UploadManifest& manifest) {
  if (std::cmp_greater(manifest.weights_size(), kMaxGgufTensors)) {
    return absl::InvalidArgumentError(
        absl::StrCat("weights has ", manifest.weights_size(), " elements; the limit is ", kMaxGgufTensors));
  }
  ModelPlan plan{.name = manifest.name(), .architecture = manifest.architecture()};
  for (const v1::UploadWeight& weight : manifest.weights()) {
    absl::StatusOr<WeightPlan> planned = PlanOfWeight(weight);
    if (!planned.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat("weight ", Quoted(weight.name()), ": ", planned.status().message()));
    }
    plan.weights.push_back(*std::move(planned));
  }
  return plan;
}

}  // namespace quern
