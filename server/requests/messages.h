// Between the API's compute messages and calls. Shared memory carries the same messages as gRPC.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "quern/v1/compute.pb.h"
#include "server/requests/frontend.h"

namespace quern {

// Sets the call's kind and deadline, and admits it. Where x's data travels outside the message, `outside_bytes` is its
// size.
absl::Status AdmitMessage(Frontend& frontend, const v1::StreamRequest& message, std::optional<uint64_t> outside_bytes,
                          Call& call);

// Admits a message that holds its data, and moves that data into the call's input: the one copy of the activations.
absl::Status AdmitAndStage(Frontend& frontend, v1::StreamRequest& message, Call& call);

// These two leave y's data out.
void DescribeResult(const Call& call, v1::ComputeResponse& response);
v1::StreamResponse DescribeOutcome(const Call& call, uint64_t tag);

// Lends the call's output buffer, with no copy. It stays reserved until the last reference to the Cord has gone.
absl::Cord TakeOutput(Call& call);

}  // namespace quern
