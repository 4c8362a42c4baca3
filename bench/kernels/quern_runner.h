// Times Quern's own passes between F32 rows in device memory.
#pragma once

#include <memory>
#include <vector>

#include "bench/kernels/workload.h"
#include "kernels/engine/passes.h"
#include "kernels/engine/vulkan_engine.h"

namespace quern::bench {

// Any failure ends the process: a benchmark has nothing to fall back on.
class QuernRunner {
 public:
  explicit QuernRunner(VulkanEngine& engine);

  // `workload` must stay alive until the next call.
  void SetUp(const Cell& cell, const Workload& workload);

  const ResidentWeight& weight() const { return ResidentWeight::Of(*copies_.front()); }
  Census census() const { return Census(groupings_.front()); }

  // The measure that peers share.
  Measurement Time(const Plan& plan);
  // One short rotation by the GPU's own clock, for comparing thousands of plans.
  Measurement TimeBriefly(const Plan& plan);

 private:
  void LoadCopies(const WeightSpec& spec);
  void Record(const Plan& plan, uint32_t operations);
  double CheckAndSpoil();
  void Copy(const gpu::Buffer& from, uint64_t from_offset, const gpu::Buffer& to, uint64_t to_offset, uint64_t bytes);

  VulkanEngine& engine_;
  std::unique_ptr<Recorder> recorder_;
  std::unique_ptr<gpu::Commands> copier_;
  Clock::time_point last_busy_;

  Cell cell_;
  const Workload* workload_ = nullptr;
  std::vector<std::byte> weight_bytes_;
  std::vector<std::shared_ptr<const Weight>> copies_;
  std::vector<Grouping> groupings_;  // For each turn through the copies.
  std::unique_ptr<gpu::Buffer> x_, y_, checked_;
  std::optional<ExpectedProduct> expected_;
};

}  // namespace quern::bench
