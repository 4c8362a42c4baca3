// Between models and the API's descriptions of them.
#pragma once

#include "absl/status/statusor.h"
#include "quern/v1/admin.pb.h"
#include "quern/v1/model.pb.h"
#include "server/models/model.h"
#include "server/models/model_builder.h"

namespace quern {

v1::Model DescribeModel(const Model& model);

absl::StatusOr<ModelPlan> PlanOfManifest(const v1::UploadManifest& manifest);

}  // namespace quern
