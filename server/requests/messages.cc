#include "server/requests/messages.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/conversions.h"

namespace quern {
namespace {

template <typename Enum>
auto Known(std::string_view field, Enum value) -> absl::StatusOr<typename decltype(FromProto(value))::value_type> {
  if (const auto known = FromProto(value)) return *known;
  return absl::InvalidArgumentError(absl::StrCat(field, " is ", static_cast<int>(value), "; expected a value of ",
                                                 google::protobuf::GetEnumDescriptor<Enum>()->full_name()));
}

template <typename T>
std::span<const T> View(const google::protobuf::RepeatedField<T>& field) {
  return {field.data(), static_cast<size_t>(field.size())};
}

PinnedName Pinned(const auto& reference) { return {reference.name(), reference.digest()}; }

Request::Ids View(const v1::ExpertIds& ids) { return {View(ids.shape()), View(ids.values())}; }

absl::Status ReadCommon(const auto& message, Request& request) {
  request.model = Pinned(message.model());
  request.x_shape = View(message.x().shape());
  request.x_bytes = message.x().data().size();
  request.reproducible = message.options().reproducible();
  ABSL_ASSIGN_OR_RETURN(request.x_type, Known("x.type", message.x().type()));
  ABSL_ASSIGN_OR_RETURN(request.precision, Known("options.precision", message.options().precision()));
  ABSL_ASSIGN_OR_RETURN(request.result_type, Known("options.result_type", message.options().result_type()));
  return absl::OkStatus();
}

absl::Status ReadFfn(const v1::ExpertFfnRequest& message, Request& request) {
  request.layer = message.layer();
  if (message.has_weights()) {
    const v1::FfnWeights& weights = message.weights();
    request.weights = {weights.has_gate() ? std::optional(Pinned(weights.gate())) : std::nullopt, Pinned(weights.up()),
                       Pinned(weights.down())};
  }
  if (message.has_ids()) request.ids = View(message.ids());
  request.router_weights = View(message.router_weights());
  request.omit_biases = message.omit_biases();
  if (message.activation() != v1::ACTIVATION_UNSPECIFIED) {
    ABSL_ASSIGN_OR_RETURN(request.activation, Known("activation", message.activation()));
  }
  return ReadCommon(message, request);
}

// The message has an operation.
absl::Status Read(const v1::StreamRequest& message, Request& request) {
  if (message.has_mul_mat()) {
    request.kind = RequestKind::kMulMat;
    request.weight = Pinned(message.mul_mat().weight());
    return ReadCommon(message.mul_mat(), request);
  }
  if (message.has_mul_mat_id()) {
    request.kind = RequestKind::kMulMatId;
    request.weight = Pinned(message.mul_mat_id().weight());
    if (message.mul_mat_id().has_ids()) request.ids = View(message.mul_mat_id().ids());
    return ReadCommon(message.mul_mat_id(), request);
  }
  request.kind = RequestKind::kExpertFfn;
  return ReadFfn(message.expert_ffn(), request);
}

v1::Tensor& InputOf(v1::StreamRequest& message) {
  if (message.has_mul_mat()) return *message.mutable_mul_mat()->mutable_x();
  if (message.has_mul_mat_id()) return *message.mutable_mul_mat_id()->mutable_x();
  return *message.mutable_expert_ffn()->mutable_x();
}

}  // namespace

absl::Status AdmitMessage(Frontend& frontend, const v1::StreamRequest& message, std::optional<uint64_t> outside_bytes,
                          Call& call) {
  if (message.operation_case() == v1::StreamRequest::OPERATION_NOT_SET) {
    return absl::InvalidArgumentError("operation is absent; expected mul_mat, mul_mat_id or expert_ffn");
  }
  if (message.timeout_micros() != 0) {
    call.deadline = call.received + absl::Microseconds(std::min<uint64_t>(message.timeout_micros(), INT64_MAX));
  }
  Request request;
  const absl::Status read = Read(message, request);
  call.kind = request.kind;
  ABSL_RETURN_IF_ERROR(read);
  const uint64_t message_bytes = message.ByteSizeLong() - request.x_bytes;
  if (outside_bytes && std::exchange(request.x_bytes, *outside_bytes) != 0) {
    return absl::InvalidArgumentError("x.data is in the message; expected it in shared memory only");
  }
  return frontend.Admit(request, message_bytes, call);
}

absl::Status AdmitAndStage(Frontend& frontend, v1::StreamRequest& message, Call& call) {
  ABSL_RETURN_IF_ERROR(AdmitMessage(frontend, message, std::nullopt, call));
  ABSL_RETURN_IF_ERROR(frontend.Stage(call));
  if (call.input == nullptr) return absl::OkStatus();
  v1::Tensor& x = InputOf(message);
  std::ignore = absl::CopyCordToSpan(x.data(), {reinterpret_cast<char*>(call.input->bytes().data()), call.input_bytes});
  x.clear_data();
  return absl::OkStatus();
}

void DescribeResult(const Call& call, v1::ComputeResponse& response) {
  response.mutable_y()->set_type(ToProto(call.work.result_type));
  response.mutable_y()->mutable_shape()->Assign(call.work.result_shape.begin(), call.work.result_shape.end());
  response.set_model_digest(call.work.model_digest);
  response.set_batch_requests(call.batch_requests);
}

v1::StreamResponse DescribeOutcome(const Call& call, uint64_t tag) {
  v1::StreamResponse response;
  response.set_tag(tag);
  if (call.status.ok()) {
    DescribeResult(call, *response.mutable_result());
  } else {
    response.set_code(call.status.raw_code());
    response.set_message(call.status.message());
  }
  return response;
}

absl::Cord TakeOutput(Call& call) {
  if (call.output == nullptr) return {};
  // The buffer may be larger than the result, and the rest of it is an earlier request's.
  const std::string_view result(reinterpret_cast<const char*>(call.output->bytes().data()), call.work.result_bytes);
  return absl::MakeCordFromExternal(result, [reservation = std::move(call.reservation),
                                             buffer = std::move(call.output)]() mutable { buffer.reset(); });
}

}  // namespace quern
