// The path that every compute request takes, whichever transport brought it:
//
//   transport's thread   Admit, place the tensors (Stage, unless they are where the GPU reaches them), Submit
//   scheduler's thread   Call::Done, which hands the call back
//   transport's thread   Finish, reply
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/engine/engine.h"
#include "server/budget.h"
#include "server/clock.h"
#include "server/metrics.h"
#include "server/models/model_store.h"
#include "server/options.h"
#include "server/requests/request.h"
#include "server/requests/validator.h"
#include "server/scheduling/job.h"
#include "server/scheduling/scheduler.h"

namespace quern {

// One request, from its arrival to its reply. A transport derives from it and sets the job's client and deadline.
class Call : public Job {
 public:
  explicit Call(Transport transport) : transport(transport) {}

  const Transport transport;
  std::optional<RequestKind> kind;  // Absent for a message that names no operation.
  absl::Time received = Now();

  // Set by Admit.
  Work work;
  uint64_t input_bytes = 0;
  uint64_t reserved_bytes = 0;
  Budget::Reservation reservation;  // Of queued bytes. It should live as long as the result does.

  // Set by Stage.
  std::unique_ptr<HostBuffer> input;
  std::unique_ptr<HostBuffer> output;
};

enum class ServerPhase : uint8_t { kStarting, kServing, kStopping };

// Thread-safe.
class Frontend {
 public:
  Frontend(Engine& engine, const ModelStore& store, Scheduler& scheduler, Metrics& metrics, const Limits& limits)
      : engine_(engine),
        store_(store),
        scheduler_(scheduler),
        metrics_(metrics),
        limits_(limits),
        queued_bytes_(limits.max_queued_bytes) {}

  // Validates the request and reserves room for it. Its message must live until the call is done, and meanwhile holds
  // `message_bytes` besides x's data.
  absl::Status Admit(const Request& request, uint64_t message_bytes, Call& call);

  // Gives the call input and output buffers. The caller fills the input.
  absl::Status Stage(Call& call);

  // Takes a call whatever became of it, with its status set. Done follows, on this thread if there is nothing to do.
  void Submit(Call& call);

  // Counts the call, and frees its input and its hold on the weights.
  void Finish(Call& call);

  // Nothing is admitted unless this is OK.
  absl::Status Serving() const;
  ServerPhase phase() const { return phase_; }
  // Phases only go forward.
  void Enter(ServerPhase phase);

  uint64_t queued_bytes() const { return queued_bytes_.used(); }

 private:
  Engine& engine_;
  const ModelStore& store_;
  Scheduler& scheduler_;
  Metrics& metrics_;
  const Limits limits_;
  Budget queued_bytes_;
  std::atomic<ServerPhase> phase_ = ServerPhase::kStarting;
};

}  // namespace quern
