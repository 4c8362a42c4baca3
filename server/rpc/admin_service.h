// quern.v1.AdminService. Its calls are slow and rare, so they block threads of gRPC's own and never a network thread.
#pragma once

#include "absl/status/statusor.h"
#include "quern/v1/admin.grpc.pb.h"
#include "server/backend.h"
#include "server/budget.h"

namespace quern {

class AdminService final : public v1::AdminService::Service {
 public:
  using UploadStream = grpc::ServerReaderWriter<v1::UploadModelResponse, v1::UploadModelRequest>;

  explicit AdminService(const Backend& backend) : backend_(backend), loads_(backend.options.limits.max_loads) {}

  grpc::Status UploadModel(grpc::ServerContext* context, UploadStream* stream) override;
  grpc::Status LoadModel(grpc::ServerContext* context, const v1::LoadModelRequest* request,
                         v1::LoadModelResponse* response) override;
  grpc::Status UnloadModel(grpc::ServerContext* context, const v1::UnloadModelRequest* request,
                           v1::UnloadModelResponse* response) override;

 private:
  absl::StatusOr<Budget::Reservation> BeginLoad();
  absl::Status Receive(const grpc::ServerContext& context, UploadStream& stream);
  absl::Status Load(const grpc::ServerContext& context, const v1::LoadModelRequest& request,
                    v1::LoadModelResponse& response);
  absl::Status Unload(const std::string& name);

  const Backend& backend_;
  Budget loads_;
};

}  // namespace quern
