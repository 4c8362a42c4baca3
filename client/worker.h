// A background thread with a transport of its own.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "client/transport.h"

namespace quern::client {

class Worker {
 public:
  explicit Worker(const Options& options) : options_(options) {}
  // Finishes the exchanges that it has.
  ~Worker();

  // Thread-safe. The first call starts the thread.
  void Start(Exchange exchange);

  // The worker whose thread this is, if any.
  static Worker* Current();

 private:
  void Loop();
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopping_ || !inbox_.empty(); }

  const Options& options_;
  std::unique_ptr<Transport> transport_;
  std::thread thread_;
  std::atomic<bool> has_mail_ = false;  // Spares a busy thread the lock.

  absl::Mutex mutex_;
  std::vector<Exchange> inbox_ ABSL_GUARDED_BY(mutex_);
  bool polling_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace quern::client
