// A cell's data, its floor and the way it is timed, all the same for Quern and for the peers.
#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <vector>

#include "bench/kernels/cells.h"
#include "kernels/formats/reference.h"

namespace quern::bench {

// Operations rotate through this many copies of a weight, so that the GPU's cache holds none of what they read.
uint32_t CopiesOf(const WeightSpec& spec);
std::vector<std::byte> WeightBytes(const WeightSpec& spec);

class Workload {
 public:
  explicit Workload(const Cell& cell);

  std::span<const float> x() const { return x_; }
  double flops() const;
  double bytes() const {
    return weight_bytes_ + 4.0 * cell_.tokens * (cell_.spec.columns + cell_.slots * cell_.spec.rows);
  }
  // On an H100: the longer of its measured times to read that many bytes and to do that much arithmetic.
  double FloorSeconds() const;

  // How many operations go once through the rotation.
  uint32_t Rotation() const;
  // Those of a timed run: whole rotations that take milliseconds, so that submitting and waiting add about a hundredth.
  // Fewer where one operation alone, as on a CPU, takes `seconds_of_one`.
  uint32_t Operations(double seconds_of_one = 0) const;
  // Operation i uses copy i % CopiesOf, and with each turn through the copies its ids move on to other experts.
  std::vector<int32_t> Ids(uint32_t operation) const;

  // The last few tokens are checked, at rows spread over the weight.
  uint32_t first_checked_token() const { return cell_.tokens - std::min(cell_.tokens, 4U); }
  ExpectedProduct Expected(std::span<const std::byte> weight, uint32_t operation) const;

 private:
  Cell cell_;
  std::span<const float> x_;
  std::vector<int32_t> ids_;
  double weight_bytes_ = 0;  // Of the matrices in use.
};

// When the GPU last had work. After a pause of a second or so, it runs at a third of its speed for 300 ms.
using Clock = std::chrono::steady_clock;

// The median wall time of `run`, which returns when the GPU is done, after warming up.
double MedianSeconds(const std::function<void()>& run, Clock::time_point& last_busy);

double SecondsOf(const std::function<void()>& run);

struct Measurement {
  double seconds = 0;  // Of one operation; zero where there is none.
  double error = 0;
};

}  // namespace quern::bench
