// Decides which waiting tokens go to the GPU next. It has no thread or lock, and is told the time.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "kernels/engine/engine.h"
#include "server/scheduling/job.h"

namespace quern {

// What one submission holds.
struct Batch {
  std::vector<Product> products;
  std::vector<Job*> jobs;  // The owner of each share, in the products' order.
  absl::Duration estimate;
};

// Start-time fair queueing: a job's turn comes after the estimated GPU time of its client's earlier jobs, so clients
// with a backlog get equal time however much each sends, and a client without one goes next.
class FairQueue {
 public:
  // `divisible` lets one job's tokens be spread over several batches.
  FairQueue(const Engine& engine, bool divisible) : engine_(engine), divisible_(divisible) {}

  bool empty() const { return waiting_.empty(); }

  void Push(Job& job);

  // Removes and returns the jobs that have expired, were cancelled or have failed in part, each with its status set.
  // With a `failure`, that is all of them.
  std::vector<Job*> DropDead(absl::Time now, const absl::Status& failure);

  // Takes the job whose turn it is with all that can share its product, then further products while the estimate
  // stays within `slice`. The batch holds each of its jobs. The queue is not empty.
  Batch Take(absl::Duration slice);

 private:
  struct Entry {
    absl::Duration turn;
    Job* job;
  };

  struct Cut {
    uint64_t tokens;
    absl::Duration estimate;
  };

  Cut CutToSlice(const Job& lead, uint64_t tokens, absl::Duration slice) const;
  void TakeProduct(uint64_t rows, Batch& batch);
  void Insert(Entry entry);

  const Engine& engine_;
  const bool divisible_;
  std::vector<Entry> waiting_;  // By turn, then by arrival.
  absl::Duration current_turn_;
  absl::flat_hash_map<uint64_t, absl::Duration> next_turn_;  // By client.
};

}  // namespace quern
