// Quern's C++ client.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/call.h"
#include "client/models.h"

namespace quern::client {

// QUERN_SERVER if it is set, else 127.0.0.1:50051.
std::string DefaultAddress();

// Under half of the cores that the process may run on, since a server on this machine polls too.
uint32_t DefaultPollingThreads();

struct Options {
  // HOST:PORT, or shm:PATH for memory shared with a server whose --shm-socket is PATH.
  std::string address = DefaultAddress();
  absl::Duration timeout = absl::Seconds(60);
  bool unary = false;  // Over gRPC, makes a call for each request instead of using streams, which is slower.

  // Background threads, each started on first use. They carry asynchronous calls and share the work of large ones.
  uint32_t threads = 4;
  uint32_t connections_per_thread = 1;
  uint32_t streams_per_thread = 1;

  // A call is spread over the threads where that leaves each at least this much of its input or its result. Over
  // shared memory, where a part saves less, it is four times this.
  uint64_t min_part_bytes = 128 << 10;

  // A waiting thread polls before it sleeps, unless this many in the process already do. 0 suits a small CPU quota.
  uint32_t max_polling_threads = DefaultPollingThreads();
};

// Thread-safe. It connects on first use and again after a failure, so an absent server shows as UNAVAILABLE from a
// call.
//
// The first reply about a model pins its digest. Should the model then be replaced, calls fail with
// FAILED_PRECONDITION until Unpin, so that no forward pass mixes two versions.
class Client {
 public:
  using Done = absl::AnyInvocable<void(absl::StatusOr<Reply>) &&>;

  explicit Client(Options options = {});
  // Waits for asynchronous calls, so no `done` may destroy the client.
  ~Client();

  // Blocks. The calling thread does its own sending and polling, on a connection that no other thread is using.
  absl::StatusOr<Reply> Run(const Call& call);

  // Returns at once. `done` runs exactly once, on a background thread whose other calls wait meanwhile.
  void Start(Call call, Done done);

  // Asks the server where the answer depends on the weight. Ignores `call.y`.
  absl::StatusOr<Shape> ResultShape(const Call& call) const;

  // Lets the next call accept whichever version of `model` is resident.
  void Unpin(const std::string& model);

  absl::StatusOr<std::vector<ModelInfo>> ListModels() const;
  // With an empty name, the only model.
  absl::StatusOr<ModelInfo> FindModel(const std::string& name) const;
  absl::StatusOr<ServerInfo> Describe() const;
  // OK exactly when the server is ready for calls.
  absl::Status Health() const;

  // Holds a few MiB a thread, whatever the model's size. Beyond the timeout it is allowed a second for each MiB.
  absl::StatusOr<ModelInfo> Upload(const ModelSource& model, const UploadOptions& options = {}) const;
  // Has the server read `file` from its --model-dir, and waits up to an hour. An empty name means the file's stem.
  absl::StatusOr<ModelInfo> Load(const std::string& file, const std::string& name = "", bool replace = false) const;
  absl::Status Unload(const std::string& model) const;

 private:
  class Dispatcher;

  const Options options_;
  std::unique_ptr<Dispatcher> dispatcher_;
};

}  // namespace quern::client
