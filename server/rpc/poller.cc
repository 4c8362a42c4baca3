#include "server/rpc/poller.h"

#include <grpcpp/alarm.h>
#include <pthread.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "server/clock.h"

namespace quern {
namespace {

// Work without a gap for this long, several small requests' worth, means that requests are waiting for a thread.
constexpr absl::Duration kBacklog = absl::Microseconds(150);
// A helper keeps polling while it works at least one part in this many of the time.
constexpr int kIdleRatio = 3;
// An empty poll takes less than this, so a searcher that has been away longer has found work.
constexpr absl::Duration kSearchTime = absl::Microseconds(10);
constexpr absl::Duration kLargeMessageMemory = absl::Milliseconds(30);

}  // namespace

Poller::Poller(grpc::CompletionQueue& queue, uint32_t threads, absl::Duration poll) : queue_(queue), poll_(poll) {
  for (uint32_t i = 0; i < threads; ++i) {
    threads_.emplace_back([this, helper = i > 0 && poll > absl::ZeroDuration()] {
      pthread_setname_np(pthread_self(), "quern-network");
      while ((helper ? Park() : Sleep()) && Poll(helper)) {
      }
    });
  }
}

void Poller::Post(Task& task) {
  posted_.Push(&task);
  if (polling_ == 0) WakeSleeper();
}

void Poller::ExpectLargeMessages() {
  large_until_nanos_ = absl::ToUnixNanos(Now() + kLargeMessageMemory);
  while (WakeHelper()) {
  }
}

void Poller::Stop() {
  {
    const absl::MutexLock lock(mutex_);
    if (std::exchange(stopped_, true)) return;
  }
  queue_.Shutdown();
  for (std::thread& thread : threads_) thread.join();
}

// This, Park and Poll return false when the thread should end.
bool Poller::Sleep() {
  void* tag = nullptr;
  bool ok = false;
  if (!queue_.Next(&tag, &ok)) return false;
  Handle(tag, ok);
  return true;
}

bool Poller::Park() {
  const auto called = [this] { return stopped_ || calls_for_help_ > 0; };
  const absl::MutexLock lock(mutex_);
  ++parked_;
  mutex_.Await(absl::Condition(&called));
  --calls_for_help_;
  return !stopped_;
}

bool Poller::Poll(bool helper) {
  if (poll_ == absl::ZeroDuration()) {
    while (const std::optional<Task*> task = posted_.Pop()) (*task)->Run(true);
    return true;
  }
  ++polling_;
  absl::Duration credit = poll_;
  absl::Time last = Now();
  absl::Time last_idle = last;
  Turn turn = Turn::kWorked;
  while (turn != Turn::kStopped &&
         (credit > absl::ZeroDuration() || (!helper && polling_ > 1) || absl::ToUnixNanos(last) < large_until_nanos_)) {
    turn = RunOne(turn == Turn::kWorked || MaySearch(last));
    const absl::Time now = Now();
    const absl::Duration spent = now - std::exchange(last, now);
    if (turn == Turn::kIdle) {
      credit = std::max(credit - spent, absl::ZeroDuration());
      last_idle = now;
      continue;
    }
    credit = helper ? std::min(credit + (kIdleRatio - 1) * spent, poll_) : poll_;
    if (now - last_idle > kBacklog && WakeHelper()) last_idle = now;
  }
  if (--polling_ == 0 && !posted_.empty()) WakeSleeper();
  return turn != Turn::kStopped;
}

// Several idle threads in the queue would only fight over its lock.
bool Poller::MaySearch(absl::Time now) {
  const std::thread::id self = std::this_thread::get_id();
  if (searcher_ != self && now - absl::FromUnixNanos(searched_nanos_) < kSearchTime) return false;
  searcher_.store(self, std::memory_order_relaxed);
  searched_nanos_.store(absl::ToUnixNanos(now), std::memory_order_relaxed);
  return true;
}

Poller::Turn Poller::RunOne(bool search) {
  if (const std::optional<Task*> task = posted_.Pop()) {
    (*task)->Run(true);
    return Turn::kWorked;
  }
  if (!search) {
    Relax();
    return Turn::kIdle;
  }
  void* tag = nullptr;
  bool ok = false;
  const auto status = queue_.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC));
  if (status != grpc::CompletionQueue::GOT_EVENT) {
    return status == grpc::CompletionQueue::TIMEOUT ? Turn::kIdle : Turn::kStopped;
  }
  Handle(tag, ok);
  return Turn::kWorked;
}

void Poller::Handle(void* tag, bool ok) {
  if (tag == this) {
    waking_ = false;
  } else {
    static_cast<Task*>(tag)->Run(ok);
  }
}

void Poller::WakeSleeper() {
  if (waking_.exchange(true)) return;
  const absl::MutexLock lock(mutex_);
  // An alarm that is destroyed goes straight to gRPC's pool. One that is due would wait for its timer thread first.
  if (!stopped_) grpc::Alarm().Set(&queue_, gpr_inf_future(GPR_CLOCK_MONOTONIC), this);
}

bool Poller::WakeHelper() {
  if (parked_ == 0) return false;
  const absl::MutexLock lock(mutex_);
  if (parked_ == 0) return false;
  --parked_;
  ++calls_for_help_;
  return true;
}

}  // namespace quern
