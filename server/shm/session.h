// The server's end of one shared-memory session. proto/shared_memory.h has the protocol.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "proto/descriptor.h"
#include "proto/shared_memory.h"
#include "quern/v1/compute.pb.h"
#include "server/backend.h"
#include "server/budget.h"
#include "server/shm/client_memory.h"

namespace quern {

class Session;

struct SessionCall final : Call {
  SessionCall() : Call(Transport::kSharedMemory) {}
  void Done() override;

  std::shared_ptr<Session> session;  // Keeps the memory mapped under the GPU, even if the client dies.
  v1::StreamRequest message;         // Parsed from a private copy.
  uint64_t tag = 0;
  std::span<std::byte> result;
};

// Belongs to one thread. Each value in the client's memory is copied out once and checked afterwards.
class Session : public std::enable_shared_from_this<Session> {
 public:
  // Gets calls that are done, on any thread, and has the session's thread pass them to Reply.
  using Courier = std::function<void(std::unique_ptr<SessionCall>)>;

  // Reads a new connection's hello and answers it. Returns null for a client that was refused.
  static std::shared_ptr<Session> Greet(Descriptor socket, const Backend& backend, Budget& budget, Courier courier);

  Session(Descriptor socket, std::unique_ptr<ClientMemory> memory, const Backend& backend, Courier courier);

  // Starts the requests published since the last time, and says whether there were any.
  bool StartRequests();
  void Reply(SessionCall& call);

  // Around the thread's sleep. It must not sleep if this returns false.
  bool PrepareToSleep() { return memory_->control().requests.PrepareToSleep(requests_read_); }
  void Awake() { memory_->control().requests.Awake(); }

  // For when the socket is readable: takes a doorbell, or finds that the client has gone.
  void ReadSocket();
  int socket() const { return socket_.get(); }

  // Drops the session's queued requests and tells the client.
  void Close();
  bool closed() const { return closed_; }

 private:
  friend struct SessionCall;

  absl::Status Admit(const ShmRequest& request, SessionCall& call);

  Descriptor socket_;
  std::unique_ptr<ClientMemory> memory_;
  const Backend& backend_;
  const Courier courier_;
  uint64_t client_ = 0;
  uint32_t requests_read_ = 0;
  uint32_t replies_written_ = 0;
  std::atomic<bool> closed_ = false;
};

}  // namespace quern
