// One thread's way to the server. That thread both sends and polls, so a call is never handed to another.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/client.h"

namespace quern::client {

using Clock = std::chrono::steady_clock;

// One request and its reply.
struct Exchange {
  const Call* call = nullptr;  // Outlives the exchange.
  uint64_t pinned_digest = 0;
  Clock::time_point deadline;
  Client::Done done;

  // At least 1, since the protocol takes 0 for no deadline.
  uint64_t MicrosecondsLeft() const;
};

// Calls `ready` until it is true, for about as long as the GPU takes over a large call, unless `max_threads` of the
// process are doing so already. On false the caller should sleep instead.
bool Spin(uint32_t max_threads, absl::FunctionRef<bool()> ready);

// Belongs to one thread at a time, Wake apart. Destroy it only while idle.
class Transport {
 public:
  explicit Transport(const Options& options) : max_polling_threads_(options.max_polling_threads) {}
  virtual ~Transport() = default;

  void Start(Exchange exchange);

  // Waits until something happens, then runs the `done` of each exchange that has ended. Those may call Start.
  void Poll();

  bool idle() const { return pending_.empty() && ended_.empty(); }

  // Makes the current or the next Poll return. Thread-safe.
  void Wake();

 protected:
  static constexpr Clock::time_point kAtOnce = Clock::time_point::min();

  virtual void Send(uint64_t tag) = 0;

  // Handles what has arrived, waiting for it until `until` at most. False if nothing happened.
  virtual bool Receive(Clock::time_point until) = 0;

  // Makes the current or the next Receive return. Thread-safe.
  virtual void Interrupt() = 0;

  // Null once the exchange has ended: its memory is then the caller's again. Valid until the next Start or End.
  const Exchange* Find(uint64_t tag) const;

  // Ignores an exchange that has ended already.
  void End(uint64_t tag, absl::StatusOr<Reply> outcome);

 private:
  void Wait();

  const uint32_t max_polling_threads_;
  std::atomic<bool> woken_ = false;
  std::atomic<bool> asleep_ = false;
  uint64_t last_tag_ = 0;
  absl::flat_hash_map<uint64_t, Exchange> pending_;
  absl::btree_set<std::pair<Clock::time_point, uint64_t>> deadlines_;
  std::vector<std::pair<Client::Done, absl::StatusOr<Reply>>> ended_;
};

std::unique_ptr<Transport> NewGrpcTransport(const Options& options);
std::unique_ptr<Transport> NewShmTransport(const Options& options, std::string socket_path);

// Of the kind that the address asks for. It connects on first use.
std::unique_ptr<Transport> NewTransport(const Options& options);

}  // namespace quern::client
