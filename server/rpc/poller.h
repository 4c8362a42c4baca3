// The network threads. They run the events of one completion queue, and tasks that other threads post.
//
// gRPC lets one thread of the process wait on the sockets, and a thread that sleeps inside gRPC keeps that role from
// one that polls, which costs every request a wake-up. So only the first thread ever sleeps in the queue, and only when
// no other is polling. The others sleep outside gRPC until there is more work than the polling ones keep up with.
#pragma once

#include <grpcpp/completion_queue.h>

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/mailbox.h"

namespace quern {

// Every tag of the queue is one of these.
class Task {
 public:
  virtual ~Task() = default;
  // `ok` is the queue's verdict on the operation, and true for a posted task.
  virtual void Run(bool ok) = 0;
};

class Poller {
 public:
  // Threads poll for `poll` after their last work. With zero, all of them just sleep in the queue.
  Poller(grpc::CompletionQueue& queue, uint32_t threads, absl::Duration poll);
  ~Poller() { Stop(); }

  // Runs the task on a network thread. While one is polling, this makes no system call.
  void Post(Task& task);

  // Says that large messages are about. Each holds up a thread for a millisecond or so, so all poll for a while.
  void ExpectLargeMessages();

  // Shuts the queue down and ends the threads. No operation may start on it afterwards.
  void Stop();

 private:
  enum class Turn : uint8_t { kWorked, kIdle, kStopped };

  bool Sleep();
  bool Park();
  bool Poll(bool helper);
  bool MaySearch(absl::Time now);
  Turn RunOne(bool search);
  void Handle(void* tag, bool ok);
  void WakeSleeper();
  bool WakeHelper();

  grpc::CompletionQueue& queue_;
  const absl::Duration poll_;
  Mailbox<Task*> posted_;
  std::atomic<int> polling_ = 0;
  std::atomic<bool> waking_ = false;  // A wake-up is on its way through the queue.
  std::atomic<int> parked_ = 0;       // Helpers asleep and not yet called.
  std::atomic<int64_t> large_until_nanos_ = 0;
  // The idle thread that is looking for events, and when it last did.
  alignas(64) std::atomic<std::thread::id> searcher_;
  std::atomic<int64_t> searched_nanos_ = 0;

  alignas(64) absl::Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  int calls_for_help_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::thread> threads_;
};

}  // namespace quern
