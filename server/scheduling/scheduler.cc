#include "server/scheduling/scheduler.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/clock.h"

namespace quern {
namespace {

// A decoding step is interactive however large the weights are.
constexpr uint32_t kInteractiveTokens = 8;
// With no interactive job for this long, bulk work takes every submission, and longer slices.
constexpr absl::Duration kInteractiveMemory = absl::Seconds(10);
constexpr int kUndisturbedSlices = 4;
// About what recording and submitting take. A second interactive batch is held until this long before the GPU is
// free, since it grows meanwhile and would start no sooner, unless bulk work would overtake it.
constexpr absl::Duration kSubmitLead = absl::Microseconds(25);
// A thread that sleeps on the GPU cannot see new jobs, so it looks up this often.
constexpr absl::Duration kBlockingWait = absl::Microseconds(500);

}  // namespace

Scheduler::Scheduler(Engine& engine, SchedulerObserver& observer, SchedulerOptions options)
    : engine_(engine),
      observer_(observer),
      options_(options),
      interactive_(engine, /*divisible=*/false),
      bulk_(engine, /*divisible=*/true),
      thread_([this] { Run(); }) {}

void Scheduler::Submit(Job& job) {
  job.cost_ = engine_.Estimate(job.operation, job.share.routing.tokens, job.share.routing.slots);
  ++jobs_;
  inbox_.Push(&job);
}

void Scheduler::Stop() {
  if (!thread_.joinable()) return;
  inbox_.Push(nullptr);
  thread_.join();
}

void Scheduler::Run() {
  pthread_setname_np(pthread_self(), "quern-scheduler");
  absl::Time last_work = absl::InfinitePast();
  while (!stopping_ || jobs_ > 0) {
    const absl::Time now = Now();
    bool worked = Receive(now);
    worked |= Launch(now);
    worked |= Land(absl::ZeroDuration());
    if (worked) {
      last_work = now;
    } else if (now - last_work < options_.poll) {
      Relax();
    } else if (flights_.empty()) {
      inbox_.Wait();
    } else {
      DropDead(now);
      if (Land(kBlockingWait)) last_work = Now();
    }
  }
}

bool Scheduler::Receive(absl::Time now) {
  bool received = false;
  while (const std::optional<Job*> next = inbox_.Pop()) {
    received = true;
    Job* job = *next;
    if (job == nullptr) {
      stopping_ = true;
    } else if (job->share.routing.tokens <= kInteractiveTokens || job->cost_ <= options_.slice / 2) {
      interactive_.Push(*job);
      last_interactive_ = now;
    } else {
      bulk_.Push(*job);
    }
  }
  return received;
}

bool Scheduler::Launch(absl::Time now) {
  if (flights_.size() == Engine::kMaxSubmissions) return false;
  const size_t interactive_flights = std::ranges::count(flights_, true, &Flight::interactive);
  const bool undisturbed = now - last_interactive_ > kInteractiveMemory;
  const bool second_is_due = now + kSubmitLead >= gpu_free_ || !bulk_.empty();
  const bool interactive = !interactive_.empty() && interactive_flights < (second_is_due ? 2U : 1U);
  const bool bulk =
      !bulk_.empty() && (undisturbed || flights_.size() - interactive_flights < Engine::kMaxSubmissions - 1);
  if (!interactive && !bulk) return false;

  DropDead(now);
  FairQueue& queue = interactive ? interactive_ : bulk_;
  if (!queue.empty()) Start(queue.Take(options_.slice * (undisturbed ? kUndisturbedSlices : 1)), interactive, now);
  return true;
}

void Scheduler::Start(Batch batch, bool interactive, absl::Time now) {
  absl::StatusOr<std::unique_ptr<Submission>> submission = engine_.Submit(batch.products);
  auto job = batch.jobs.begin();
  for (const Product& product : batch.products) {
    for (size_t i = 0; i < product.shares.size(); ++i, ++job) {
      (*job)->dispatched = std::min((*job)->dispatched, now);
      const size_t requests = submission.ok() ? product.shares.size() : 1;
      (*job)->batch_requests = std::max<uint32_t>((*job)->batch_requests, requests);
    }
  }
  if (!submission.ok()) {
    NoteFailure(submission.status());
    return RetrySeparately(batch);
  }
  observer_.Submitted(batch.products);
  gpu_free_ = std::max(gpu_free_, Now()) + batch.estimate;
  flights_.push_back({std::move(batch), *std::move(submission), interactive});
}

// A job must not fail because of the memory that its batch-mates, or other submissions, need.
void Scheduler::RetrySeparately(const Batch& batch) {
  auto job = batch.jobs.begin();
  for (const Product& product : batch.products) {
    for (const Share& share : product.shares) {
      while (!flights_.empty()) Land(kBlockingWait);
      Batch alone{.products = {{product.operation, {share}}}, .jobs = {*job++}};
      absl::StatusOr<std::unique_ptr<Submission>> submission = lost_.ok() ? engine_.Submit(alone.products) : lost_;
      if (submission.ok()) {
        observer_.Submitted(alone.products);
        flights_.push_back({std::move(alone), *std::move(submission), /*interactive=*/false});
      } else {
        NoteFailure(submission.status());
        Release(*alone.jobs.front(), submission.status());
      }
    }
  }
}

// Finishes at most one submission, and waits only for the oldest.
bool Scheduler::Land(absl::Duration timeout) {
  for (auto flight = flights_.begin(); flight != flights_.end(); ++flight) {
    const absl::StatusOr<bool> done = flight->submission->Wait(std::exchange(timeout, absl::ZeroDuration()));
    if (done.ok() && !*done) continue;
    if (!done.ok()) {
      NoteFailure(absl::UnavailableError(done.status().message()));
      flight->submission.reset();  // Before its jobs free the memory that it refers to.
    }
    for (Job* job : flight->batch.jobs) Release(*job, done.ok() ? absl::OkStatus() : lost_);
    if (done.ok()) observer_.Completed(*flight->submission);
    flights_.erase(flight);
    gpu_free_ = Now();
    for (const Flight& other : flights_) gpu_free_ += other.batch.estimate;
    return true;
  }
  return false;
}

void Scheduler::DropDead(absl::Time now) {
  for (FairQueue* queue : {&interactive_, &bulk_}) {
    for (Job* job : queue->DropDead(now, lost_)) Release(*job, absl::OkStatus());
  }
}

void Scheduler::NoteFailure(const absl::Status& status) {
  if (!absl::IsUnavailable(status) || !lost_.ok()) return;
  lost_ = absl::UnavailableError(absl::StrCat("the GPU is lost: ", status.message()));
  observer_.DeviceLost(lost_);
}

void Scheduler::Release(Job& job, const absl::Status& status) {
  job.status.Update(status);
  if (--job.holders_ > 0) return;
  --jobs_;
  job.Done();
}

}  // namespace quern
