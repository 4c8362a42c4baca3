#include "server/requests/validator.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/formats/gguf.h"
#include "proto/digest.h"

namespace quern {
namespace {

using Shape = std::span<const uint64_t>;

constexpr size_t kMaxRank = 8;

template <typename... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

template <typename... Pieces>
absl::Status WrongShape(std::string_view field, Shape shape, const Pieces&... expected) {
  if (shape.size() > kMaxRank)
    return Invalid(field, ".shape has ", shape.size(), " dimensions; the limit is ", kMaxRank);
  return Invalid(field, ".shape is ", ShapeText(shape), "; expected ", expected...);
}

// Saturates, so that an absurd shape fails the size checks instead of wrapping into a plausible one.
uint64_t Count(Shape shape, uint64_t factor = 1) {
  for (const uint64_t dimension : shape) {
    if (__builtin_mul_overflow(factor, dimension, &factor)) factor = UINT64_MAX;
  }
  return factor;
}

std::string Describe(const NamedWeight& weight) {
  return absl::StrCat("weight ", Quoted(weight.name), " of shape ", ShapeText(weight.shape));
}

absl::Status CheckPin(std::string_view field, uint64_t pinned, std::string_view name, uint64_t resident) {
  if (pinned == 0 || pinned == resident) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(field, ".digest is ", DigestText(pinned), ", but ", Quoted(name),
                                                    " now has digest ", DigestText(resident)));
}

absl::StatusOr<const NamedWeight*> FindWeight(const Model& model, std::string_view field, PinnedName wanted) {
  if (wanted.name.empty()) return Invalid(field, ".name is empty; expected the name of a weight");
  const NamedWeight* weight = model.Find(wanted.name);
  if (weight == nullptr) {
    return absl::NotFoundError(absl::StrCat(field, ".name is ", Quoted(wanted.name), ", but model ",
                                            Quoted(model.name()), " has no such weight"));
  }
  ABSL_RETURN_IF_ERROR(CheckPin(field, wanted.digest, weight->name, weight->digest));
  return weight;
}

// Afterwards x has a last dimension of K, and fewer than 2^32 rows of it.
absl::Status CheckInput(const Request& request, const NamedWeight& weight, const Limits& limits) {
  const Shape shape = request.x_shape;
  const uint32_t columns = weight.spec().columns;
  if (shape.empty() || shape.size() > kMaxRank || shape.back() != columns) {
    const bool transposed = shape.size() == 2 && shape.front() == columns;
    return WrongShape("x", shape, "a last dimension of ", columns, " for ", Describe(weight),
                      transposed ? " (is x transposed?)" : "");
  }
  const uint64_t bytes = Count(shape, ElementBytes(request.x_type));
  if (bytes != request.x_bytes) {
    return Invalid("x.data has ", request.x_bytes, " bytes; expected ",
                   bytes == UINT64_MAX ? "more than 2^64" : absl::StrCat(bytes), " for shape ", ShapeText(shape),
                   " with ", ElementBytes(request.x_type), " bytes an element");
  }
  if (bytes <= limits.max_request_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("x.data has ", bytes, " bytes; --max-request-bytes is ",
                                                   limits.max_request_bytes, ", so send fewer tokens at once"));
}

absl::Status RouteToExperts(const Request& request, const NamedWeight& weight, Routing& routing) {
  if (weight.shape.size() > 3) return Invalid(Describe(weight), " is not a stack of experts; expected [E, M, K]");
  if (!request.ids) return Invalid("ids is absent; expected [T, U]");
  const auto& [shape, values] = *request.ids;
  const uint64_t tokens = request.x_shape.front();
  if (shape.size() != 2 || shape[0] != tokens || shape[1] == 0 || shape[1] > kMaxSlots) {
    return WrongShape("ids", shape, "[", tokens, ", U] with U from 1 to ", kMaxSlots, ", since x.shape is ",
                      ShapeText(request.x_shape));
  }
  if (values.size() != Count(shape)) {
    return Invalid("ids.values has ", values.size(), " elements; expected ", Count(shape), " for shape ",
                   ShapeText(shape));
  }
  const auto experts = static_cast<int32_t>(weight.spec().matrices);
  const auto wrong = std::ranges::find_if(values, [&](int32_t id) { return id < Routing::kPadding || id >= experts; });
  if (wrong != values.end()) {
    const size_t index = wrong - values.begin();
    return Invalid("ids.values has ", *wrong, " at token ", index / shape[1], ", slot ", index % shape[1],
                   "; expected 0 to ", experts - 1, ", or -1 for padding");
  }
  routing.tokens = tokens;
  routing.slots = shape[1];
  routing.ids = values;
  return absl::OkStatus();
}

absl::Status RouteBatches(Shape x, const NamedWeight& weight, Work& work) {
  const Shape stack = Shape(weight.shape).first(weight.shape.size() - 2);
  bool fits = x.size() == weight.shape.size();
  for (size_t i = 0; fits && i < stack.size(); ++i) fits = x[i] % stack[i] == 0;
  if (!fits) {
    return WrongShape("x", x, weight.shape.size(), " dimensions, the leading ones multiples of ", ShapeText(stack),
                      ", for ", Describe(weight));
  }
  // A stack of [A] is one of [1, A].
  const uint64_t inner_batches = x[stack.size() - 1];
  const uint64_t inner_repeat = inner_batches / stack.back();
  const uint64_t outer_repeat = stack.size() == 2 ? x[0] / stack[0] : 1;
  const uint64_t batch_tokens = x[stack.size()];
  work.batch_ids.reserve(work.routing.tokens);
  for (uint64_t batch = 0; work.batch_ids.size() < work.routing.tokens; ++batch) {
    const uint64_t matrix = batch / inner_batches / outer_repeat * stack.back() + batch % inner_batches / inner_repeat;
    work.batch_ids.insert(work.batch_ids.end(), batch_tokens, static_cast<int32_t>(matrix));
  }
  work.routing.ids = work.batch_ids;
  return absl::OkStatus();
}

absl::Status ValidateMulMat(const Request& request, const NamedWeight& weight, Work& work) {
  const Shape x = request.x_shape;
  work.routing.tokens = Count(x.first(x.size() - 1));
  work.result_shape.assign(x.begin(), x.end());
  work.result_shape.back() = weight.spec().rows;
  return weight.shape.size() == 2 ? absl::OkStatus() : RouteBatches(x, weight, work);
}

absl::Status ValidateMulMatId(const Request& request, const NamedWeight& weight, Work& work) {
  const Shape x = request.x_shape;
  if ((x.size() != 2 && x.size() != 3) || x[1] == 0) return WrongShape("x", x, "[T, K], or [T, R, K] with R above 0");
  ABSL_RETURN_IF_ERROR(RouteToExperts(request, weight, work.routing));
  const uint64_t inputs = x.size() == 3 ? x[1] : 1;
  if (work.routing.slots % inputs != 0) {
    return WrongShape("ids", request.ids->shape, "U to be a multiple of ", inputs, ", since x.shape is ", ShapeText(x));
  }
  work.routing.inputs_per_token = inputs;
  work.result_shape = {work.routing.tokens, work.routing.slots, weight.spec().rows};
  return absl::OkStatus();
}

absl::Status ValidateProduct(const Request& request, const Model& model, const Limits& limits, Work& work) {
  ABSL_ASSIGN_OR_RETURN(const NamedWeight* weight, FindWeight(model, "weight", request.weight));
  ABSL_RETURN_IF_ERROR(CheckInput(request, *weight, limits));
  work.operation.weight = weight->weight;
  return request.kind == RequestKind::kMulMat ? ValidateMulMat(request, *weight, work)
                                              : ValidateMulMatId(request, *weight, work);
}

absl::StatusOr<FfnWeights> FindFfn(const Request& request, const Model& model) {
  if (!request.weights) {
    if (request.layer.empty())
      return Invalid("layer and weights are both absent; expected one, such as layer \"blk.0\"");
    return model.FindFfn(request.layer, request.ids.has_value());
  }
  FfnWeights ffn;
  if (request.weights->gate) {
    ABSL_ASSIGN_OR_RETURN(ffn.gate, FindWeight(model, "weights.gate", *request.weights->gate));
  }
  ABSL_ASSIGN_OR_RETURN(ffn.up, FindWeight(model, "weights.up", request.weights->up));
  ABSL_ASSIGN_OR_RETURN(ffn.down, FindWeight(model, "weights.down", request.weights->down));
  return ffn;
}

absl::Status CheckFfnShapes(const FfnWeights& ffn) {
  const WeightSpec& down = ffn.down->spec();
  const uint32_t rows = ffn.gate == nullptr ? 2 * down.columns : down.columns;
  for (const NamedWeight* weight : {ffn.gate, ffn.up}) {
    if (weight == nullptr) continue;
    const WeightSpec& spec = weight->spec();
    if (spec.matrices == down.matrices && spec.rows == rows && spec.columns == down.rows) continue;
    return Invalid(Describe(*weight), " does not fit down, ", Describe(*ffn.down), "; expected [", down.matrices, ", ",
                   rows, ", ", down.rows, "]", ffn.gate == nullptr ? ", since with no gate it is merged" : "");
  }
  return absl::OkStatus();
}

absl::Status RouteFfn(const Request& request, const NamedWeight& up, Routing& routing) {
  const Shape x = request.x_shape;
  if (request.ids) {
    if (x.size() != 2) return WrongShape("x", x, "[T, ", x.back(), "]");
    ABSL_RETURN_IF_ERROR(RouteToExperts(request, up, routing));
  } else if (up.spec().matrices == 1) {
    routing.tokens = Count(x.first(x.size() - 1));
  } else {
    return Invalid("ids is absent; expected [T, U] for ", Describe(up));
  }
  if (request.router_weights.size() != routing.ids.size()) {
    return Invalid("router_weights has ", request.router_weights.size(), " elements; expected ", routing.ids.size(),
                   ", one for each id");
  }
  routing.router_weights = request.router_weights;
  return absl::OkStatus();
}

absl::Status ValidateFfn(const Request& request, const Model& model, const Limits& limits, Work& work) {
  ABSL_ASSIGN_OR_RETURN(const FfnWeights ffn, FindFfn(request, model));
  ABSL_RETURN_IF_ERROR(CheckFfnShapes(ffn));
  ABSL_RETURN_IF_ERROR(CheckInput(request, *ffn.up, limits));
  ABSL_RETURN_IF_ERROR(RouteFfn(request, *ffn.up, work.routing));
  const std::optional<Activation> activation = request.activation ? request.activation : model.activation();
  if (!activation) {
    return Invalid("activation is unspecified; expected one, since that of architecture ", Quoted(model.architecture()),
                   " is not known");
  }
  work.operation = {.weight = ffn.up->weight,
                    .gate = ffn.gate == nullptr ? nullptr : ffn.gate->weight,
                    .down = ffn.down->weight,
                    .activation = *activation,
                    .add_biases = !request.omit_biases};
  work.result_shape.assign(request.x_shape.begin(), request.x_shape.end());
  return absl::OkStatus();
}

}  // namespace

absl::Status Validate(const Request& request, const ModelStore& store, const Limits& limits, Work& work) {
  ABSL_ASSIGN_OR_RETURN(const ModelHandle model, store.Find(request.model.name));
  ABSL_RETURN_IF_ERROR(CheckPin("model", request.model.digest, model->name(), model->digest()));
  ABSL_RETURN_IF_ERROR(request.kind == RequestKind::kExpertFfn ? ValidateFfn(request, *model, limits, work)
                                                               : ValidateProduct(request, *model, limits, work));
  work.operation.precision = request.precision;
  work.operation.reproducible = request.reproducible;
  work.model_digest = model->digest();
  work.result_type = request.result_type;
  work.result_bytes = Count(work.result_shape, ElementBytes(request.result_type));
  if (work.result_bytes <= limits.max_reply_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the result, of shape ", ShapeText(work.result_shape),
                                                   ", would have ", work.result_bytes, " bytes; --max-reply-bytes is ",
                                                   limits.max_reply_bytes, ", so send fewer tokens at once"));
}

}  // namespace quern
