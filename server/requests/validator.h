// The one gate between clients and the engine, which trusts its input.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "kernels/engine/engine.h"
#include "server/models/model_store.h"
#include "server/options.h"
#include "server/requests/request.h"

namespace quern {

// What a valid request asks for. The routing points into the request's message, or into `batch_ids`.
struct Work {
  Operation operation;
  Routing routing;
  std::vector<int32_t> batch_ids;  // The matrix of each token of a batched MulMat.
  absl::InlinedVector<uint64_t, 4> result_shape;
  ElementType result_type = ElementType::kF32;
  uint64_t result_bytes = 0;
  uint64_t model_digest = 0;
};

// Fills `work`, or says which field is wrong, what came and what was expected.
absl::Status Validate(const Request& request, const ModelStore& store, const Limits& limits, Work& work);

}  // namespace quern
