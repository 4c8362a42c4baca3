// The shared-memory transport: it accepts sessions at --shm-socket and spreads them over its threads.
#pragma once

#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/descriptor.h"
#include "server/backend.h"
#include "server/budget.h"

namespace quern {

class SessionThread;

class ShmServer {
 public:
  // Takes over a socket that a dead server left, but not a live one's, and never another kind of file.
  static absl::StatusOr<std::unique_ptr<ShmServer>> Start(const Backend& backend);

  // Follows Stop, and the scheduler's.
  ~ShmServer();

  // Closes all sessions and returns when their calls have gone. The scheduler still runs.
  void Stop();

  uint64_t mapped_bytes() const { return mapped_bytes_.used(); }

 private:
  ShmServer(const Backend& backend, Descriptor listener, Descriptor stop);
  void Accept();

  const Backend& backend_;
  const Descriptor listener_;
  const Descriptor stop_;  // An eventfd.
  Budget mapped_bytes_;
  std::vector<std::unique_ptr<SessionThread>> threads_;
  std::thread acceptor_;  // Importing memory takes milliseconds, which the session threads cannot spare.
};

}  // namespace quern
