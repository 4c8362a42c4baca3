#include "tests/server/raw_client.h"

#include <grpcpp/create_channel.h>

#include <chrono>
#include <functional>
#include <numeric>

#include "absl/status/status_macros.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "gtest/gtest.h"
#include "proto/conversions.h"

namespace quern {
namespace {

absl::Cord ToCord(std::span<const std::byte> bytes) {
  return absl::Cord(std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
}

void SetIds(v1::ExpertIds& field, const v1::Tensor& x, const std::vector<int32_t>& ids) {
  field.add_shape(x.shape(0));
  field.add_shape(x.shape(0) == 0 ? 1 : ids.size() / x.shape(0));
  field.mutable_values()->Assign(ids.begin(), ids.end());
}

std::shared_ptr<grpc::Channel> Connect(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Keeps the window small, so that replies which a test does not read stay at the server.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

template <typename Stub, typename Request, typename Response>
absl::StatusOr<Response> Unary(Stub& stub,
                               grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                               const Request& request, uint64_t timeout_micros = 0) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() +
                       std::chrono::microseconds(timeout_micros == 0 ? 300'000'000 : timeout_micros));
  Response response;
  ABSL_RETURN_IF_ERROR(FromGrpc((stub.*method)(&context, request, &response)));
  return response;
}

}  // namespace

v1::Tensor MakeTensor(const Dimensions& shape, std::span<const float> values, ElementType type) {
  v1::Tensor tensor;
  tensor.set_type(ToProto(type));
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  tensor.set_data(ToCord(FromFloats(type, values)));
  return tensor;
}

v1::Tensor Filled(const Dimensions& shape, float value) {
  return MakeTensor(shape, std::vector(std::reduce(shape.begin(), shape.end(), uint64_t{1}, std::multiplies()), value));
}

std::vector<float> ValuesOf(const v1::ComputeResponse& response) {
  const std::string bytes(response.y().data());
  return ToFloats(FromProto(response.y().type()).value(), std::as_bytes(std::span(bytes)));
}

v1::StreamRequest MulMat(const std::string& weight, const v1::Tensor& x) {
  v1::StreamRequest request;
  request.mutable_mul_mat()->mutable_weight()->set_name(weight);
  *request.mutable_mul_mat()->mutable_x() = x;
  return request;
}

v1::StreamRequest MulMatId(const std::string& weight, const v1::Tensor& x, const std::vector<int32_t>& ids) {
  v1::StreamRequest request;
  request.mutable_mul_mat_id()->mutable_weight()->set_name(weight);
  *request.mutable_mul_mat_id()->mutable_x() = x;
  SetIds(*request.mutable_mul_mat_id()->mutable_ids(), x, ids);
  return request;
}

v1::StreamRequest ExpertFfn(const std::string& layer, const v1::Tensor& x, const std::vector<int32_t>& ids,
                            const std::vector<float>& router_weights) {
  v1::StreamRequest request;
  v1::ExpertFfnRequest& ffn = *request.mutable_expert_ffn();
  ffn.set_layer(layer);
  *ffn.mutable_x() = x;
  if (!ids.empty()) SetIds(*ffn.mutable_ids(), x, ids);
  ffn.mutable_router_weights()->Assign(router_weights.begin(), router_weights.end());
  return request;
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

absl::StatusOr<v1::ComputeResponse> Outcome(const v1::StreamResponse& response) {
  if (response.code() == 0) return response.result();
  return absl::Status(static_cast<absl::StatusCode>(response.code()), response.message());
}

std::vector<std::byte> ConstantQ8(uint64_t count, int8_t value) {
  std::vector<std::byte> bytes(count / 32 * 34, static_cast<std::byte>(value));
  for (size_t block = 0; block < bytes.size(); block += 34) {
    bytes[block] = std::byte{0};  // A half-float scale of 1.
    bytes[block + 1] = std::byte{0x3C};
  }
  return bytes;
}

v1::UploadManifest Manifest(const std::string& model, const std::string& type, const Dimensions& shape) {
  v1::UploadManifest manifest;
  manifest.set_name(model);
  v1::UploadWeight& weight = *manifest.add_weights();
  weight.set_name("w");
  weight.set_type(type);
  weight.mutable_shape()->Assign(shape.begin(), shape.end());
  return manifest;
}

bool RawClient::Stream::Send(v1::StreamRequest request, uint64_t tag) {
  request.set_tag(tag);
  return stream_->Write(request);
}

v1::StreamResponse RawClient::Stream::Receive() {
  v1::StreamResponse response;
  EXPECT_TRUE(stream_->Read(&response)) << "the stream has ended";
  return response;
}

absl::Status RawClient::Stream::Finish(bool half_close) {
  if (half_close) stream_->WritesDone();
  for (v1::StreamResponse response; stream_->Read(&response);) ADD_FAILURE() << "a response to " << response.tag();
  return FromGrpc(stream_->Finish());
}

RawClient::RawClient(const std::string& address)
    : channel(Connect(address)),
      compute(v1::ComputeService::NewStub(channel)),
      admin(v1::AdminService::NewStub(channel)) {}

absl::StatusOr<v1::ComputeResponse> RawClient::Call(const v1::StreamRequest& request) {
  using Stub = v1::ComputeService::Stub;
  const uint64_t timeout = request.timeout_micros();
  if (request.has_mul_mat()) return Unary(*compute, &Stub::MulMat, request.mul_mat(), timeout);
  if (request.has_mul_mat_id()) return Unary(*compute, &Stub::MulMatId, request.mul_mat_id(), timeout);
  return Unary(*compute, &Stub::ExpertFfn, request.expert_ffn(), timeout);
}

absl::StatusOr<v1::ListModelsResponse> RawClient::List() {
  return Unary(*compute, &v1::ComputeService::Stub::ListModels, v1::ListModelsRequest());
}

absl::StatusOr<v1::LoadModelResponse> RawClient::Load(const std::string& file, const std::string& name, bool replace) {
  v1::LoadModelRequest request;
  request.set_file(file);
  request.set_name(name);
  request.set_replace(replace);
  return Unary(*admin, &v1::AdminService::Stub::LoadModel, request);
}

absl::Status RawClient::Unload(const std::string& name) {
  v1::UnloadModelRequest request;
  request.set_name(name);
  return Unary(*admin, &v1::AdminService::Stub::UnloadModel, request).status();
}

absl::StatusOr<v1::Model> RawClient::Upload(const v1::UploadManifest& manifest,
                                            const std::vector<std::vector<std::byte>>& weights, size_t chunk_bytes,
                                            uint64_t* sent) {
  grpc::ClientContext context;
  const auto stream = admin->UploadModel(&context);
  v1::UploadModelRequest request;
  *request.mutable_manifest() = manifest;
  stream->Write(request);
  v1::UploadModelResponse response;
  stream->Read(&response);
  for (const uint32_t index : response.plan().needed()) {
    for (std::span<const std::byte> rest = weights.at(index); !rest.empty();) {
      const size_t bytes = std::min(rest.size(), chunk_bytes);
      request.mutable_chunk()->set_weight(index);
      request.mutable_chunk()->set_data(ToCord(rest.first(bytes)));
      stream->Write(request);
      rest = rest.subspan(bytes);
      if (sent != nullptr) *sent += bytes;
    }
  }
  stream->WritesDone();
  stream->Read(&response);
  ABSL_RETURN_IF_ERROR(FromGrpc(stream->Finish()));
  return response.model();
}

absl::StatusOr<std::string> RawClient::Health(const std::string& service) {
  namespace health = grpc::health::v1;
  health::HealthCheckRequest request;
  request.set_service(service);
  ABSL_ASSIGN_OR_RETURN(const auto response,
                        Unary(*health::Health::NewStub(channel), &health::Health::Stub::Check, request));
  return std::string(health::HealthCheckResponse::ServingStatus_Name(response.status()));
}

}  // namespace quern
