#include "bench/calls/rpc_ffn.h"

#include <array>
#include <chrono>
#include <vector>

#include "absl/status/status_macros.h"

namespace quern::bench {
namespace {

using Clock = std::chrono::steady_clock;

ggml_context_ptr NewContext() {
  return ggml_context_ptr(ggml_init({.mem_size = 1 << 20, .mem_buffer = nullptr, .no_alloc = true}));
}

template <typename T>
void Set(ggml_tensor* tensor, std::span<const T> values) {
  ggml_backend_tensor_set(tensor, values.data(), 0, values.size_bytes());
}

ggml_tensor* SumOverSlots(ggml_context* context, ggml_cgraph* graph, ggml_tensor* slots) {
  // All views come before all additions, which lets a back end fuse the latter.
  std::vector<ggml_tensor*> views(slots->ne[1]);
  for (size_t slot = 0; slot < views.size(); ++slot) {
    views[slot] = ggml_view_2d(context, slots, slots->ne[0], slots->ne[2], slots->nb[2], slot * slots->nb[1]);
    ggml_build_forward_expand(graph, views[slot]);
  }
  ggml_tensor* sum = views[0];
  for (ggml_tensor* view : std::span(views).subspan(1)) sum = ggml_add(context, sum, view);
  return sum;
}

}  // namespace

absl::StatusOr<RpcFfn> RpcFfn::Create(ggml_backend_t remote, ggml_backend_t cpu, const load::Workload& workload) {
  const load::Target& target = workload.target();
  if (!target.routed() || target.gate == nullptr)
    return absl::InvalidArgumentError("expected gate, up and down experts");
  RpcFfn ffn;
  ffn.remote_ = remote;
  ffn.cpu_ = cpu;
  ffn.workload_ = &workload;
  ffn.context_ = NewContext();
  const auto declare = [&](const WeightSpec& spec) {
    return ggml_new_tensor_3d(ffn.context_.get(), static_cast<ggml_type>(spec.type), spec.columns, spec.rows,
                              spec.matrices);
  };
  ffn.gate_ = declare(target.gate->spec);
  ffn.up_ = declare(target.weight->spec);
  ffn.down_ = declare(target.down->spec);
  ffn.buffer_.reset(ggml_backend_alloc_ctx_tensors(ffn.context_.get(), remote));
  if (!ffn.buffer_) return absl::ResourceExhaustedError("ggml has no room for the weights");
  ggml_backend_buffer_set_usage(ffn.buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  Set(ffn.gate_, workload.View(*target.gate).bytes);
  Set(ffn.up_, workload.View(*target.weight).bytes);
  Set(ffn.down_, workload.View(*target.down).bytes);
  return ffn;
}

absl::StatusOr<load::Measurement> RpcFfn::Measure(uint32_t tokens, double warmup_seconds, double seconds) const {
  load::Answer answer{{0, tokens}, std::vector<float>(workload_->ResultSize(tokens))};
  const uint32_t slots = workload_->RoutingOf(answer.request).slots;

  // The inputs live on the server, so that the scheduler adds no copy of them.
  const ggml_context_ptr owner = NewContext();
  ggml_context* context = owner.get();
  ggml_tensor* x = ggml_new_tensor_3d(context, GGML_TYPE_F32, up_->ne[0], 1, tokens);
  ggml_tensor* ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, slots, tokens);
  ggml_tensor* router_weights = ggml_new_tensor_3d(context, GGML_TYPE_F32, 1, slots, tokens);
  const ggml_backend_buffer_ptr inputs(ggml_backend_alloc_ctx_tensors(context, remote_));

  ggml_cgraph* graph = ggml_new_graph(context);
  ggml_tensor* hidden =
      ggml_swiglu_split(context, ggml_mul_mat_id(context, gate_, x, ids), ggml_mul_mat_id(context, up_, x, ids));
  ggml_tensor* y =
      SumOverSlots(context, graph, ggml_mul(context, ggml_mul_mat_id(context, down_, hidden, ids), router_weights));
  ggml_set_output(y);
  ggml_build_forward_expand(graph, y);

  // Only a graph that went through the scheduler is kept by the server, instead of being sent with each call.
  std::array back_ends = {remote_, cpu_};
  const ggml_backend_sched_ptr scheduler(
      ggml_backend_sched_new(back_ends.data(), nullptr, back_ends.size(), GGML_DEFAULT_GRAPH_SIZE, false, true));
  if (!inputs || !ggml_backend_sched_alloc_graph(scheduler.get(), graph)) {
    return absl::ResourceExhaustedError("ggml has no room for the graph");
  }
  if (ggml_backend_sched_get_n_splits(scheduler.get()) != 1 ||
      ggml_backend_sched_get_tensor_backend(scheduler.get(), y) != remote_) {
    return absl::InternalError("ggml kept part of the graph on this side");
  }

  load::Measurement run{
      .operation = std::string(load::kFfn), .target = workload_->target().name, .tokens = tokens, .clients = 1};
  const auto call_for = [&](double duration) -> absl::Status {
    run.microseconds.clear();
    const Clock::time_point begin = Clock::now();
    do {
      ++answer.request.number;
      const Routing routing = workload_->RoutingOf(answer.request);
      const Clock::time_point start = Clock::now();
      Set(x, workload_->Input(answer.request));
      Set(ids, routing.ids);
      Set(router_weights, routing.router_weights);
      if (ggml_backend_sched_graph_compute(scheduler.get(), graph) != GGML_STATUS_SUCCESS) {
        return absl::InternalError("ggml failed to compute the graph");
      }
      ggml_backend_tensor_get(y, answer.result.data(), 0, ggml_nbytes(y));
      run.microseconds.push_back(std::chrono::duration<float, std::micro>(Clock::now() - start).count());
      run.seconds = std::chrono::duration<double>(Clock::now() - begin).count();
    } while (run.seconds < duration);
    return absl::OkStatus();
  };
  // The first call may compile pipelines for seconds, during which the GPU slows down again.
  for (const double duration : {0.0, warmup_seconds, seconds}) ABSL_RETURN_IF_ERROR(call_for(duration));

  run.batch_requests = run.microseconds.size();
  run.error = workload_->Error(std::span(&answer, 1));
  // This only shows that ggml computed the same function. It promises no bound, and its worst token reaches 5e-2.
  run.error_bound = 0.2;
  return run;
}

}  // namespace quern::bench
