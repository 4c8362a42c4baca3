#include "server/rpc/admin_service.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/log.h"
#include "server/models/model_file.h"
#include "server/models/upload.h"
#include "server/rpc/model_messages.h"
#include "server/rpc/rpc.h"

namespace quern {

grpc::Status AdminService::UploadModel(grpc::ServerContext* context, UploadStream* stream) {
  return Conclude(backend_, "UploadModel", Receive(*context, *stream));
}

grpc::Status AdminService::LoadModel(grpc::ServerContext* context, const v1::LoadModelRequest* request,
                                     v1::LoadModelResponse* response) {
  return Conclude(backend_, "LoadModel", Load(*context, *request, *response));
}

grpc::Status AdminService::UnloadModel(grpc::ServerContext* /*context*/, const v1::UnloadModelRequest* request,
                                       v1::UnloadModelResponse* /*response*/) {
  return Conclude(backend_, "UnloadModel", Unload(request->name()));
}

absl::StatusOr<Budget::Reservation> AdminService::BeginLoad() {
  ABSL_RETURN_IF_ERROR(backend_.frontend.Serving());
  if (Budget::Reservation load = loads_.Reserve(1)) return load;
  return absl::ResourceExhaustedError(absl::StrCat("--max-loads is ", loads_.limit(),
                                                   " and that many loads and uploads are in progress, so try again"));
}

absl::Status AdminService::Receive(const grpc::ServerContext& context, UploadStream& stream) {
  ABSL_ASSIGN_OR_RETURN(const Budget::Reservation load, BeginLoad());
  v1::UploadModelRequest request;
  if (!stream.Read(&request) || !request.has_manifest()) {
    return absl::InvalidArgumentError("manifest is absent; expected one in the first message");
  }
  ABSL_ASSIGN_OR_RETURN(ModelPlan plan, PlanOfManifest(request.manifest()));
  ABSL_ASSIGN_OR_RETURN(Upload upload, Upload::Begin(std::move(plan), request.manifest().replace(), backend_.engine,
                                                     backend_.store, backend_.options.load_threads));
  v1::UploadModelResponse response;
  response.mutable_plan()->mutable_needed()->Assign(upload.needed().begin(), upload.needed().end());
  stream.Write(response);

  while (stream.Read(&request)) {
    if (!request.has_chunk()) return absl::InvalidArgumentError("chunk is absent; expected one in each later message");
    ABSL_RETURN_IF_ERROR(upload.Append(request.chunk().weight(), request.chunk().data()));
  }
  if (context.IsCancelled()) return absl::CancelledError("the upload was cancelled");
  ABSL_ASSIGN_OR_RETURN(const ModelHandle model, upload.Finish());
  *response.mutable_model() = DescribeModel(*model);
  stream.Write(response);
  return absl::OkStatus();
}

absl::Status AdminService::Load(const grpc::ServerContext& context, const v1::LoadModelRequest& request,
                                v1::LoadModelResponse& response) {
  const ServerOptions& options = backend_.options;
  if (options.model_dir.empty()) {
    return absl::FailedPreconditionError("the server has no --model-dir to load from; upload the model instead");
  }
  ABSL_ASSIGN_OR_RETURN(const Budget::Reservation load, BeginLoad());
  ABSL_ASSIGN_OR_RETURN(const ModelFile file,
                        OpenModelFileUnder(options.model_dir, request.file(), request.name(), backend_.tensor_filter));
  ABSL_ASSIGN_OR_RETURN(const ModelHandle model,
                        LoadModelFile(file, request.replace(), backend_.engine, backend_.store, options.load_threads,
                                      [&] { return context.IsCancelled(); }));
  *response.mutable_model() = DescribeModel(*model);
  response.set_skipped_tensors(file.skipped_tensors);
  return absl::OkStatus();
}

absl::Status AdminService::Unload(const std::string& name) {
  ABSL_RETURN_IF_ERROR(backend_.frontend.Serving());
  ABSL_RETURN_IF_ERROR(backend_.store.Unload(name));
  Log("unloaded ", Quoted(name));
  return absl::OkStatus();
}

}  // namespace quern
