// What all calls that run on the completion queue have in common: their lifetime, and how a stopping server finds them.
#pragma once

#include <grpcpp/completion_queue.h>
#include <grpcpp/server_context.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/backend.h"
#include "server/rpc/poller.h"

namespace quern {

class Rpc;

// One for each server.
class RpcHub {
 public:
  RpcHub(const Backend& backend, grpc::ServerCompletionQueue& queue)
      : backend(backend), queue(queue), poller(queue, backend.options.network_threads, backend.poll) {}

  // Tells the calls that follow the server's phase.
  void AnnouncePhase();

  // The calls that exist, and those of them that have a client rather than waiting for one.
  uint64_t calls() const { return calls_; }
  uint64_t open_calls() const { return open_calls_; }

  const Backend& backend;
  grpc::ServerCompletionQueue& queue;

 private:
  friend class Rpc;

  std::atomic<uint64_t> calls_ = 0;
  std::atomic<uint64_t> open_calls_ = 0;
  absl::Mutex mutex_;
  absl::flat_hash_map<const Rpc*, std::weak_ptr<Rpc>> followers_ ABSL_GUARDED_BY(mutex_);

 public:
  Poller poller;  // Last, so that its threads end first.
};

// Lives while any of its steps is pending. Steps may run at once on different threads.
class Rpc : public std::enable_shared_from_this<Rpc> {
 public:
  virtual ~Rpc();

  // Waits for a client. A call that gets one makes its own successor.
  void Listen();

 protected:
  // An operation on the queue, of which one may be pending at a time.
  class Step : public Task {
   public:
    Step(Rpc& rpc, std::function<void(bool ok)> then) : rpc_(rpc), then_(std::move(then)) {}

    Task* Begin() {
      hold_ = rpc_.shared_from_this();
      return this;
    }
    void Abandon() { hold_.reset(); }
    void Run(bool ok) override {
      const std::shared_ptr<Rpc> hold = std::move(hold_);
      then_(ok);
    }

   private:
    Rpc& rpc_;
    std::function<void(bool ok)> then_;
    std::shared_ptr<Rpc> hold_;
  };

  explicit Rpc(RpcHub& hub) : hub_(hub) { ++hub_.calls_; }

  virtual void Request(Task* tag) = 0;
  virtual void Accepted() = 0;

  // Called when the client has gone and, after FollowPhase, when the server's phase has changed.
  virtual void Reconsider() {}
  void FollowPhase();

  // What fairness goes by: the client's host, so that more connections buy nothing.
  uint64_t ClientId() const;

  RpcHub& hub_;
  grpc::ServerContext context_;
  std::atomic<bool> cancelled_ = false;
  Step finished_{*this, [](bool) {}};

 private:
  friend class RpcHub;

  void OnAccepted(bool ok);
  void OnEnded();

  bool open_ = false;
  bool following_ = false;
  Step accepted_{*this, [this](bool ok) { OnAccepted(ok); }};
  Step ended_{*this, [this](bool) { OnEnded(); }};
};

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

// Counts the end of a call that computes nothing.
inline grpc::Status Conclude(const Backend& backend, std::string_view method, const absl::Status& status) {
  backend.metrics.CountOtherCall(method, status.code());
  return ToGrpc(status);
}

}  // namespace quern
