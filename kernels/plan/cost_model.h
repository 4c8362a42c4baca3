// Forecasts a product's time from four things that can each bound it: the multiprocessors' instruction slots, the
// chain of dependent loads, the memory and the second-level cache.
#pragma once

#include "kernels/plan/plan.h"

namespace quern {

// What launches ask of the device, in seconds.
struct Strain {
  double busy = 0;
  double chain = 0;
  double cache = 0;
  double join = 0;  // Adding up the parts of a split K, which overlaps nothing.
  bool prepared = false;

  // Launches of one plan run side by side.
  void operator+=(const Strain& other);
};

class CostModel {
 public:
  CostModel(const DeviceFacts& facts, const WeightSpec& spec);

  uint32_t steps() const { return steps_; }

  // Workgroups of `runs` runs, as a fraction of those that the device holds at once.
  double Fill(const Launch& launch, uint32_t runs) const;

  // A launch that is not `alone` shares its last wave of workgroups with the next.
  Strain Of(const Launch& launch, uint32_t runs, bool alone = true) const;

  double Seconds(const Strain& strain, uint32_t matrices, uint32_t routed) const;

  // Without choosing a plan: the weights' bytes, or the arithmetic at the best rate that the kernels reach.
  double RoughSeconds(double matrices, double routed, bool with_matrix_units) const;

 private:
  double Workgroups(const Launch& launch, uint32_t runs) const;
  uint32_t Resident(const Variant& variant) const;
  double StepCycles(const Variant& variant) const;

  Layout layout_;
  uint32_t row_tiles_;
  uint32_t steps_;
  double multiprocessors_;
  double slowness_;
  double decode_cycles_;
};

}  // namespace quern
