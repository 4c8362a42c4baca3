#include "client/load/workload.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <map>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/formats/synthetic.h"
#include "proto/tuning.h"

namespace quern::load {
namespace {

using client::WeightSource;

// Primes, so that the windows take every position and the pairs of them hardly repeat.
constexpr uint64_t kInputWindows = 127;
constexpr uint64_t kRoutingWindows = 8191;
constexpr uint64_t kRoutingStride = 2053;

constexpr uint32_t kCheckedRows = 512;

absl::StatusOr<std::vector<std::byte>> ReadAll(const WeightSource* weight) {
  if (weight == nullptr) return std::vector<std::byte>();
  std::vector<std::byte> bytes(weight->spec.FileBytes());
  ABSL_RETURN_IF_ERROR(weight->read(0, bytes));
  return bytes;
}

}  // namespace

std::vector<Target> TargetsOf(const client::ModelSource& model) {
  std::vector<Target> targets;
  std::map<std::string, const WeightSource*> by_name;
  for (const WeightSource& weight : model.weights) {
    if (weight.shape.size() > 3) continue;
    by_name[weight.name] = &weight;
    targets.push_back({weight.shape.size() == 3 ? kMulMatId : kMulMat, weight.name, &weight});
  }
  for (const WeightSource& down : model.weights) {
    const std::string_view suffix = down.shape.size() == 3 ? "_exps.weight" : ".weight";
    std::string_view layer = down.name;
    if (!absl::ConsumeSuffix(&layer, absl::StrCat(".ffn_down", suffix))) continue;
    const auto find = [&](std::string_view role) { return by_name[absl::StrCat(layer, ".ffn_", role, suffix)]; };
    const WeightSource* gate = find("gate");
    const WeightSource* up = find("gate_up") ? find("gate_up") : find("up");
    if (up == nullptr || up->spec.rows != (gate ? 1 : 2) * down.spec.columns) continue;
    targets.push_back({kFfn, std::string(layer), up, gate, &down});
  }
  return targets;
}

absl::StatusOr<Workload> Workload::Create(std::string model, Target target, const WorkloadOptions& options) {
  Workload workload;
  ABSL_ASSIGN_OR_RETURN(workload.weight_bytes_, ReadAll(target.weight));
  ABSL_ASSIGN_OR_RETURN(workload.gate_bytes_, ReadAll(target.gate));
  ABSL_ASSIGN_OR_RETURN(workload.down_bytes_, ReadAll(target.down));
  const WeightSpec& spec = target.weight->spec;
  workload.options_ = options;
  const uint32_t slots = workload.options_.slots = std::min(options.slots, spec.matrices);
  workload.inputs_ = RandomActivations((options.max_tokens + kInputWindows) * spec.columns, 1);
  if (target.routed()) {
    workload.ids_ = RandomIds(options.max_tokens + kRoutingWindows, slots, spec.matrices, options.skew, 2);
    workload.router_weights_ = RandomActivations(workload.ids_.size(), 3);
    for (float& weight : workload.router_weights_) weight = (0.5F + std::abs(weight)) / static_cast<float>(slots);
  }
  workload.model_ = std::move(model);
  workload.target_ = std::move(target);
  return workload;
}

WeightView Workload::View(const WeightSource& weight) const {
  return {weight.spec, &weight == target_.gate ? gate_bytes_ : &weight == target_.down ? down_bytes_ : weight_bytes_};
}

size_t Workload::ResultSize(uint32_t tokens) const {
  return size_t{tokens} * (target_.down ? target_.down->spec.rows : size_t{options_.slots} * target_.weight->spec.rows);
}

double Workload::error_bound() const {
  return target_.down ? FfnErrorBound(options_.precision) : ProductErrorBound(options_.precision);
}

std::span<const float> Workload::Input(Request request) const {
  const size_t columns = target_.weight->spec.columns;
  return std::span(inputs_).subspan(request.number % kInputWindows * columns, request.tokens * columns);
}

Routing Workload::RoutingOf(Request request) const {
  if (!target_.routed()) return {.tokens = request.tokens};
  const size_t first = request.number * kRoutingStride % kRoutingWindows * options_.slots;
  const size_t count = size_t{request.tokens} * options_.slots;
  return {.tokens = request.tokens,
          .slots = options_.slots,
          .ids = std::span(ids_).subspan(first, count),
          .router_weights = std::span(router_weights_).subspan(first, count)};
}

client::Call Workload::CallFor(Request request, std::span<float> result) const {
  const Routing routing = RoutingOf(request);
  client::Call call{.model = model_,
                    .x = {std::as_bytes(Input(request)), {request.tokens, target_.weight->spec.columns}},
                    .y = {std::as_writable_bytes(result)},
                    .precision = options_.precision};
  const client::Ids ids{routing.ids, {routing.tokens, routing.slots}};
  if (target_.down) {
    // Stating the activation spares the check from knowing each architecture's.
    call.operation = client::ExpertFfn{target_.name, target_.routed() ? std::optional(ids) : std::nullopt,
                                       routing.router_weights, Activation::kSwiglu};
  } else if (target_.routed()) {
    call.operation = client::MulMatId{target_.name, ids};
  } else {
    call.operation = client::MulMat{target_.name};
  }
  return call;
}

double Workload::TokenError(const Answer& answer, uint32_t token) const {
  const auto row = [&](auto rows) {
    const size_t width = rows.size() / answer.request.tokens;
    return rows.subspan(token * width, width);
  };
  Routing routing = RoutingOf(answer.request);
  routing.tokens = 1;
  routing.ids = row(routing.ids);
  routing.router_weights = row(routing.router_weights);
  const std::span<const float> input = row(Input(answer.request));
  if (!target_.down) {
    return ProductError(ReferenceProduct(View(*target_.weight), routing, input, kCheckedRows),
                        row(std::span(answer.result)));
  }
  const FfnView ffn{target_.gate ? std::optional(View(*target_.gate)) : std::nullopt, View(*target_.weight),
                    View(*target_.down), Activation::kSwiglu};
  return FfnError(ReferenceFfn(ffn, routing, input), row(std::span(answer.result)), target_.down->spec.rows);
}

double Workload::Error(std::span<const Answer> answers) const {
  if (answers.empty()) return INFINITY;
  const uint64_t tokens = answers[0].request.tokens;
  const uint64_t total = answers.size() * tokens;
  const uint64_t checks = std::min<uint64_t>(options_.checked_tokens, total);
  const uint64_t threads = std::clamp<uint64_t>(UsableCores(), 1, checks);
  std::vector<std::future<double>> shares;
  shares.reserve(threads);
  for (uint64_t thread = 0; thread < threads; ++thread) {
    shares.push_back(std::async(std::launch::async, [&, thread] {
      double worst = 0;
      for (uint64_t check = thread; check < checks; check += threads) {
        const uint64_t place = check * (total - 1) / std::max<uint64_t>(checks - 1, 1);
        worst = std::max(worst, TokenError(answers[place / tokens], place % tokens));
      }
      return worst;
    }));
  }
  double worst = 0;
  for (std::future<double>& share : shares) worst = std::max(worst, share.get());
  return worst;
}

}  // namespace quern::load
