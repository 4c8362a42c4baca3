// A client on nothing but the generated stubs, which sends whatever a test builds.
#pragma once

#include <grpcpp/channel.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/formats/element.h"
#include "quern/v1/admin.grpc.pb.h"
#include "quern/v1/compute.grpc.pb.h"

namespace quern {

using Dimensions = std::vector<uint64_t>;

v1::Tensor MakeTensor(const Dimensions& shape, std::span<const float> values, ElementType type = ElementType::kF32);
v1::Tensor Filled(const Dimensions& shape, float value);
std::vector<float> ValuesOf(const v1::ComputeResponse& response);

// `ids` holds U for each token of x.
v1::StreamRequest MulMat(const std::string& weight, const v1::Tensor& x);
v1::StreamRequest MulMatId(const std::string& weight, const v1::Tensor& x, const std::vector<int32_t>& ids);
v1::StreamRequest ExpertFfn(const std::string& layer, const v1::Tensor& x, const std::vector<int32_t>& ids,
                            const std::vector<float>& router_weights);

absl::Status FromGrpc(const grpc::Status& status);
absl::StatusOr<v1::ComputeResponse> Outcome(const v1::StreamResponse& response);

// Q8_0 blocks of `count` weights that all equal `value`.
std::vector<std::byte> ConstantQ8(uint64_t count, int8_t value);

// Has a connection of its own. Thread-safe.
class RawClient {
 public:
  // Cancelled by its destructor.
  class Stream {
   public:
    explicit Stream(RawClient& client) : stream_(client.compute->Stream(&context_)) {}
    ~Stream() { context_.TryCancel(); }

    bool Send(v1::StreamRequest request, uint64_t tag = 0);
    v1::StreamResponse Receive();
    // Expects no further response.
    absl::Status Finish(bool half_close = true);

   private:
    grpc::ClientContext context_;
    std::unique_ptr<grpc::ClientReaderWriter<v1::StreamRequest, v1::StreamResponse>> stream_;
  };

  explicit RawClient(const std::string& address);

  // Makes the unary call for the request's operation, with its timeout.
  absl::StatusOr<v1::ComputeResponse> Call(const v1::StreamRequest& request);

  absl::StatusOr<v1::ListModelsResponse> List();
  absl::StatusOr<v1::LoadModelResponse> Load(const std::string& file, const std::string& name = "",
                                             bool replace = false);
  absl::Status Unload(const std::string& name);

  // Sends the weights that the server asks for in chunks of `chunk_bytes`, and adds the bytes sent to `*sent`.
  absl::StatusOr<v1::Model> Upload(const v1::UploadManifest& manifest,
                                   const std::vector<std::vector<std::byte>>& weights, size_t chunk_bytes = 1000,
                                   uint64_t* sent = nullptr);

  // "SERVING", for instance.
  absl::StatusOr<std::string> Health(const std::string& service = "");

  const std::shared_ptr<grpc::Channel> channel;
  const std::unique_ptr<v1::ComputeService::Stub> compute;
  const std::unique_ptr<v1::AdminService::Stub> admin;
};

// Of one weight, named "w".
v1::UploadManifest Manifest(const std::string& model, const std::string& type, const Dimensions& shape);

}  // namespace quern
