#include "server/scheduling/scheduler.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "server/clock.h"
#include "tests/support/cpu_engine.h"
#include "tests/support/eventually.h"
#include "tests/support/status.h"

namespace quern {
namespace {

using enum absl::StatusCode;
using Shape = CpuEngine::Shape;
using testing::Each;
using testing::ElementsAre;

// The CPU engine estimates a microsecond a token, so a slice is this many tokens.
constexpr int kSlice = 100;

// Multiplies one number a token by a 1 x 1 weight.
struct TestJob final : Job {
  void Done() override {
    EXPECT_FALSE(done);
    done = true;
  }

  std::vector<float> expected;
  std::unique_ptr<HostBuffer> input;
  std::unique_ptr<HostBuffer> output;
  std::atomic<bool> done = false;
};

class SchedulerTest : public testing::Test, private SchedulerObserver {
 protected:
  ~SchedulerTest() override { engine_.Release(); }

  std::shared_ptr<const Weight> MakeWeight() {
    const auto loader = Must(engine_.BeginWeight({.rows = 1, .columns = 1}));
    CHECK_OK(loader->Write(0, FromFloats(ElementType::kF32, std::vector{1.F})));
    return Must(loader->Finish());
  }

  TestJob& Make(uint32_t tokens, uint64_t client = 0) {
    TestJob& job = jobs_.emplace_back();
    job.expected.resize(tokens);
    std::iota(job.expected.begin(), job.expected.end(), 10000.F * jobs_.size());
    job.input = Must(engine_.Allocate(uint64_t{4} * tokens, HostUse::kInput));
    job.output = Must(engine_.Allocate(uint64_t{4} * tokens, HostUse::kOutput));
    std::ranges::copy(FromFloats(ElementType::kF32, job.expected), job.input->bytes().begin());
    job.operation.weight = weight_;
    job.share = {.routing = {.tokens = tokens}, .input = {job.input.get()}, .output = {job.output.get()}};
    job.input_token_bytes = job.output_token_bytes = 4;
    job.client = client;
    return job;
  }

  TestJob& Submit(TestJob& job) {
    scheduler_.Submit(job);
    return job;
  }

  void AwaitSubmissions(size_t count) {
    ASSERT_TRUE(Eventually([&] { return engine_.submissions().size() == count; }));
  }

  // Fills all of the engine's submissions, so that later jobs queue until Release.
  void Occupy() {
    engine_.Hold();
    for (size_t i = 1; i <= Engine::kMaxSubmissions; ++i) {
      Submit(Make(i == 1 ? 1 : kSlice));
      AwaitSubmissions(i);
    }
  }

  // Returns what was submitted after Occupy.
  std::vector<Shape> Drain() {
    engine_.Release();
    scheduler_.Stop();
    const std::vector<Shape> all = engine_.submissions();
    return {all.begin() + Engine::kMaxSubmissions, all.end()};
  }

  static void ExpectRight(const TestJob& job) {
    ASSERT_TRUE(job.done);
    EXPECT_OK(job.status);
    EXPECT_EQ(ToFloats(ElementType::kF32, job.output->bytes().first(4 * job.expected.size())), job.expected);
  }

  void Submitted(std::span<const Product> /*products*/) override {}
  void Completed(const Submission& /*submission*/) override {}
  void DeviceLost(const absl::Status& /*cause*/) override { ++losses_; }

