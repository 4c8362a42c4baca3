// A thread that serves some of the shared-memory sessions: it polls their rings while they are busy, and otherwise
// sleeps on their sockets.
#pragma once

#include <poll.h>

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "absl/time/time.h"
#include "proto/descriptor.h"
#include "server/mailbox.h"
#include "server/shm/session.h"

namespace quern {

// Its methods are thread-safe.
class SessionThread {
 public:
  explicit SessionThread(absl::Duration poll);

  void Adopt(std::shared_ptr<Session> session);
  void Deliver(std::unique_ptr<SessionCall> call);

  // Closes the sessions. The thread goes on taking their calls back until it is destroyed.
  void CloseSessions();
  ~SessionThread();

 private:
  void Run();
  bool Work();
  void CheckSockets(int timeout_ms);
  void Sleep();
  void Wake();

  const absl::Duration poll_;
  const Descriptor wake_;  // An eventfd.
  Mailbox<std::shared_ptr<Session>> arrivals_;
  Mailbox<std::unique_ptr<SessionCall>> done_;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> ending_ = false;

  // These belong to the thread.
  std::vector<std::shared_ptr<Session>> sessions_;
  std::vector<pollfd> descriptors_;

  std::thread thread_;
};

}  // namespace quern
