// Cutting a large call by its tokens, so that several threads and connections carry it at once.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/client.h"

namespace quern::client {

// Empty where the call should go whole: it is small, it has batches, or it is malformed and the server should say how.
std::vector<Call> CutIntoParts(const Call& call, const Options& options);

// The outcome of the whole call. A failure is that of the first part to have one.
absl::StatusOr<Reply> JoinParts(std::span<const Call> parts, std::span<const absl::StatusOr<Reply>> outcomes);

}  // namespace quern::client