  CpuEngine engine_;
  std::shared_ptr<const Weight> weight_ = MakeWeight();
  std::deque<TestJob> jobs_;
  std::atomic<int> losses_ = 0;
  Scheduler scheduler_{engine_, *this, {.slice = absl::Microseconds(kSlice), .poll = absl::ZeroDuration()}};
};

TEST_F(SchedulerTest, EqualOperationsMergeAndOthersShareTheSubmission) {
  Occupy();
  Submit(Make(1));
  TestJob& exact = Make(2);
  exact.operation.precision = Precision::kExact;
  Submit(exact);
  TestJob& other = Make(3);
  other.operation.weight = MakeWeight();
  Submit(other);
  const TestJob& last = Submit(Make(4));
  EXPECT_THAT(Drain(), ElementsAre(Shape{{1, 4}, {2}, {3}}));
  EXPECT_EQ(last.batch_requests, 2);
  EXPECT_EQ(exact.batch_requests, 1);
  for (const TestJob& job : jobs_) ExpectRight(job);
}

TEST_F(SchedulerTest, ALargeJobIsCutAndASmallOneOvertakesIt) {
  Occupy();
  const TestJob& large = Submit(Make(3001));
  const TestJob& small = Submit(Make(1));
  const std::vector<Shape> submissions = Drain();
  EXPECT_EQ(submissions.front(), Shape{{1}});
  for (const Shape& shape : submissions) EXPECT_THAT(shape, ElementsAre(ElementsAre(testing::Le(kSlice))));
  EXPECT_LE(submissions.size(), 2 * 3001 / kSlice);
  ExpectRight(large);
  ExpectRight(small);
}

TEST_F(SchedulerTest, BulkWorkLeavesASubmissionForInteractiveWork) {
  const TestJob& first = Submit(Make(1));
  ASSERT_TRUE(Eventually([&] { return first.done.load(); }));
  engine_.Hold();
  Submit(Make(50 * kSlice));
  AwaitSubmissions(3);
  Submit(Make(2));
  AwaitSubmissions(4);
  EXPECT_EQ(engine_.submissions().back(), Shape{{2}});
}

TEST_F(SchedulerTest, InteractiveWorkDoesNotStarveBulkWork) {
  Occupy();
  for (int i = 0; i < 1000; ++i) Submit(Make(8));
  Submit(Make(kSlice));
  const std::vector<Shape> submissions = Drain();
  EXPECT_GT(submissions.size(), 50);
  EXPECT_LE(std::ranges::find(submissions, Shape{{kSlice}}) - submissions.begin(), 3);
}

TEST_F(SchedulerTest, AClientWithABacklogDoesNotDelayAnother) {
  Occupy();
  for (int i = 0; i < 1000; ++i) Submit(Make(8, /*client=*/1));
  for (int i = 0; i < 3; ++i) Submit(Make(7, /*client=*/2));
  EXPECT_EQ(std::ranges::count(Drain().front().front(), 7), 3);
}

TEST_F(SchedulerTest, LargeJobsOfTwoClientsTakeTurns) {
  Occupy();
  const TestJob& first = Submit(Make(40 * kSlice, /*client=*/1));
  const TestJob& behind_first = Submit(Make(kSlice, /*client=*/1));
  const TestJob& second = Submit(Make(kSlice, /*client=*/2));
  Drain();
  EXPECT_LT(second.dispatched, behind_first.dispatched);
  for (const TestJob* job : {&first, &behind_first, &second}) ExpectRight(*job);
}

TEST_F(SchedulerTest, AProductIsNotCutWhereReadingTheWeightsDominates) {
  Occupy();
  engine_.fixed_micros = 10 * kSlice;
  Submit(Make(5 * kSlice));
  EXPECT_THAT(Drain(), ElementsAre(Shape{{5 * kSlice}}));
}

TEST_F(SchedulerTest, DeadJobsAreAnsweredWhileTheGpuIsBusyAndNeverDispatched) {
  Occupy();
  TestJob& expired = Make(1);
  expired.deadline = Now() + absl::Milliseconds(1);
  std::atomic<bool> gone = false;
  TestJob& abandoned = Make(5 * kSlice);
  abandoned.cancelled = &gone;
  Submit(expired);
  Submit(abandoned);
  Submit(Make(2));
  gone = true;
  ASSERT_TRUE(Eventually([&] { return expired.done && abandoned.done; }));
  EXPECT_EQ(expired.status.code(), kDeadlineExceeded);
  EXPECT_EQ(abandoned.status.code(), kCancelled);
  EXPECT_THAT(Drain(), ElementsAre(Shape{{2}}));
}

TEST_F(SchedulerTest, ACancelledJobWaitsForItsPartsOnTheGpu) {
  engine_.Hold();
  std::atomic<bool> gone = false;
  TestJob& job = Make(100 * kSlice);
  job.cancelled = &gone;
  Submit(job);
  AwaitSubmissions(Engine::kMaxSubmissions);
  gone = true;
  // Once this later job has been dropped, so has the rest of the first.
  TestJob& witness = Make(1);
  witness.cancelled = &gone;
  Submit(witness);
  ASSERT_TRUE(Eventually([&] { return witness.done.load(); }));
  EXPECT_FALSE(job.done);
  EXPECT_THAT(Drain(), testing::IsEmpty());
  EXPECT_EQ(job.status.code(), kCancelled);
}

TEST_F(SchedulerTest, JobsThatFitAloneDoNotFailTogether) {
  Occupy();
  engine_.max_shares = 1;
  for (uint32_t tokens = 1; tokens <= 3; ++tokens) Submit(Make(tokens));
  EXPECT_THAT(Drain(), ElementsAre(Shape{{1}}, Shape{{2}}, Shape{{3}}));
  for (const TestJob& job : jobs_) ExpectRight(job);
}

TEST_F(SchedulerTest, AJobThatDoesNotFitFailsAlone) {
  engine_.max_shares = 0;
  const TestJob& refused = Submit(Make(1));
  ASSERT_TRUE(Eventually([&] { return refused.done.load(); }));
  EXPECT_EQ(refused.status.code(), kResourceExhausted);
  engine_.max_shares = 1;
  const TestJob& next = Submit(Make(1));
  scheduler_.Stop();
  ExpectRight(next);
}

TEST_F(SchedulerTest, ALostDeviceFailsEveryJob) {
  Occupy();
  Submit(Make(1));
  Submit(Make(10 * kSlice));
  engine_.LoseDevice();
  Submit(Make(1));
  scheduler_.Stop();
  EXPECT_THAT(jobs_, Each(testing::Field(&Job::status, FailsWith(kUnavailable, "the GPU is lost"))));
  EXPECT_EQ(losses_, 1);
}

}  // namespace
}  // namespace quern
