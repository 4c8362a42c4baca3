// Turns file bytes into a resident model, on many threads and with bounded host memory. Loads and uploads share it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/engine/engine.h"
#include "proto/digest.h"
#include "server/models/model_store.h"

namespace quern {

struct WeightPlan {
  std::string name;
  std::vector<uint64_t> shape;
  WeightSpec spec;
  uint64_t digest = 0;                     // What the bytes must have, or 0.
  std::shared_ptr<const Weight> resident;  // If set, this is the weight, and it needs no bytes.
};

struct ModelPlan {
  std::string name;
  std::string architecture;
  std::vector<WeightPlan> weights;
};

// Refuses names that could not be listed, and weights that no engine takes.
absl::Status ValidatePlan(const ModelPlan& plan);

// Its methods belong to one thread. Destroying it unfinished frees all that it took.
class ModelBuilder {
 public:
  // Fills a buffer with one piece's bytes. It runs later, on a worker.
  using Source = absl::AnyInvocable<absl::Status(std::span<std::byte>)>;

  // Reserves all of the model's GPU memory, so that one that does not fit fails before any byte is read.
  static absl::StatusOr<std::unique_ptr<ModelBuilder>> Begin(Engine& engine, ModelPlan plan, uint32_t threads);
  ~ModelBuilder();

  // Weights are numbered as in the plan. One that is already resident has no pieces.
  std::span<const WeightPiece> pieces(size_t weight) const { return weights_[weight].pieces; }
  const std::string& name(size_t weight) const { return weights_[weight].result.name; }

  // Takes each piece once. Waits while the workers are behind, and returns the first error of any piece so far.
  absl::Status Write(size_t weight, size_t piece, Source source);

  // Follows the last Write.
  absl::StatusOr<ModelHandle> Finish();

 private:
  struct Pending {
    NamedWeight result;
    std::vector<WeightPiece> pieces;
    std::unique_ptr<WeightLoader> loader;
    std::optional<WeightDigest> digest;
    std::atomic<size_t> pieces_left = 0;
  };
  struct Task {
    Pending* weight;
    size_t piece;
    Source source;
  };

  ModelBuilder() = default;
  void Work();
  static absl::Status Run(Task& task, std::vector<std::byte>& buffer);
  void JoinWorkers();

  std::string name_;
  std::string architecture_;
  std::deque<Pending> weights_;
  std::vector<std::thread> workers_;

  absl::Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace quern
