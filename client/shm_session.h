// The client's end of one shared-memory session: its socket, its rings, and which of its memory is in use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/descriptor.h"
#include "proto/shared_memory.h"

namespace quern::client {

// The socket that an address of the form shm:PATH names.
std::optional<std::string> ShmSocketPath(std::string_view address);

class ShmSession {
 public:
  // A request that the server has not answered.
  struct Slot {
    uint64_t tag = 0;
    bool second_try = false;
    ShmRequest regions;  // Adjacent: message, input, output.
  };

  // Greets the server, and does not wait for its answer.
  static absl::StatusOr<std::unique_ptr<ShmSession>> Open(const std::string& socket_path, uint64_t capacity);
  ~ShmSession();

  // The capacity that a request takes.
  static uint64_t Footprint(uint64_t message_bytes, uint64_t input_bytes, uint64_t output_bytes);

  int socket() const { return socket_.get(); }
  uint64_t capacity() const { return mapping_.size() - kShmDataOffset; }
  std::span<const Slot> slots() const { return slots_; }
  std::span<std::byte> Bytes(ShmRegion region) const { return mapping_.subspan(region.offset, region.bytes); }

  // Finds room, which stays free until it is published.
  std::optional<ShmRequest> FindRoom(uint64_t message_bytes, uint64_t input_bytes, uint64_t output_bytes) const;
  void Publish(const Slot& slot);

  // Valid until the next Publish, as is the output of the slot that it answers.
  std::optional<std::string_view> NextReply();
  std::optional<Slot> Release(uint64_t tag);

  // Brackets a wait on the socket. False if a reply has come meanwhile.
  bool PrepareToSleep() { return control().replies.PrepareToSleep(replies_read_); }
  void Awake() { control().replies.Awake(); }

 private:
  ShmSession();
  ShmControl& control() const { return *reinterpret_cast<ShmControl*>(mapping_.data()); }

  Descriptor socket_;
  std::span<std::byte> mapping_;
  std::vector<Slot> slots_;  // By offset.
  uint32_t requests_published_ = 0;
  uint32_t replies_read_ = 0;
};

}  // namespace quern::client
