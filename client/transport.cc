#include "client/transport.h"

#include <algorithm>
#include <atomic>

#include "client/shm_session.h"

namespace quern::client {

uint64_t Exchange::MicrosecondsLeft() const {
  return std::max<int64_t>(std::chrono::ceil<std::chrono::microseconds>(deadline - Clock::now()).count(), 1);
}

bool Spin(uint32_t max_threads, absl::FunctionRef<bool()> ready) {
  constexpr auto kLongestSpin = std::chrono::milliseconds(2);
  static std::atomic<uint32_t> spinners = 0;

  bool happened = false;
  if (spinners.fetch_add(1, std::memory_order_relaxed) < max_threads) {
    const Clock::time_point end = Clock::now() + kLongestSpin;
    while (!happened && Clock::now() < end) happened = ready();
  }
  spinners.fetch_sub(1, std::memory_order_relaxed);
  return happened;
}

void Transport::Start(Exchange exchange) {
  const uint64_t tag = ++last_tag_;
  deadlines_.emplace(exchange.deadline, tag);
  pending_.emplace(tag, std::move(exchange));
  Send(tag);
}

void Transport::Wake() {
  woken_ = true;
  if (asleep_) Interrupt();
}

void Transport::Wait() {
  if (!Spin(max_polling_threads_, [this] { return Receive(kAtOnce) || woken_; })) {
    asleep_ = true;
    Receive(woken_ ? kAtOnce : deadlines_.begin()->first);
    asleep_ = false;
  }
  woken_ = false;
}

void Transport::Poll() {
  if (ended_.empty() && !pending_.empty()) Wait();
  const Clock::time_point now = Clock::now();
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    End(deadlines_.begin()->second, absl::DeadlineExceededError("the server did not answer before the deadline"));
  }
  // A `done` may start an exchange that fails at once. That one waits for the next Poll.
  const size_t count = ended_.size();
  for (size_t i = 0; i < count; ++i) {
    auto [done, outcome] = std::move(ended_[i]);
    std::move(done)(std::move(outcome));
  }
  ended_.erase(ended_.begin(), ended_.begin() + count);
}

const Exchange* Transport::Find(uint64_t tag) const {
  const auto found = pending_.find(tag);
  return found == pending_.end() ? nullptr : &found->second;
}

void Transport::End(uint64_t tag, absl::StatusOr<Reply> outcome) {
  auto entry = pending_.extract(tag);
  if (entry.empty()) return;
  deadlines_.erase({entry.mapped().deadline, tag});
  ended_.emplace_back(std::move(entry.mapped().done), std::move(outcome));
}

std::unique_ptr<Transport> NewTransport(const Options& options) {
  const std::optional<std::string> socket_path = ShmSocketPath(options.address);
  return socket_path ? NewShmTransport(options, *socket_path) : NewGrpcTransport(options);
}

}  // namespace quern::client
