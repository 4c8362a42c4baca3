// Feeds the GPU. It knows neither gRPC nor Vulkan.
//
// Batching has no timer: an idle GPU starts at once, and whatever queues meanwhile forms the next submission. Short
// jobs are interactive and the rest are bulk. Each class has its own fair queue and its own submissions. Interactive
// ones go first, but neither class may hold all of the engine's submissions while the other is active, so an
// interactive job waits for at most two slices of bulk work and bulk work is never starved.
//
// The queue has no limit of its own: callers bound what they admit.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/engine/engine.h"
#include "server/mailbox.h"
#include "server/scheduling/fair_queue.h"
#include "server/scheduling/job.h"

namespace quern {

// Called on the scheduler's thread.
class SchedulerObserver {
 public:
  virtual ~SchedulerObserver() = default;
  virtual void Submitted(std::span<const Product> products) = 0;
  virtual void Completed(const Submission& submission) = 0;
  // At most once. Every job then fails with UNAVAILABLE.
  virtual void DeviceLost(const absl::Status& cause) = 0;
};

struct SchedulerOptions {
  absl::Duration slice;  // The estimated GPU time that a submission aims to stay within.
  absl::Duration poll;   // How long after its last work the thread polls before it sleeps.
};

class Scheduler {
 public:
  Scheduler(Engine& engine, SchedulerObserver& observer, SchedulerOptions options);
  ~Scheduler() { Stop(); }

  // Thread-safe, and returns at once.
  void Submit(Job& job);

  // Finishes the jobs already submitted and ends the thread. No Submit may follow.
  void Stop();

  // Submitted and not yet done.
  uint64_t jobs() const { return jobs_; }

 private:
  struct Flight {
    Batch batch;
    std::unique_ptr<Submission> submission;
    bool interactive;
  };

  void Run();
  bool Receive(absl::Time now);
  bool Launch(absl::Time now);
  void Start(Batch batch, bool interactive, absl::Time now);
  void RetrySeparately(const Batch& batch);
  bool Land(absl::Duration timeout);
  void DropDead(absl::Time now);
  void NoteFailure(const absl::Status& status);
  void Release(Job& job, const absl::Status& status);

  Engine& engine_;
  SchedulerObserver& observer_;
  const SchedulerOptions options_;
  Mailbox<Job*> inbox_;  // Null asks the thread to stop.
  std::atomic<uint64_t> jobs_ = 0;

  // These belong to the thread.
  FairQueue interactive_;
  FairQueue bulk_;
  std::vector<Flight> flights_;                 // Oldest first.
  absl::Time gpu_free_ = absl::InfinitePast();  // An estimate.
  absl::Time last_interactive_ = absl::InfinitePast();
  absl::Status lost_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace quern
