#include "client/load/generator.h"

#include <sys/prctl.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace quern::load {
namespace {

using Clock = std::chrono::steady_clock;

Clock::duration FromSeconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

// One simulated client. Only the thread that has its call touches it.
struct alignas(64) Caller {
  Request request;
  std::vector<float> result;
  bool has_result = false;
  std::vector<float> microseconds;
  uint64_t batch_requests = 0;
  uint64_t failures = 0;
  absl::Status first_failure;

  void Record(Clock::time_point start, const absl::StatusOr<client::Reply>& outcome) {
    has_result = outcome.ok();
    if (outcome.ok()) {
      microseconds.push_back(std::chrono::duration<float, std::micro>(Clock::now() - start).count());
      batch_requests += outcome->batch_requests;
    } else {
      ++failures;
      first_failure.Update(outcome.status());
    }
  }
};

class Generator {
 public:
  Generator(client::Client& client, const Workload& workload, const LoadOptions& options, const std::atomic<bool>& stop)
      : client_(client), workload_(workload), options_(options), stop_(stop), callers_(options.clients) {
    for (size_t i = 0; i < callers_.size(); ++i) {
      callers_[i].request = {i, options.tokens};
      callers_[i].result.resize(workload.ResultSize(options.tokens));
      free_.push_back(&callers_[i]);
    }
  }

  // Returns how long it took until the last call had ended.
  double Run(double seconds) {
    for (Caller& caller : callers_) {
      caller.microseconds.clear();
      caller.batch_requests = 0;
    }
    const Clock::time_point start = Clock::now();
    end_ = start + FromSeconds(seconds);
    if (options_.rate > 0) {
      RunAtRate(start);
    } else if (callers_.size() == 1) {
      RunBlocking(callers_[0]);
    } else {
      for (size_t i = 0; i < callers_.size(); ++i) Start(TakeCaller(), Clock::now());
    }
    const auto all_free = [this] { return free_.size() == callers_.size(); };
    const absl::MutexLock lock(mutex_, absl::Condition(&all_free));
    return std::chrono::duration<double>(Clock::now() - start).count();
  }

  std::vector<Caller>& callers() { return callers_; }

 private:
  bool MayContinue(const Caller& caller) const { return caller.has_result && !stop_ && Clock::now() < end_; }

  client::Call NextCall(Caller& caller) const {
    // Not simply the next: a caller's numbers must differ from the others' and still visit every window.
    caller.request.number += uint64_t{1} << 20;
    return workload_.CallFor(caller.request, caller.result);
  }

  void RunBlocking(Caller& caller) {
    do {
      const client::Call call = NextCall(caller);
      const Clock::time_point start = Clock::now();
      caller.Record(start, client_.Run(call));
    } while (MayContinue(caller));
  }

  void RunAtRate(Clock::time_point start) {
    prctl(PR_SET_TIMERSLACK, 1);  // Otherwise each sleep overshoots by 50 us, which would count as the server's.
    Clock::time_point due = start;
    for (double sent = 1;; ++sent) {
      Start(TakeCaller(), due);
      due = start + FromSeconds(sent / options_.rate);
      if (stop_ || std::max(due, Clock::now()) >= end_) break;
      std::this_thread::sleep_until(due);
    }
    if (!stop_) std::this_thread::sleep_until(end_);
  }

  void Start(Caller& caller, Clock::time_point start) {
    client_.Start(NextCall(caller), [this, &caller, start](const absl::StatusOr<client::Reply>& outcome) {
      caller.Record(start, outcome);
      if (options_.rate == 0 && MayContinue(caller)) return Start(caller, Clock::now());
      const absl::MutexLock lock(mutex_);
      free_.push_back(&caller);
    });
  }

  Caller& TakeCaller() {
    const auto any_free = [this] { return !free_.empty(); };
    const absl::MutexLock lock(mutex_, absl::Condition(&any_free));
    Caller& caller = *free_.front();
    free_.pop_front();
    return caller;
  }

  client::Client& client_;
  const Workload& workload_;
  const LoadOptions& options_;
  const std::atomic<bool>& stop_;
  std::vector<Caller> callers_;
  Clock::time_point end_;
  absl::Mutex mutex_;
  std::deque<Caller*> free_;  // Guarded by mutex_.
};

}  // namespace

Trial Drive(client::Client& client, const Workload& workload, const LoadOptions& options,
            const std::atomic<bool>& stop) {
  Generator generator(client, workload, options, stop);
  generator.Run(options.warmup_seconds);
  Measurement run{.operation = std::string(workload.target().operation),
                  .target = workload.target().name,
                  .tokens = options.tokens,
                  .clients = options.clients,
                  .seconds = generator.Run(options.seconds),
                  .error_bound = workload.error_bound()};
  std::vector<Answer> answers;
  for (Caller& caller : generator.callers()) {
    run.microseconds.insert(run.microseconds.end(), caller.microseconds.begin(), caller.microseconds.end());
    run.batch_requests += caller.batch_requests;
    run.failures += caller.failures;
    run.first_failure.Update(caller.first_failure);
    if (caller.has_result) answers.push_back({caller.request, std::move(caller.result)});
  }
  return {std::move(run), std::move(answers)};
}

}  // namespace quern::load
