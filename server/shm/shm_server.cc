#include "server/shm/shm_server.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/shared_memory.h"
#include "server/clock.h"
#include "server/shm/session.h"
#include "server/shm/session_thread.h"

namespace quern {
namespace {

// A client sends its hello right after connecting, and others wait meanwhile.
constexpr timeval kHelloTimeout{.tv_sec = 2};

absl::StatusOr<Descriptor> Listen(const std::string& path) {
  const std::string failure = absl::StrCat("cannot listen on --shm-socket ", path);
  sockaddr_un address{.sun_family = AF_UNIX};
  if (ShmGrpcPath(path).size() >= sizeof(address.sun_path)) return absl::ErrnoToStatus(ENAMETOOLONG, failure);
  path.copy(address.sun_path, path.size());
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);

  std::error_code ignored;
  if (std::filesystem::is_socket(path, ignored)) {
    const Descriptor probe(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (connect(probe.get(), generic, sizeof(address)) != 0 && errno == ECONNREFUSED) unlink(path.c_str());
  }
  // Nobody can connect before listen, so the socket is never open to others.
  Descriptor listener(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!listener.valid() || bind(listener.get(), generic, sizeof(address)) != 0 ||
      chmod(path.c_str(), S_IRUSR | S_IWUSR) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    return absl::ErrnoToStatus(errno, failure);
  }
  return listener;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ShmServer>> ShmServer::Start(const Backend& backend) {
  Descriptor stop(eventfd(0, EFD_CLOEXEC));
  if (!stop.valid()) return absl::ErrnoToStatus(errno, "cannot create an eventfd");
  ABSL_ASSIGN_OR_RETURN(Descriptor listener, Listen(backend.options.shm_socket));
  return std::unique_ptr<ShmServer>(new ShmServer(backend, std::move(listener), std::move(stop)));
}

ShmServer::ShmServer(const Backend& backend, Descriptor listener, Descriptor stop)
    : backend_(backend),
      listener_(std::move(listener)),
      stop_(std::move(stop)),
      mapped_bytes_(backend.options.limits.max_shm_bytes) {
  while (threads_.size() < backend.options.network_threads) {
    threads_.push_back(std::make_unique<SessionThread>(backend.poll));
  }
  acceptor_ = std::thread([this] { Accept(); });
}

ShmServer::~ShmServer() = default;

void ShmServer::Stop() {
  unlink(backend_.options.shm_socket.c_str());
  eventfd_write(stop_.get(), 1);
  acceptor_.join();
  for (const std::unique_ptr<SessionThread>& thread : threads_) thread->CloseSessions();
  WaitUntil([&] { return mapped_bytes() == 0; }, absl::InfiniteFuture());
}

void ShmServer::Accept() {
  for (size_t count = 0;; ++count) {
    std::array<pollfd, 2> events = {{{stop_.get(), POLLIN}, {listener_.get(), POLLIN}}};
    poll(events.data(), events.size(), -1);
    if (events[0].revents != 0) return;
    Descriptor connection(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!connection.valid()) {
      absl::SleepFor(absl::Milliseconds(10));  // Out of descriptors, most likely, which retrying at once will not mend.
      continue;
    }
    setsockopt(connection.get(), SOL_SOCKET, SO_RCVTIMEO, &kHelloTimeout, sizeof(kHelloTimeout));
    SessionThread& thread = *threads_[count % threads_.size()];
    std::shared_ptr<Session> session =
        Session::Greet(std::move(connection), backend_, mapped_bytes_,
                       [&thread](std::unique_ptr<SessionCall> call) { thread.Deliver(std::move(call)); });
    if (session != nullptr) thread.Adopt(std::move(session));
  }
}

}  // namespace quern
