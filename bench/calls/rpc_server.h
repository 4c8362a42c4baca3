// ggml's RPC server, for which ggml has a function but no program.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace quern::bench {

// A child process that serves one back end's first device on loopback, until this object or its process ends.
class RpcServer {
 public:
  // Forks, so it precedes any thread and any use of ggml. Returns once the server listens.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const std::string& rpc_library, const std::string& back_end);
  RpcServer(pid_t child, std::string endpoint) : child_(child), endpoint_(std::move(endpoint)) {}
  RpcServer(const RpcServer&) = delete;
  RpcServer& operator=(const RpcServer&) = delete;
  ~RpcServer();

  const std::string& endpoint() const { return endpoint_; }

 private:
  pid_t child_;
  std::string endpoint_;
};

}  // namespace quern::bench
