#include "client/worker.h"

#include <utility>

namespace quern::client {
namespace {

thread_local Worker* current_worker = nullptr;

}  // namespace

Worker::~Worker() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  if (thread_.joinable()) thread_.join();
}

Worker* Worker::Current() { return current_worker; }

void Worker::Start(Exchange exchange) {
  if (current_worker == this) return transport_->Start(std::move(exchange));
  const absl::MutexLock lock(mutex_);
  if (!transport_) {
    transport_ = NewTransport(options_);
    thread_ = std::thread(&Worker::Loop, this);
  }
  inbox_.push_back(std::move(exchange));
  if (!has_mail_.exchange(true) && polling_) transport_->Wake();
}

void Worker::Loop() {
  current_worker = this;
  std::vector<Exchange> mail;
  while (true) {
    if (transport_->idle() || has_mail_) {
      const absl::MutexLock lock(mutex_);
      if (transport_->idle()) {
        // Not in the transport: a thread asleep inside gRPC would be the one to receive other threads' replies.
        polling_ = false;
        mutex_.Await(absl::Condition(this, &Worker::HasNews));
        if (inbox_.empty()) return;
      }
      polling_ = true;
      has_mail_ = false;
      mail.swap(inbox_);
    }
    for (Exchange& exchange : mail) transport_->Start(std::move(exchange));
    mail.clear();
    transport_->Poll();
  }
}

}  // namespace quern::client
