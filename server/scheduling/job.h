// One request as the scheduler sees it.
#pragma once

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/engine/engine.h"

namespace quern {

// Valid work of at least one token. Its owner keeps it, and all that it points to, alive and unchanged until Done.
class Job {
 public:
  virtual ~Job() = default;

  // Called once, as the scheduler's last use of the job, when the GPU no longer touches its tensors. It runs on the
  // scheduler's thread, so it only hands the job on.
  virtual void Done() = 0;

  Operation operation;
  Share share;
  uint64_t input_token_bytes = 0;  // What one token takes of each tensor.
  uint64_t output_token_bytes = 0;
  uint64_t client = 0;  // Jobs with the same value share one fair portion of the GPU.
  absl::Time deadline = absl::InfiniteFuture();
  const std::atomic<bool>* cancelled = nullptr;  // Optional.

  // The outcome, for Done to read.
  absl::Status status;
  absl::Time dispatched = absl::InfiniteFuture();  // When its first tokens went to the GPU, if any did.
  uint32_t batch_requests = 0;                     // The most jobs in any product that it was part of.

 private:
  friend class FairQueue;
  friend class Scheduler;

  absl::Duration cost_;
  uint32_t tokens_taken_ = 0;
  uint32_t holders_ = 1;  // The queue, and each batch with some of its tokens.
};

}  // namespace quern
