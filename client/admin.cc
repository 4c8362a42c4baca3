// The client's small calls that are not on the fast path. Each opens a connection of its own.
#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/channel.h"
#include "client/client.h"
#include "client/messages.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "kernels/formats/gguf.h"
#include "quern/v1/admin.grpc.pb.h"
#include "quern/v1/compute.grpc.pb.h"

namespace quern::client {
namespace {

constexpr absl::Duration kLoadTimeout = absl::Hours(1);

template <typename Stub, typename Request, typename Response>
absl::StatusOr<Response> Ask(const std::string& address, absl::Duration timeout,
                             grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                             const Request& request) {
  Stub stub(OpenChannel(address));
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  Response response;
  ABSL_RETURN_IF_ERROR(FromGrpc((stub.*method)(&context, request, &response), address));
  return response;
}

absl::StatusOr<std::vector<ModelInfo>> List(const Options& options, const std::string& name) {
  v1::ListModelsRequest request;
  request.set_name(name);
  ABSL_ASSIGN_OR_RETURN(const v1::ListModelsResponse response,
                        Ask(options.address, options.timeout, &v1::ComputeService::Stub::ListModels, request));
  std::vector<ModelInfo> models;
  for (const v1::Model& model : response.models()) models.push_back(ReadModel(model));
  return models;
}

absl::StatusOr<uint64_t> WeightRows(const ModelInfo& model, const std::string& name) {
  const auto weight = std::ranges::find(model.weights, name, &WeightInfo::name);
  if (weight == model.weights.end() || weight->shape.size() < 2) {
    return absl::NotFoundError(absl::StrFormat("model %s has no weight %s", Quoted(model.name), Quoted(name)));
  }
  return weight->shape[weight->shape.size() - 2];
}

}  // namespace

absl::StatusOr<std::vector<ModelInfo>> Client::ListModels() const { return List(options_, ""); }

absl::StatusOr<ModelInfo> Client::FindModel(const std::string& name) const {
  ABSL_ASSIGN_OR_RETURN(std::vector<ModelInfo> models, List(options_, name));
  if (models.empty()) return absl::NotFoundError("the server holds no model");
  if (models.size() == 1) return std::move(models[0]);
  return absl::InvalidArgumentError(absl::StrCat(
      "model: none is named, and the server holds ",
      absl::StrJoin(models, ", ", [](std::string* out, const ModelInfo& model) { out->append(model.name); })));
}

absl::StatusOr<Shape> Client::ResultShape(const Call& call) const {
  if (std::holds_alternative<ExpertFfn>(call.operation)) return call.x.shape;
  if (call.x.shape.empty()) return absl::InvalidArgumentError("x.shape: it is a scalar; expected [K] or more");
  ABSL_ASSIGN_OR_RETURN(const ModelInfo model, FindModel(call.model));
  const auto* routed = std::get_if<MulMatId>(&call.operation);
  ABSL_ASSIGN_OR_RETURN(const uint64_t rows,
                        WeightRows(model, routed ? routed->weight : std::get<MulMat>(call.operation).weight));
  Shape shape = routed ? routed->ids.shape : Shape(call.x.shape.begin(), call.x.shape.end() - 1);
  shape.push_back(rows);
  return shape;
}

absl::StatusOr<ServerInfo> Client::Describe() const {
  ABSL_ASSIGN_OR_RETURN(
      const v1::DescribeServerResponse response,
      Ask(options_.address, options_.timeout, &v1::ComputeService::Stub::DescribeServer, v1::DescribeServerRequest()));
  const v1::Device& device = response.device();
  const v1::Limits& limits = response.limits();
  return ServerInfo{.version = response.version(),
                    .device = device.name(),
                    .driver = device.driver(),
                    .software = device.software(),
                    .kernels = {device.kernels().begin(), device.kernels().end()},
                    .memory_bytes = device.memory_bytes(),
                    .weight_bytes = device.weight_bytes(),
                    .free_bytes = device.free_bytes(),
                    .max_request_bytes = limits.max_request_bytes(),
                    .max_reply_bytes = limits.max_reply_bytes(),
                    .max_queued_bytes = limits.max_queued_bytes(),
                    .max_slots = limits.max_slots()};
}

absl::Status Client::Health() const {
  namespace health = grpc::health::v1;
  ABSL_ASSIGN_OR_RETURN(
      const health::HealthCheckResponse response,
      Ask(options_.address, options_.timeout, &health::Health::Stub::Check, health::HealthCheckRequest()));
  if (response.status() == health::HealthCheckResponse::SERVING) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("the server at ", options_.address, " is starting or stopping"));
}

absl::StatusOr<ModelInfo> Client::Load(const std::string& file, const std::string& name, bool replace) const {
  v1::LoadModelRequest request;
  request.set_file(file);
  request.set_name(name);
  request.set_replace(replace);
  ABSL_ASSIGN_OR_RETURN(const v1::LoadModelResponse response,
                        Ask(options_.address, kLoadTimeout, &v1::AdminService::Stub::LoadModel, request));
  return ReadModel(response.model());
}

absl::Status Client::Unload(const std::string& model) const {
  v1::UnloadModelRequest request;
  request.set_name(model);
  return Ask(options_.address, options_.timeout, &v1::AdminService::Stub::UnloadModel, request).status();
}

}  // namespace quern::client
