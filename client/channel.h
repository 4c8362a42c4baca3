// The client's gRPC connections, and their failures as statuses.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/support/status.h>

#include <memory>
#include <string>

#include "absl/status/status.h"

namespace quern::client {

// A connection that no other channel shares.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address);

// UNAVAILABLE names the address.
absl::Status FromGrpc(const grpc::Status& status, const std::string& address);

}  // namespace quern::client
