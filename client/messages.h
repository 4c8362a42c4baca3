// Between calls and the protocol's messages.
#pragma once

#include "absl/status/statusor.h"
#include "client/call.h"
#include "client/models.h"
#include "quern/v1/compute.pb.h"

namespace quern::client {

// Fills an empty request with all of the call but the input's elements, and returns the tensor that lacks them.
v1::Tensor& FillRequest(const Call& call, uint64_t pinned_digest, v1::StreamRequest& request);

absl::Status StatusOf(const v1::StreamResponse& response);

// Fails unless the call's output is exactly the size of the result.
absl::StatusOr<Reply> ReadReply(const v1::ComputeResponse& response, uint64_t result_bytes, const Call& call);

ModelInfo ReadModel(const v1::Model& model);

}  // namespace quern::client
