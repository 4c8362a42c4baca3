#include "bench/calls/rpc_server.h"

#include <ggml-rpc.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "bench/ggml/backend.h"

namespace quern::bench {
namespace {

// Returns only on failure.
absl::Status Serve(const std::string& rpc_library, const std::string& back_end, const std::string& endpoint) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // ggml's greeting is no part of the table.
  ABSL_ASSIGN_OR_RETURN(ggml_backend_reg_t rpc, LoadGgmlBackend(rpc_library));
  ABSL_ASSIGN_OR_RETURN(ggml_backend_dev_t device, LoadGgmlDevice(back_end));
  const auto start = reinterpret_cast<decltype(&ggml_backend_rpc_start_server)>(
      ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_start_server"));
  start(endpoint.c_str(), nullptr, std::thread::hardware_concurrency(), 1, &device);
  return absl::UnavailableError("ggml's RPC server has stopped");
}

bool Accepts(const sockaddr_in& address) {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  const bool accepted = connect(probe, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  close(probe);
  return accepted;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const std::string& rpc_library,
                                                            const std::string& back_end) {
  // ggml cannot tell which port it got. Binding one without listening keeps it ours, and ggml may still bind it too.
  const int reserved = socket(AF_INET, SOCK_STREAM, 0);
  const absl::Cleanup release = [reserved] { close(reserved); };
  const int yes = 1;
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  if (setsockopt(reserved, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
      bind(reserved, reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      getsockname(reserved, reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    return absl::ErrnoToStatus(errno, "cannot reserve a port");
  }
  const std::string endpoint = absl::StrCat("127.0.0.1:", ntohs(address.sin_port));

  const pid_t child = fork();
  if (child < 0) return absl::ErrnoToStatus(errno, "cannot start ggml's RPC server");
  if (child == 0) {
    absl::FPrintF(stderr, "%s\n", Serve(rpc_library, back_end, endpoint).message());
    _exit(1);
  }
  while (!Accepts(address)) {
    if (waitpid(child, nullptr, WNOHANG) != 0) {
      return absl::UnavailableError(absl::StrCat("ggml's RPC server could not serve a device of ", back_end));
    }
    absl::SleepFor(absl::Milliseconds(10));
  }
  return std::make_unique<RpcServer>(child, endpoint);
}

RpcServer::~RpcServer() {
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
}

}  // namespace quern::bench
