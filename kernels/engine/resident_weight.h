// A weight in GPU memory, and its way there.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "kernels/engine/engine.h"
#include "kernels/engine/pipelines.h"
#include "kernels/engine/uploader.h"
#include "kernels/plan/planner.h"

namespace quern {

// The same rows of every matrix. A weight has one band, unless a matrix exceeds a buffer or its rows exceed a grid.
// Kernels see each band as a weight of its own.
struct Band {
  uint32_t first_row_tile = 0;
  uint32_t row_tiles = 0;
  uint64_t matrix_bytes = 0;
  uint32_t matrices_per_buffer = 0;
  std::vector<std::unique_ptr<gpu::Buffer>> buffers;

  const gpu::Buffer& BufferOf(uint32_t matrix) const { return *buffers[matrix / matrices_per_buffer]; }
  uint64_t OffsetOf(uint32_t matrix) const { return matrix % matrices_per_buffer * matrix_bytes; }
  gpu::Address AddressOf(uint32_t matrix) const { return BufferOf(matrix).address() + OffsetOf(matrix); }
};

class ResidentWeight : public Weight {
 public:
  // `total_bytes` counts this weight while it lives.
  ResidentWeight(WeightSpec spec, Planner planner, std::vector<Band> bands, std::atomic<uint64_t>& total_bytes);
  ~ResidentWeight() override;

  static const ResidentWeight& Of(const Weight& weight) { return static_cast<const ResidentWeight&>(weight); }

  const WeightSpec& spec() const override { return spec_; }
  const Layout& layout() const { return layout_; }
  const Planner& planner() const { return planner_; }
  std::span<const Band> bands() const { return bands_; }

  // The planner's choice, remembered for the next call, which is often alike. For the submitting thread only.
  const Plan& PlanFor(const Demand& demand) const;

 private:
  WeightSpec spec_;
  Layout layout_;
  Planner planner_;
  std::vector<Band> bands_;
  std::atomic<uint64_t>& total_bytes_;
  mutable std::optional<std::pair<Demand, Plan>> last_plan_;
};

absl::StatusOr<std::vector<Band>> AllocateBands(gpu::Device& device, const DeviceFacts& facts, const WeightSpec& spec);

std::unique_ptr<WeightLoader> MakeLoader(std::shared_ptr<const ResidentWeight> weight, Uploader& uploader,
                                         Pipelines& pipelines);

}  // namespace quern
