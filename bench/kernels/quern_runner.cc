#include "bench/kernels/quern_runner.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

#include "absl/log/check.h"

namespace quern::bench {
namespace {

template <typename T>
T Must(absl::StatusOr<T> result) {
  CHECK_OK(result.status());
  return *std::move(result);
}

}  // namespace

QuernRunner::QuernRunner(VulkanEngine& engine)
    : engine_(engine),
      recorder_(Must(Recorder::Create(engine.gpu(), 0, 1 << 30))),
      copier_(Must(engine.gpu().NewCommands(0))) {}

void QuernRunner::LoadCopies(const WeightSpec& spec) {
  copies_.clear();
  weight_bytes_ = WeightBytes(spec);
  std::vector<std::unique_ptr<WeightLoader>> loaders(CopiesOf(spec));
  for (auto& loader : loaders) loader = Must(engine_.BeginWeight(spec));
  const std::span<const WeightPiece> pieces = loaders[0]->pieces();
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < loaders.size() * pieces.size(); i = next++) {
      const WeightPiece& piece = pieces[i % pieces.size()];
      CHECK_OK(loaders[i / pieces.size()]->Write(i % pieces.size(),
                                                 std::span(weight_bytes_).subspan(piece.offset, piece.bytes)));
    }
  };
  std::vector<std::jthread> threads(std::thread::hardware_concurrency());
  for (std::jthread& thread : threads) thread = std::jthread(work);
  threads.clear();
  for (auto& loader : loaders) copies_.push_back(Must(loader->Finish()));
}

void QuernRunner::SetUp(const Cell& cell, const Workload& workload) {
  if (copies_.empty() || !cell.SameWeight(cell_)) LoadCopies(cell.spec);
  cell_ = cell, workload_ = &workload, expected_.reset();

  groupings_.clear();
  for (uint32_t operation = 0; operation < workload.Operations(); operation += copies_.size()) {
    const std::vector<int32_t> ids = workload.Ids(operation);
    groupings_.push_back(GroupByMatrix(std::array{Routing{cell.tokens, 1, cell.slots, ids}}, cell.spec.matrices));
  }
  const auto allocate = [&](uint64_t bytes, gpu::Placement placement) {
    return Must(engine_.gpu().Allocate(bytes, placement));
  };
  const uint32_t checked_rows = (cell.tokens - workload.first_checked_token()) * cell.slots;
  x_ = allocate(workload.x().size_bytes(), gpu::Placement::kDevice);
  y_ = allocate(FloatRows::ForResults(cell.tokens * cell.slots, cell.spec.rows).bytes(), gpu::Placement::kDevice);
  checked_ = allocate(FloatRows::ForResults(checked_rows, cell.spec.rows).bytes(), gpu::Placement::kHost);

  const auto staged = allocate(x_->size(), gpu::Placement::kHost);
  std::memcpy(staged->mapped(), workload.x().data(), x_->size());
  Copy(*staged, 0, *x_, 0, x_->size());
}

void QuernRunner::Copy(const gpu::Buffer& from, uint64_t from_offset, const gpu::Buffer& to, uint64_t to_offset,
                       uint64_t bytes) {
  CHECK_OK(copier_->Begin());
  copier_->Copy(from, from_offset, to, to_offset, bytes);
  CHECK_OK(copier_->End());
  CHECK_OK(copier_->Run());
}

// The last operation is always the one whose result is known.
void QuernRunner::Record(const Plan& plan, uint32_t operations) {
  FloatRows x = FloatRows::ForInputs(cell_.tokens, cell_.spec.columns);
  FloatRows y = FloatRows::ForResults(cell_.tokens * cell_.slots, cell_.spec.rows);
  x.address = x_->address(), y.address = y_->address();
  CHECK_OK(recorder_->Begin());
  Passes passes(engine_.facts(), engine_.pipelines(), *recorder_);
  for (uint32_t i = operations; i-- > 0;) {
    const Grouping& grouping = groupings_[i / copies_.size()];
    const Routes routes{grouping, Must(recorder_->Table(grouping.routes))};
    const Inputs inputs = Must(passes.FromFloats(Phase::kInputs, x, plan.form()));
    CHECK_OK(passes.Multiply(Phase::kProduct, ResidentWeight::Of(*copies_[i % copies_.size()]), plan, routes, inputs, y,
                             false));
    recorder_->Flush();
  }
  CHECK_OK(recorder_->End());
}

// Leaves NaNs behind, so that no later plan passes on this one's results.
double QuernRunner::CheckAndSpoil() {
  if (!expected_) expected_ = workload_->Expected(weight_bytes_, 0);
  const uint64_t offset = y_->size() - checked_->size();
  Copy(*y_, offset, *checked_, 0, checked_->size());
  const std::span padded(reinterpret_cast<float*>(checked_->mapped()), checked_->size() / sizeof(float));
  std::vector<float> y;
  for (size_t row = 0; row < padded.size(); row += FloatRows::ForResults(1, cell_.spec.rows).stride) {
    y.insert(y.end(), &padded[row], &padded[row] + cell_.spec.rows);
  }
  std::ranges::fill(padded, NAN);
  Copy(*checked_, 0, *y_, offset, checked_->size());
  return ProductError(*expected_, y);
}

Measurement QuernRunner::Time(const Plan& plan) {
  const auto run = [&] { CHECK_OK(recorder_->commands().Run()); };
  Record(plan, 1);
  run();
  const uint32_t operations = workload_->Operations(SecondsOf(run));
  Record(plan, operations);
  return {MedianSeconds(run, last_busy_) / operations, CheckAndSpoil()};
}

Measurement QuernRunner::TimeBriefly(const Plan& plan) {
  if (Clock::now() - last_busy_ > std::chrono::seconds(2)) Time(plan);
  // Where arithmetic takes far longer than reading the weight, two copies are rotation enough.
  const uint32_t operations = std::min<double>(workload_->Rotation(), 2 + 2e-4 / workload_->FloorSeconds());
  Record(plan, operations);
  absl::Duration best = absl::InfiniteDuration();
  for (int run = 0; run < 2; ++run) {
    CHECK_OK(recorder_->commands().Run());
    best = std::min(best, recorder_->commands().Elapsed());
  }
  last_busy_ = Clock::now();
  return {absl::ToDoubleSeconds(best) / operations, CheckAndSpoil()};
}

}  // namespace quern::bench
