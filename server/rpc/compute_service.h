// quern.v1.ComputeService. The operations run on the completion queue; the two describing calls on gRPC's own threads.
#pragma once

#include "quern/v1/compute.grpc.pb.h"
#include "server/backend.h"
#include "server/rpc/rpc.h"

namespace quern {

// The stream is raw because gRPC would report a message that it cannot parse as the client's half-close.
using AsyncComputeService = v1::ComputeService::WithAsyncMethod_MulMat<
    v1::ComputeService::WithAsyncMethod_MulMatId<v1::ComputeService::WithAsyncMethod_ExpertFfn<
        v1::ComputeService::WithRawMethod_Stream<v1::ComputeService::Service>>>>;

class ComputeService final : public AsyncComputeService {
 public:
  explicit ComputeService(const Backend& backend) : backend_(backend) {}

  // Starts accepting calls, once the server has started.
  void Listen(RpcHub& hub);

  grpc::Status ListModels(grpc::ServerContext* context, const v1::ListModelsRequest* request,
                          v1::ListModelsResponse* response) override;
  grpc::Status DescribeServer(grpc::ServerContext* context, const v1::DescribeServerRequest* request,
                              v1::DescribeServerResponse* response) override;

 private:
  const Backend& backend_;
};

}  // namespace quern
