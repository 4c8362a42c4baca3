#include "client/channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "absl/strings/str_cat.h"
#include "client/shm_session.h"
#include "proto/tuning.h"

namespace quern::client {

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : TransportArguments()) arguments.SetInt(name, value);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetMaxReceiveMessageSize(-1);
  // Each optional filter costs every message time, and none of them has anything to do here.
  arguments.SetInt(GRPC_ARG_MINIMAL_STACK, 1);
  // gRPC's retries would keep a copy of each stream's first messages.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // An http_proxy that was set for downloads must not capture tensors, least of all those for this machine.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const std::optional<std::string> socket_path = ShmSocketPath(address);
  const std::string target = socket_path ? absl::StrCat("unix:", ShmGrpcPath(*socket_path)) : address;
  return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
}

absl::Status FromGrpc(const grpc::Status& status, const std::string& address) {
  if (status.error_code() == grpc::StatusCode::UNAVAILABLE) {
    const bool mistaken = address.starts_with('/') || address.starts_with("http://") || address.starts_with("https://");
    return absl::UnavailableError(absl::StrCat("the server at ", address, " is unavailable: ",
                                               mistaken ? "expected HOST:PORT or shm:PATH" : status.error_message()));
  }
  if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED) {
    return absl::DeadlineExceededError(absl::StrCat("the server at ", address, " did not answer before the deadline"));
  }
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace quern::client
