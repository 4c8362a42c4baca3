#include "server/shm/session_thread.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <optional>
#include <utility>

#include "absl/log/check.h"
#include "server/clock.h"

namespace quern {
namespace {

// How often a thread that is too busy to sleep looks for clients that have gone.
constexpr absl::Duration kSocketInterval = absl::Milliseconds(20);

}  // namespace

SessionThread::SessionThread(absl::Duration poll) : poll_(poll), wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  PCHECK(wake_.valid()) << "cannot create an eventfd";
  thread_ = std::thread([this] { Run(); });
}

SessionThread::~SessionThread() {
  ending_ = true;
  eventfd_write(wake_.get(), 1);
  thread_.join();
}

void SessionThread::Adopt(std::shared_ptr<Session> session) {
  arrivals_.Push(std::move(session));
  Wake();
}

void SessionThread::Deliver(std::unique_ptr<SessionCall> call) {
  done_.Push(std::move(call));
  Wake();
}

void SessionThread::CloseSessions() {
  closing_ = true;
  eventfd_write(wake_.get(), 1);
}

void SessionThread::Wake() {
  if (asleep_ && asleep_.exchange(false)) eventfd_write(wake_.get(), 1);
}

void SessionThread::Run() {
  pthread_setname_np(pthread_self(), "quern-shm");
  absl::Time last_work = absl::InfinitePast();
  absl::Time last_check = Now();
  while (!ending_) {
    const bool worked = Work();
    const absl::Time now = Now();
    if (worked) last_work = now;
    if (!worked && now - last_work >= poll_) {
      Sleep();
      last_check = Now();
    } else if (now - last_check > kSocketInterval) {
      CheckSockets(0);
      last_check = now;
    } else if (!worked) {
      Relax();
    }
  }
}

bool SessionThread::Work() {
  bool worked = false;
  while (std::optional<std::shared_ptr<Session>> session = arrivals_.Pop()) sessions_.push_back(*std::move(session));
  while (const std::optional<std::unique_ptr<SessionCall>> call = done_.Pop()) {
    (*call)->session->Reply(**call);
    worked = true;
  }
  for (const std::shared_ptr<Session>& session : sessions_) {
    worked |= session->StartRequests();
    if (closing_) session->Close();
  }
  std::erase_if(sessions_, [](const std::shared_ptr<Session>& session) { return session->closed(); });
  return worked;
}

void SessionThread::CheckSockets(int timeout_ms) {
  descriptors_.clear();
  for (const std::shared_ptr<Session>& session : sessions_) descriptors_.push_back({session->socket(), POLLIN});
  descriptors_.push_back({wake_.get(), POLLIN});
  if (poll(descriptors_.data(), descriptors_.size(), timeout_ms) <= 0) return;
  for (size_t i = 0; i < sessions_.size(); ++i) {
    if (descriptors_[i].revents != 0) sessions_[i]->ReadSocket();
  }
  eventfd_t count = 0;
  if (descriptors_.back().revents != 0) eventfd_read(wake_.get(), &count);
}

void SessionThread::Sleep() {
  asleep_ = true;
  bool idle = arrivals_.empty() && done_.empty();
  for (const std::shared_ptr<Session>& session : sessions_) idle &= session->PrepareToSleep();
  if (idle && !ending_ && (!closing_ || sessions_.empty())) CheckSockets(-1);
  asleep_ = false;
  for (const std::shared_ptr<Session>& session : sessions_) session->Awake();
}

}  // namespace quern
