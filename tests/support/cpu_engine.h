// An Engine that computes with the CPU reference, and whose time and failures a test controls.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/engine/engine.h"

namespace quern {

// Like a GPU, it touches a submission's buffers after Submit has returned, and hands out buffers full of rubbish.
class CpuEngine final : public Engine {
 public:
  // The tokens of each share of each product.
  using Shape = std::vector<std::vector<uint32_t>>;

  // No submission completes in between.
  void Hold();
  void Release();

  // Every later Submit and Wait fails.
  void LoseDevice();

  // Those accepted so far.
  std::vector<Shape> submissions() const;

  std::atomic<uint64_t> weight_capacity = UINT64_MAX;
  std::atomic<size_t> max_shares = SIZE_MAX;  // A submission with more finds no memory.
  std::atomic<bool> can_import = true;
  // Estimate is this, plus a microsecond for each slot of each token.
  std::atomic<int64_t> fixed_micros = 0;

  const DeviceDescription& device() const override { return device_; }
  MemoryUse memory() const override { return {weight_bytes_, weight_capacity - weight_bytes_}; }
  absl::StatusOr<std::unique_ptr<WeightLoader>> BeginWeight(WeightSpec spec) override;
  absl::StatusOr<std::unique_ptr<HostBuffer>> Allocate(uint64_t bytes, HostUse use) override;
  absl::StatusOr<std::unique_ptr<HostBuffer>> Import(std::span<std::byte> mapping) override;
  absl::Duration Estimate(const Operation& operation, uint64_t tokens, uint32_t slots) const override;
  absl::StatusOr<std::unique_ptr<Submission>> Submit(std::span<const Product> products) override;

 private:
  class CpuSubmission;

  const DeviceDescription device_{.name = "CPU double", .driver = "none", .software = true};
  std::atomic<uint64_t> weight_bytes_ = 0;
  std::atomic<size_t> open_submissions_ = 0;

  mutable absl::Mutex mutex_;
  bool held_ ABSL_GUARDED_BY(mutex_) = false;
  bool lost_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Shape> submissions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quern
