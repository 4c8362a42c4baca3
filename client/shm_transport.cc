// Exchanges through memory shared with a server on this machine.
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <deque>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/messages.h"
#include "client/shm_session.h"
#include "client/transport.h"

namespace quern::client {
namespace {

// A session is reopened twice as large when it runs out of room. Past the upper size, only for a single large request.
constexpr uint64_t kFirstCapacity = 2 << 20;
constexpr uint64_t kAmpleCapacity = 64 << 20;

class ShmTransport final : public Transport {
 public:
  ShmTransport(const Options& options, std::string socket_path)
      : Transport(options), socket_path_(std::move(socket_path)) {}

 private:
  struct Unsent {
    uint64_t tag = 0;
    bool second_try = false;
  };

  void Send(uint64_t tag) override {
    unsent_.push_back({tag});
    if (unsent_.size() == 1) SendWhatFits();
  }

  bool Receive(Clock::time_point until) override {
    bool happened = ReadReplies();
    if (!happened && session_ && (until != kAtOnce || !greeted_)) happened = Sleep(until);
    if (happened) SendWhatFits();
    return happened;
  }

  void Interrupt() override { eventfd_write(interrupt_.get(), 1); }

  void SendWhatFits() {
    for (; !unsent_.empty(); unsent_.pop_front()) {
      const Exchange* exchange = Find(unsent_.front().tag);
      if (exchange == nullptr) continue;
      const absl::StatusOr<bool> sent = TrySend(unsent_.front(), *exchange);
      if (!sent.ok()) {
        End(unsent_.front().tag, sent.status());
      } else if (!*sent) {
        return;
      }
    }
  }

  // False if it must wait for the server.
  absl::StatusOr<bool> TrySend(Unsent unsent, const Exchange& exchange) {
    if (session_ && (!greeted_ || session_->slots().size() == kShmRingEntries)) return false;
    const Call& call = *exchange.call;
    v1::StreamRequest request;
    FillRequest(call, exchange.pinned_digest, request);
    request.set_tag(unsent.tag);
    request.set_timeout_micros(exchange.MicrosecondsLeft());
    const uint64_t message_bytes = request.ByteSizeLong();

    std::optional<ShmRequest> room;
    if (session_ && !outgrown_) room = session_->FindRoom(message_bytes, call.x.bytes.size(), call.y.bytes.size());
    if (!room) {
      ABSL_RETURN_IF_ERROR(MakeRoom(ShmSession::Footprint(message_bytes, call.x.bytes.size(), call.y.bytes.size())));
      return false;
    }
    if (!request.SerializeToArray(session_->Bytes(room->message).data(), static_cast<int>(message_bytes))) {
      return absl::ResourceExhaustedError("the ids exceed the 2 GiB that a message can hold");
    }
    std::ranges::copy(call.x.bytes, session_->Bytes(room->input).begin());
    session_->Publish({unsent.tag, unsent.second_try, *room});
    return true;
  }

  absl::Status MakeRoom(uint64_t bytes) {
    if (session_ && !session_->slots().empty()) {
      outgrown_ = session_->capacity() < std::max(kAmpleCapacity, bytes);
      return absl::OkStatus();
    }
    const uint64_t doubled = session_ ? std::min(2 * session_->capacity(), kAmpleCapacity) : kFirstCapacity;
    session_.reset();
    greeted_ = outgrown_ = false;
    if (!interrupt_.valid()) return absl::ResourceExhaustedError("the process has no file descriptors left");
    // Leave some to spare, so that calls that grow slowly do not each reopen the session.
    ABSL_ASSIGN_OR_RETURN(session_, ShmSession::Open(socket_path_, std::max(doubled, bytes + bytes / 8)));
    return absl::OkStatus();
  }

  bool ReadReplies() {
    if (!session_) return false;
    bool happened = false;
    while (const std::optional<std::string_view> message = session_->NextReply()) {
      happened = true;
      std::optional<ShmSession::Slot> slot;
      if (response_.ParseFromString(*message)) slot = session_->Release(response_.tag());
      if (!slot) {
        Close(absl::InternalError("the server's reply in shared memory answers no request"));
        break;
      }
      if (const Exchange* exchange = Find(slot->tag)) End(slot->tag, Deliver(slot->regions.output, *exchange->call));
    }
    return happened;
  }

  absl::StatusOr<Reply> Deliver(ShmRegion output, const Call& call) const {
    ABSL_RETURN_IF_ERROR(StatusOf(response_));
    uint64_t bytes = ElementBytes(call.y.type);
    for (const uint64_t extent : response_.result().y().shape()) bytes *= extent;
    ABSL_ASSIGN_OR_RETURN(Reply reply, ReadReply(response_.result(), bytes, call));
    std::ranges::copy(session_->Bytes(output), call.y.bytes.begin());
    return reply;
  }

  bool Sleep(Clock::time_point until) {
    const Clock::time_point now = Clock::now();
    const bool may_wait = until > now && session_->PrepareToSleep();
    const timespec timeout = absl::ToTimespec(may_wait ? absl::FromChrono(until - now) : absl::ZeroDuration());
    std::array<pollfd, 2> watched = {{{session_->socket(), POLLIN}, {interrupt_.get(), POLLIN}}};
    const bool signalled = ppoll(watched.data(), watched.size(), &timeout, nullptr) > 0;
    session_->Awake();
    eventfd_t count = 0;
    if (watched[1].revents != 0) eventfd_read(interrupt_.get(), &count);
    // First, because a server that stops answers what it can and then closes.
    const bool replied = ReadReplies();
    if (session_ && watched[0].revents != 0) ReadPacket();
    return signalled || replied;
  }

  void ReadPacket() {
    std::array<char, 4096> packet;
    const ssize_t bytes = recv(session_->socket(), packet.data(), packet.size(), 0);
    if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (bytes <= 0) {
      return Close(absl::UnavailableError(absl::StrCat("the server at shm:", socket_path_, " closed the session")));
    }
    if (greeted_) return;  // A doorbell.
    if (!response_.ParseFromString(std::string_view(packet.data(), bytes)) || response_.tag() != kShmVersion) {
      return Close(absl::FailedPreconditionError(absl::StrCat(socket_path_, " speaks another protocol or version")));
    }
    if (response_.code() != 0) return Close(StatusOf(response_));
    greeted_ = true;
  }

  // The server may have restarted since the session was last used, so each request gets a second try in a new one.
  void Close(const absl::Status& cause) {
    if (!greeted_ && !unsent_.empty()) End(unsent_.front().tag, cause);
    for (const ShmSession::Slot& slot : session_->slots()) {
      if (slot.second_try) {
        End(slot.tag, cause);
      } else {
        unsent_.push_front({slot.tag, true});
      }
    }
    session_.reset();
  }

  const std::string socket_path_;
  const Descriptor interrupt_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::unique_ptr<ShmSession> session_;
  bool greeted_ = false;   // The server has accepted the session.
  bool outgrown_ = false;  // The session takes no more requests, so that a larger one can follow.
  std::deque<Unsent> unsent_;
  v1::StreamResponse response_;
};

}  // namespace

std::unique_ptr<Transport> NewShmTransport(const Options& options, std::string socket_path) {
  return std::make_unique<ShmTransport>(options, std::move(socket_path));
}

}  // namespace quern::client
