// The client's compute calls: pinning, and which thread carries what. admin.cc and upload.cc have the others.
#include "client/client.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <deque>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "client/parts.h"
#include "client/transport.h"
#include "client/worker.h"
#include "kernels/formats/gguf.h"
#include "proto/tuning.h"

namespace quern::client {
namespace {

Options AtLeastOneOfEach(Options options) {
  for (uint32_t* count : {&options.threads, &options.connections_per_thread, &options.streams_per_thread}) {
    *count = std::max(*count, 1U);
  }
  options.min_part_bytes = std::max<uint64_t>(options.min_part_bytes, 1);
  return options;
}

// The digest first seen of each model.
class Pins {
 public:
  uint64_t Get(const std::string& model) const {
    const absl::ReaderMutexLock lock(mutex_);
    const auto found = digests_.find(model);
    return found == digests_.end() ? 0 : found->second;
  }

  // For a reply to a request that went without a pin. Of several such requests, only one version's may succeed.
  absl::StatusOr<Reply> Admit(const std::string& model, absl::StatusOr<Reply> outcome) {
    if (!outcome.ok()) return outcome;
    const absl::MutexLock lock(mutex_);
    if (digests_.try_emplace(model, outcome->model_digest).first->second == outcome->model_digest) return outcome;
    return absl::FailedPreconditionError(
        absl::StrFormat("model %s was replaced after this client first used it", Quoted(model)));
  }

  void Forget(const std::string& model) {
    const absl::MutexLock lock(mutex_);
    digests_.erase(model);
    digests_.erase("");  // It may be the same model.
  }

 private:
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, uint64_t> digests_ ABSL_GUARDED_BY(mutex_);
};

struct PartedCall {
  std::vector<Call> parts;
  Client::Done done;
  std::vector<absl::StatusOr<Reply>> outcomes{parts.size()};
  std::atomic<size_t> remaining = parts.size();
};

}  // namespace

class Client::Dispatcher {
 public:
  explicit Dispatcher(const Options& options) : options_(options) {
    for (uint32_t i = 0; i < options.threads; ++i) workers_.emplace_back(options);
  }

  void WaitForCalls() {
    while (const uint64_t count = unfinished_) unfinished_.wait(count);
  }

  absl::StatusOr<Reply> Run(const Call& call) {
    std::unique_ptr<Transport> transport = Borrow();
    absl::StatusOr<Reply> result;
    absl::Notification finished;
    // A background thread cannot wait for the others, which may be waiting for it.
    const bool alone = Worker::Current() != nullptr;
    Dispatch(
        call,
        [&](absl::StatusOr<Reply> outcome) {
          result = std::move(outcome);
          finished.Notify();
        },
        [&](size_t part, Exchange exchange) {
          if (alone || part % workers_.size() == 0) return transport->Start(std::move(exchange));
          workers_[part % workers_.size()].Start(std::move(exchange));
        });
    while (!transport->idle()) transport->Poll();
    GiveBack(std::move(transport));
    const auto ended = [&] { return finished.HasBeenNotified(); };
    if (!ended() && !Spin(options_.max_polling_threads, ended)) finished.WaitForNotification();
    return result;
  }

  void Start(Call call, Done done) {
    ++unfinished_;
    auto owned = std::make_unique<Call>(std::move(call));
    const Call& kept = *owned;
    // A call started by a `done` stays on that thread.
    Worker* const current = Worker::Current();
    const auto here = std::ranges::find(workers_, current, [](Worker& worker) { return &worker; });
    const size_t first = here != workers_.end() ? here - workers_.begin() : next_worker_++;
    Dispatch(
        kept,
        [this, owned = std::move(owned), done = std::move(done)](absl::StatusOr<Reply> outcome) mutable {
          std::move(done)(std::move(outcome));
          if (--unfinished_ == 0) unfinished_.notify_all();
        },
        [&](size_t part, Exchange exchange) { workers_[(first + part) % workers_.size()].Start(std::move(exchange)); });
  }

  Pins& pins() { return pins_; }

 private:
  // Gives `start` an exchange for each part of the call, part 0 last. `done` runs when all have ended.
  void Dispatch(const Call& call, Done done, absl::FunctionRef<void(size_t part, Exchange)> start) {
    // Longer than any call, and short enough for every clock on the way.
    const absl::Duration timeout =
        std::clamp(call.timeout.value_or(options_.timeout), absl::ZeroDuration(), absl::Hours(24 * 365));
    const Clock::time_point deadline = Clock::now() + absl::ToChronoNanoseconds(timeout);
    const uint64_t pin = pins_.Get(call.model);
    const auto exchange = [&](const Call& part, Done part_done) {
      if (pin != 0) return Exchange{&part, pin, deadline, std::move(part_done)};
      return Exchange{&part, 0, deadline,
                      [this, &part, next = std::move(part_done)](absl::StatusOr<Reply> outcome) mutable {
                        std::move(next)(pins_.Admit(part.model, std::move(outcome)));
                      }};
    };

    std::vector<Call> parts = CutIntoParts(call, options_);
    if (parts.empty()) return start(0, exchange(call, std::move(done)));
    const auto parted = std::make_shared<PartedCall>(std::move(parts), std::move(done));
    for (size_t i = parted->parts.size(); i-- > 0;) {
      start(i, exchange(parted->parts[i], [parted, i](absl::StatusOr<Reply> outcome) {
              parted->outcomes[i] = std::move(outcome);
              if (--parted->remaining == 0) std::move(parted->done)(JoinParts(parted->parts, parted->outcomes));
            }));
    }
  }

  std::unique_ptr<Transport> Borrow() {
    const absl::MutexLock lock(mutex_);
    if (spare_.empty()) return NewTransport(options_);
    std::unique_ptr<Transport> transport = std::move(spare_.back());
    spare_.pop_back();
    return transport;
  }

  void GiveBack(std::unique_ptr<Transport> transport) {
    const absl::MutexLock lock(mutex_);
    spare_.push_back(std::move(transport));
  }

  const Options& options_;
  Pins pins_;
  std::atomic<uint64_t> unfinished_ = 0;  // Asynchronous calls.
  std::atomic<size_t> next_worker_ = 0;
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<Transport>> spare_ ABSL_GUARDED_BY(mutex_);  // For blocking calls.
  std::deque<Worker> workers_;
};

std::string DefaultAddress() {
  const char* address = std::getenv("QUERN_SERVER");
  return address != nullptr && *address != '\0' ? address : "127.0.0.1:50051";
}

uint32_t DefaultPollingThreads() { return (UsableCores() - 1) / 2; }

Client::Client(Options options)
    : options_(AtLeastOneOfEach(std::move(options))), dispatcher_(std::make_unique<Dispatcher>(options_)) {}

Client::~Client() { dispatcher_->WaitForCalls(); }

absl::StatusOr<Reply> Client::Run(const Call& call) { return dispatcher_->Run(call); }

void Client::Start(Call call, Done done) { dispatcher_->Start(std::move(call), std::move(done)); }

void Client::Unpin(const std::string& model) { dispatcher_->pins().Forget(model); }

}  // namespace quern::client
