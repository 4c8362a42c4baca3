// The shared-memory transport, for clients on the server's machine. Only tensors and two rings live in the memory;
// requests and replies are the stream's messages without their tensor data.
//
// A session is one SOCK_SEQPACKET connection to the server's --shm-socket, and ends when either side closes it.
//   1. The client makes a memfd of a multiple of kShmAlignment bytes, zeroed and sealed with F_SEAL_SHRINK, and sends
//      it by SCM_RIGHTS with a ShmHello. It starts with a ShmControl; from kShmDataOffset on it is the client's to use.
//   2. The server answers with a serialized v1::StreamResponse, with a tag of kShmVersion. Unless its code is 0, it
//      then closes the session.
//   3. The client publishes ShmRequests, and the server publishes one ShmReply to each, in any order. At most
//      kShmRingEntries requests may have a reply that is still to be read. Until it has read a reply, the client leaves
//      that request's regions alone, even past its deadline.
// Any later packet is a doorbell: one byte, sent without blocking, that wakes the other side to look at its ring.
//
// All other calls go to the gRPC server at the Unix socket named by ShmGrpcPath.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

namespace quern {

inline constexpr uint64_t kShmVersion = 1;
inline constexpr uint64_t kShmAlignment = 64 << 10;
inline constexpr uint32_t kShmRingEntries = 256;

inline std::string ShmGrpcPath(const std::string& socket_path) { return socket_path + ".grpc"; }

struct ShmHello {
  uint64_t version = kShmVersion;
};

// Bytes of the memfd, at or after kShmDataOffset.
struct ShmRegion {
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

struct ShmRequest {
  ShmRegion message;  // A serialized v1::StreamRequest whose x has no data.
  ShmRegion input;    // Exactly x's data. The offset is a multiple of 16.
  ShmRegion output;   // Room for y's data, apart from the input. The offset is a multiple of 16.
};

struct ShmReply {
  uint32_t bytes = 0;
  std::array<char, 508> message;  // A serialized v1::StreamResponse whose y has no data.
};

// One producer and one consumer, each of which keeps its own count: entry n is entries[n % kShmRingEntries].
// All four accesses are sequentially consistent, so either the consumer sees an entry or the producer sees it asleep.
template <typename Entry>
struct ShmRing {
  // The producer calls this having filled `count` entries in all, and rings the doorbell if it returns true.
  [[nodiscard]] bool Publish(uint32_t count) {
    published = count;
    return consumer_asleep != 0 && consumer_asleep.exchange(0) != 0;
  }

  // The consumer calls this having read `count` entries in all, and may wait for the doorbell if it returns true.
  [[nodiscard]] bool PrepareToSleep(uint32_t count) {
    consumer_asleep = 1;
    return published == count;
  }

  // Spares the producer a needless doorbell once the consumer polls again.
  void Awake() { consumer_asleep = 0; }

  alignas(128) std::atomic<uint32_t> published;
  alignas(128) std::atomic<uint32_t> consumer_asleep;
  alignas(128) std::array<Entry, kShmRingEntries> entries;
};

struct ShmControl {
  ShmRing<ShmRequest> requests;
  ShmRing<ShmReply> replies;
};

inline constexpr uint64_t kShmDataOffset = 3 * kShmAlignment;
static_assert(sizeof(ShmControl) <= kShmDataOffset && std::atomic<uint32_t>::is_always_lock_free);

}  // namespace quern
