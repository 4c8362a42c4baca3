#include "server/shm/session.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <string>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/requests/messages.h"

namespace quern {
namespace {

constexpr uint64_t kTensorAlignment = 16;
constexpr int kNeverBlock = MSG_DONTWAIT | MSG_NOSIGNAL;

absl::StatusOr<Descriptor> ReceiveHello(int socket) {
  ShmHello hello{.version = 0};
  iovec data{&hello, sizeof(hello)};
  // Room for exactly one descriptor: the kernel closes any others.
  alignas(cmsghdr) std::array<char, CMSG_LEN(sizeof(int))> rights{};
  msghdr packet{.msg_iov = &data, .msg_iovlen = 1, .msg_control = rights.data(), .msg_controllen = rights.size()};
  const ssize_t bytes = recvmsg(socket, &packet, MSG_CMSG_CLOEXEC);
  const cmsghdr* header = bytes < 0 ? nullptr : CMSG_FIRSTHDR(&packet);
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS || header->cmsg_len != rights.size()) {
    return absl::InvalidArgumentError("no hello with a memfd came");
  }
  int received = -1;
  std::memcpy(&received, CMSG_DATA(header), sizeof(received));
  Descriptor memfd(received);
  if (bytes == sizeof(hello) && hello.version == kShmVersion) return memfd;
  return absl::FailedPreconditionError(
      absl::StrCat("the client speaks version ", hello.version, " of the protocol, and the server ", kShmVersion));
}

absl::StatusOr<std::unique_ptr<ClientMemory>> ReceiveMemory(int socket, const Backend& backend, Budget& budget) {
  ABSL_ASSIGN_OR_RETURN(const Descriptor memfd, ReceiveHello(socket));
  return ClientMemory::Map(memfd.get(), budget, backend.engine);
}

// Leaves room for the other fields of a reply, and cuts between UTF-8 sequences.
void ShortenMessage(v1::StreamResponse& response) {
  size_t size = sizeof(ShmReply::message) - 32;
  if (response.message().size() <= size) return;
  while ((response.message()[size] & 0xC0) == 0x80) --size;
  response.mutable_message()->resize(size);
}

}  // namespace

void SessionCall::Done() {
  // A copy, since the call and its session may be gone before the courier returns.
  const Session::Courier courier = session->courier_;
  courier(std::unique_ptr<SessionCall>(this));
}

std::shared_ptr<Session> Session::Greet(Descriptor socket, const Backend& backend, Budget& budget, Courier courier) {
  absl::StatusOr<std::unique_ptr<ClientMemory>> memory = ReceiveMemory(socket.get(), backend, budget);
  v1::StreamResponse welcome;
  welcome.set_tag(kShmVersion);
  welcome.set_code(memory.status().raw_code());
  welcome.set_message(memory.status().message());
  const std::string packet = welcome.SerializeAsString();
  if (send(socket.get(), packet.data(), packet.size(), kNeverBlock) < 0 || !memory.ok()) return nullptr;
  return std::make_shared<Session>(std::move(socket), *std::move(memory), backend, std::move(courier));
}

Session::Session(Descriptor socket, std::unique_ptr<ClientMemory> memory, const Backend& backend, Courier courier)
    : socket_(std::move(socket)), memory_(std::move(memory)), backend_(backend), courier_(std::move(courier)) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0) client_ = peer.pid;
}

bool Session::StartRequests() {
  ShmRing<ShmRequest>& ring = memory_->control().requests;
  const uint32_t published = ring.published;
  if (published == requests_read_ || closed_) return false;
  // Both counts wrap. A count that went back, or more requests than the reply ring can answer, ends the session.
  if (published - requests_read_ > kShmRingEntries - (requests_read_ - replies_written_)) {
    Close();
    return true;
  }
  for (; requests_read_ != published; ++requests_read_) {
    const ShmRequest request = ring.entries[requests_read_ % kShmRingEntries];
    std::atomic_signal_fence(std::memory_order_seq_cst);  // The compiler may not read the entry again for the copy.
    auto call = std::make_unique<SessionCall>();
    call->session = shared_from_this();
    call->client = client_;
    call->cancelled = &closed_;
    call->status = Admit(request, *call);
    call->tag = call->message.tag();
    // No limit counts a refused message, and every entry of the ring may name the same large one.
    if (!call->status.ok()) v1::StreamRequest().Swap(&call->message);
    backend_.frontend.Submit(*call.release());
  }
  return true;
}

absl::Status Session::Admit(const ShmRequest& request, SessionCall& call) {
  ABSL_ASSIGN_OR_RETURN(const std::span<std::byte> message, memory_->Resolve("message", request.message, 1));
  if (const uint64_t limit = backend_.options.limits.max_request_bytes; message.size() > limit) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the message has ", message.size(), " bytes; --max-request-bytes is ", limit));
  }
  if (!call.message.ParseFromString(std::string(reinterpret_cast<const char*>(message.data()), message.size()))) {
    return absl::InvalidArgumentError("the message region is not a valid quern.v1.StreamRequest");
  }
  ABSL_ASSIGN_OR_RETURN(const std::span<std::byte> input, memory_->Resolve("input", request.input, kTensorAlignment));
  ABSL_ASSIGN_OR_RETURN(call.result, memory_->Resolve("output", request.output, kTensorAlignment));
  ABSL_RETURN_IF_ERROR(AdmitMessage(backend_.frontend, call.message, input.size(), call));
  if (call.result.size() < call.work.result_bytes) {
    return absl::InvalidArgumentError(absl::StrCat("the output region has ", call.result.size(),
                                                   " bytes; expected at least ", call.work.result_bytes));
  }
  call.result = call.result.first(call.work.result_bytes);

  if (const HostBuffer* imported = memory_->imported()) {
    call.share.input.buffer = call.share.output.buffer = imported;
    call.share.input.offset = request.input.offset;
    call.share.output.offset = request.output.offset;
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(backend_.frontend.Stage(call));
  if (call.input != nullptr) std::ranges::copy(input, call.input->bytes().begin());
  return absl::OkStatus();
}

void Session::Reply(SessionCall& call) {
  if (call.status.ok() && call.output != nullptr) {
    std::ranges::copy(call.output->bytes().first(call.result.size()), call.result.begin());
  }
  v1::StreamResponse response = DescribeOutcome(call, call.tag);
  ShortenMessage(response);
  ShmRing<ShmReply>& ring = memory_->control().replies;
  ShmReply& reply = ring.entries[replies_written_ % kShmRingEntries];
  reply.bytes = response.ByteSizeLong();
  std::ignore = response.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(reply.message.data()));
  backend_.frontend.Finish(call);
  // A socket too full for the doorbell already holds one.
  if (ring.Publish(++replies_written_)) send(socket_.get(), "!", 1, kNeverBlock);
}

void Session::ReadSocket() {
  char doorbell = 0;
  const ssize_t bytes = recv(socket_.get(), &doorbell, 1, MSG_DONTWAIT);
  if (bytes == 0 || (bytes < 0 && errno != EAGAIN && errno != EINTR)) Close();
}

void Session::Close() {
  closed_ = true;
  shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace quern
