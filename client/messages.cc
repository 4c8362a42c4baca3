#include "client/messages.h"

#include "absl/strings/str_format.h"
#include "kernels/formats/gguf.h"
#include "proto/conversions.h"

namespace quern::client {
namespace {

void FillIds(const Ids& ids, v1::ExpertIds& message) {
  message.mutable_shape()->Add(ids.shape.begin(), ids.shape.end());
  message.mutable_values()->Add(ids.values.begin(), ids.values.end());
}

v1::MulMatRequest& FillOperation(const MulMat& product, v1::StreamRequest& request) {
  v1::MulMatRequest& message = *request.mutable_mul_mat();
  message.mutable_weight()->set_name(product.weight);
  return message;
}

v1::MulMatIdRequest& FillOperation(const MulMatId& product, v1::StreamRequest& request) {
  v1::MulMatIdRequest& message = *request.mutable_mul_mat_id();
  message.mutable_weight()->set_name(product.weight);
  FillIds(product.ids, *message.mutable_ids());
  return message;
}

v1::ExpertFfnRequest& FillOperation(const ExpertFfn& ffn, v1::StreamRequest& request) {
  v1::ExpertFfnRequest& message = *request.mutable_expert_ffn();
  if (const auto* weights = std::get_if<FfnWeights>(&ffn.layer)) {
    if (!weights->gate.empty()) message.mutable_weights()->mutable_gate()->set_name(weights->gate);
    message.mutable_weights()->mutable_up()->set_name(weights->up);
    message.mutable_weights()->mutable_down()->set_name(weights->down);
  } else {
    message.set_layer(std::get<std::string>(ffn.layer));
  }
  if (ffn.ids) FillIds(*ffn.ids, *message.mutable_ids());
  message.mutable_router_weights()->Add(ffn.router_weights.begin(), ffn.router_weights.end());
  if (ffn.activation) message.set_activation(ToProto(*ffn.activation));
  message.set_omit_biases(ffn.omit_biases);
  return message;
}

}  // namespace

v1::Tensor& FillRequest(const Call& call, uint64_t pinned_digest, v1::StreamRequest& request) {
  v1::Tensor& x = std::visit(
      [&](const auto& operation) -> v1::Tensor& {
        auto& message = FillOperation(operation, request);
        message.mutable_model()->set_name(call.model);
        message.mutable_model()->set_digest(pinned_digest);
        message.mutable_options()->set_precision(ToProto(call.precision));
        message.mutable_options()->set_reproducible(call.reproducible);
        message.mutable_options()->set_result_type(ToProto(call.y.type));
        return *message.mutable_x();
      },
      call.operation);
  x.set_type(ToProto(call.x.type));
  x.mutable_shape()->Add(call.x.shape.begin(), call.x.shape.end());
  return x;
}

absl::Status StatusOf(const v1::StreamResponse& response) {
  return {static_cast<absl::StatusCode>(response.code()), response.message()};
}

absl::StatusOr<Reply> ReadReply(const v1::ComputeResponse& response, uint64_t result_bytes, const Call& call) {
  const Shape shape(response.y().shape().begin(), response.y().shape().end());
  if (result_bytes != call.y.bytes.size()) {
    return absl::InvalidArgumentError(absl::StrFormat("y: the buffer has %d bytes, but the result %s takes %d",
                                                      call.y.bytes.size(), ShapeText(shape), result_bytes));
  }
  return Reply{shape, response.model_digest(), response.batch_requests()};
}

ModelInfo ReadModel(const v1::Model& model) {
  ModelInfo info{model.name(), model.architecture(), model.digest()};
  for (const v1::Weight& weight : model.weights()) {
    info.weights.push_back({.name = weight.name(),
                            .type = weight.type(),
                            .shape = Shape(weight.shape().begin(), weight.shape().end()),
                            .digest = weight.digest(),
                            .file_bytes = weight.file_bytes(),
                            .resident_bytes = weight.resident_bytes(),
                            .has_scales = weight.has_scales(),
                            .has_bias = weight.has_bias()});
  }
  return info;
}

}  // namespace quern::client
