#include "bench/kernels/workload.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "kernels/formats/synthetic.h"

namespace quern::bench {
namespace {

constexpr double kRotationBytes = 400e6;
constexpr uint32_t kMaxOperations = 256;

// Fitted to cold reads of 4 to 1024 MiB in one dispatch, and to cooperative matrices with operands in registers.
constexpr double kFloorLatency = 2.6e-6, kFloorBytesPerSecond = 3.2e12, kFloorFlopsPerSecond = 633e12;

// Cells share one stream of activations, since making a hundred million takes longer than timing most cells.
std::span<const float> Activations(size_t count) {
  static std::vector<float> stream;
  if (stream.size() < count) stream = RandomActivations(count, 1);
  return std::span(stream).first(count);
}

}  // namespace

uint32_t CopiesOf(const WeightSpec& spec) {
  return std::min<double>(std::ceil(kRotationBytes / static_cast<double>(spec.FileBytes())), kMaxOperations);
}

std::vector<std::byte> WeightBytes(const WeightSpec& spec) {
  std::vector<std::byte> bytes = RandomWeightBytes(spec, 1);
  // No quantizer sets the top bit of an NVFP4 scale, and ggml's GPU back ends do not ignore it.
  for (size_t block = 0; spec.type == WeightType::kNVFP4 && block < bytes.size(); block += 36) {
    for (size_t i = 0; i < 4; ++i) bytes[block + i] &= std::byte{0x7F};
  }
  return bytes;
}

Workload::Workload(const Cell& cell) : cell_(cell), x_(Activations(size_t{cell.tokens} * cell.spec.columns)) {
  if (cell.routed()) ids_ = RandomIds(cell.tokens, cell.slots, cell.spec.matrices, cell.zipf ? 1 : 0, 1);
  const size_t used = std::max<size_t>(1, std::set(ids_.begin(), ids_.end()).size());
  weight_bytes_ = static_cast<double>(used * cell.spec.rows * cell.spec.RowBytes());
}

double Workload::flops() const { return 2.0 * cell_.tokens * cell_.slots * cell_.spec.rows * cell_.spec.columns; }

double Workload::FloorSeconds() const {
  return std::max(kFloorLatency + bytes() / kFloorBytesPerSecond, flops() / kFloorFlopsPerSecond);
}

uint32_t Workload::Rotation() const {
  return std::min<double>(std::ceil(kRotationBytes / weight_bytes_), kMaxOperations);
}

uint32_t Workload::Operations(double seconds_of_one) const {
  if (seconds_of_one > 5e-3) return 1;
  const uint32_t copies = CopiesOf(cell_.spec);
  const auto turns = static_cast<uint32_t>(std::ceil(std::max<double>(Rotation(), 3e-3 / FloorSeconds()) / copies));
  return std::min(turns, kMaxOperations / copies) * copies;
}

std::vector<int32_t> Workload::Ids(uint32_t operation) const {
  std::vector<int32_t> ids = ids_;
  for (int32_t& id : ids) id = (id + operation / CopiesOf(cell_.spec) * 13) % cell_.spec.matrices;
  return ids;
}

ExpectedProduct Workload::Expected(std::span<const std::byte> weight, uint32_t operation) const {
  const std::vector<int32_t> ids = Ids(operation);
  const size_t first = first_checked_token();
  const Routing routing{.tokens = cell_.tokens - first_checked_token(),
                        .slots = cell_.slots,
                        .ids = std::span(ids).subspan(ids.empty() ? 0 : first * cell_.slots)};
  return ReferenceProduct({cell_.spec, weight}, routing, x_.subspan(first * cell_.spec.columns), 64);
}

double SecondsOf(const std::function<void()>& run) {
  const Clock::time_point start = Clock::now();
  run();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double MedianSeconds(const std::function<void()>& run, Clock::time_point& last_busy) {
  using namespace std::chrono_literals;
  const Clock::time_point start = Clock::now();
  const Clock::duration warm_up = std::min<Clock::duration>((start - last_busy) / 3, 400ms);
  do {
    run();
  } while (Clock::now() - start < warm_up);
  std::array<double, 5> times{};
  for (double& time : times) time = SecondsOf(run);
  last_busy = Clock::now();
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace quern::bench
