// grpc.health.v1.Health. gRPC's own implementation uses the callback API, whose threads would sleep on the sockets and
// defeat the Poller.
#pragma once

#include "grpc/health/v1/health.grpc.pb.h"
#include "server/backend.h"
#include "server/rpc/rpc.h"

namespace quern {

class HealthService final : public grpc::health::v1::Health::WithAsyncMethod_Watch<grpc::health::v1::Health::Service> {
 public:
  explicit HealthService(const Backend& backend) : backend_(backend) {}

  // Starts accepting calls, once the server has started.
  void Listen(RpcHub& hub);

  grpc::Status Check(grpc::ServerContext* context, const grpc::health::v1::HealthCheckRequest* request,
                     grpc::health::v1::HealthCheckResponse* response) override;

 private:
  const Backend& backend_;
};

}  // namespace quern
