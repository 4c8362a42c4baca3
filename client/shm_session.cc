#include "client/shm_session.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/formats/rounding.h"

namespace quern::client {
namespace {

// No two regions share a cache line, or a GPU's memory transaction.
constexpr uint64_t kRegionAlignment = 128;

uint64_t Aligned(uint64_t bytes) { return RoundUp(bytes, kRegionAlignment); }

bool SendHello(int socket, int memory) {
  ShmHello hello;
  iovec payload{&hello, sizeof hello};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof memory)> rights{};
  msghdr message{.msg_iov = &payload, .msg_iovlen = 1, .msg_control = rights.data(), .msg_controllen = rights.size()};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  header->cmsg_len = CMSG_LEN(sizeof memory);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &memory, sizeof memory);
  return sendmsg(socket, &message, MSG_NOSIGNAL) == sizeof hello;
}

}  // namespace

std::optional<std::string> ShmSocketPath(std::string_view address) {
  if (!absl::ConsumePrefix(&address, "shm:")) return std::nullopt;
  return std::string(address);
}

ShmSession::ShmSession() : socket_(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {}

ShmSession::~ShmSession() {
  if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
}

absl::StatusOr<std::unique_ptr<ShmSession>> ShmSession::Open(const std::string& socket_path, uint64_t capacity) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (socket_path.empty() || socket_path.size() >= sizeof address.sun_path) {
    return absl::InvalidArgumentError(
        absl::StrCat("shm:", socket_path, ": expected a socket's path of 1 to 107 bytes"));
  }
  socket_path.copy(address.sun_path, socket_path.size());
  const auto unavailable = [&] {
    return absl::UnavailableError(
        absl::ErrnoToStatus(errno, absl::StrCat("the server at shm:", socket_path, " is unavailable")).message());
  };

  auto session = absl::WrapUnique(new ShmSession);
  if (session->socket() < 0) return absl::ErrnoToStatus(errno, "cannot open a socket");

  const uint64_t bytes = RoundUp(kShmDataOffset + capacity, kShmAlignment);
  const Descriptor memory(memfd_create("quern", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  void* start = MAP_FAILED;
  // Allocating every page now turns a lack of memory into an error, and spares the calls their page faults.
  if (memory.valid() && TEMP_FAILURE_RETRY(fallocate(memory.get(), 0, 0, bytes)) == 0 &&
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
    start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, memory.get(), 0);
  }
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, absl::StrCat("cannot share ", bytes, " bytes of memory"));
  session->mapping_ = {static_cast<std::byte*>(start), bytes};
  // Only now, because the server accepts nobody else while it waits for a hello, and soon gives up.
  if (connect(session->socket(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) return unavailable();
  if (!SendHello(session->socket(), memory.get())) return unavailable();
  return session;
}

uint64_t ShmSession::Footprint(uint64_t message_bytes, uint64_t input_bytes, uint64_t output_bytes) {
  return Aligned(message_bytes) + Aligned(input_bytes) + Aligned(output_bytes);
}

std::optional<ShmRequest> ShmSession::FindRoom(uint64_t message_bytes, uint64_t input_bytes,
                                               uint64_t output_bytes) const {
  // The first gap that fits, since low memory is the likeliest to be in the cache.
  const uint64_t bytes = Footprint(message_bytes, input_bytes, output_bytes);
  uint64_t start = kShmDataOffset;
  for (const Slot& slot : slots_) {
    if (slot.regions.message.offset - start >= bytes) break;
    start = Aligned(slot.regions.output.offset + slot.regions.output.bytes);
  }
  if (mapping_.size() - start < bytes) return std::nullopt;
  const uint64_t input = start + Aligned(message_bytes);
  return ShmRequest{{start, message_bytes}, {input, input_bytes}, {input + Aligned(input_bytes), output_bytes}};
}

void ShmSession::Publish(const Slot& slot) {
  const auto offset = [](const Slot& other) { return other.regions.message.offset; };
  slots_.insert(std::ranges::upper_bound(slots_, offset(slot), {}, offset), slot);
  control().requests.entries[requests_published_ % kShmRingEntries] = slot.regions;
  // A doorbell that fails finds the server ringing already, or gone.
  if (control().requests.Publish(++requests_published_)) send(socket(), "", 1, MSG_NOSIGNAL);
}

std::optional<std::string_view> ShmSession::NextReply() {
  if (control().replies.published == replies_read_) return std::nullopt;
  const ShmReply& reply = control().replies.entries[replies_read_++ % kShmRingEntries];
  return std::string_view(reply.message.data(), reply.message.size()).substr(0, reply.bytes);
}

std::optional<ShmSession::Slot> ShmSession::Release(uint64_t tag) {
  const auto found = std::ranges::find(slots_, tag, &Slot::tag);
  if (found == slots_.end()) return std::nullopt;
  const Slot slot = *found;
  slots_.erase(found);
  return slot;
}

}  // namespace quern::client
