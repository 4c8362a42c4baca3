#include "kernels/engine/passes.h"

#include <algorithm>
#include <bit>

#include "absl/status/status_macros.h"

namespace quern {

// The structs of this file mirror the shaders' push constants and tables.
struct Passes::InputsJob {
  enum class Source : uint32_t { kFloats, kHost, kGlu };

  gpu::Address floats, host_rows, gate, up, derived, ranges;
  Source source;
  uint32_t form, activation, first, columns, stride, steps, glu_stride;
};

struct Passes::ProductJob {
  gpu::Address x, token_ranges, y, partials, arrivals, runs, routes, table, matrix;
  float scale;
  uint32_t first, count, routed_tokens, x_stride, y_stride, row_tiles, steps, steps_per_part, log2_teams_k, add_bias;
};

namespace {

struct Run {
  gpu::Address matrix;
  float scale;
  uint32_t first, count;
};

struct OutputsJob {
  gpu::Address results, host_rows, weights;
  uint32_t first, columns, stride, terms;
};

// The runs of each launch, as Plan describes them.
std::vector<std::vector<Group>> CutIntoRuns(const Plan& plan, const Grouping& grouping) {
  std::vector<std::vector<Group>> runs(plan.launches.size());
  const uint32_t widest = plan.launches.back().width();
  for (const Group& group : grouping.groups) {
    for (uint32_t done = 0; done < group.count; done += widest) {
      const uint32_t count = std::min(widest, group.count - done);
      const auto* launch = std::ranges::lower_bound(plan.launches, count, {}, &Launch::width);
      runs[launch - plan.launches.begin()].push_back({group.matrix, group.first + done, count});
    }
  }
  return runs;
}

}  // namespace

uint64_t Passes::InputBytes(uint32_t columns) { return uint64_t{RoundUp(columns, kStepColumns)} * (4 + 2 + 2) + 8; }

absl::StatusOr<Inputs> Passes::FromHost(const std::vector<HostRow>& rows, uint32_t columns, Form form) {
  ABSL_ASSIGN_OR_RETURN(const gpu::Address table, recorder_.Table(rows));
  return Prepare(Phase::kInputs, {.host_rows = table, .source = InputsJob::Source::kHost},
                 FloatRows::ForInputs(rows.size(), columns), form);
}

absl::StatusOr<Inputs> Passes::FromFloats(Phase phase, const FloatRows& floats, Form form) {
  if (form == Form::kFloats) return Inputs{floats};
  return Prepare(phase, {.source = InputsJob::Source::kFloats}, floats, form);
}

absl::StatusOr<Inputs> Passes::FromGlu(const FloatRows& gate, const FloatRows& up, Activation activation, Form form) {
  const InputsJob job{.gate = gate.address,
                      .up = up.address,
                      .source = InputsJob::Source::kGlu,
                      .activation = static_cast<uint32_t>(activation),
                      .glu_stride = up.stride};
  return Prepare(Phase::kGlu, job, FloatRows::ForInputs(up.count, up.columns), form);
}

absl::StatusOr<Inputs> Passes::Prepare(Phase phase, InputsJob job, FloatRows floats, Form form) {
  if (floats.address == 0) {
    ABSL_ASSIGN_OR_RETURN(floats.address, recorder_.Scratch(floats.bytes()));
  }
  job.floats = floats.address, job.columns = floats.columns, job.stride = floats.stride;
  job.steps = CeilDiv(floats.columns, kStepColumns), job.form = static_cast<uint32_t>(form);
  if (form != Form::kFloats) {
    ABSL_ASSIGN_OR_RETURN(job.derived,
                          recorder_.Scratch(uint64_t{RoundUp(floats.count, 8)} * job.steps * kStepColumns * 2));
    ABSL_ASSIGN_OR_RETURN(job.ranges, recorder_.Scratch(floats.count * sizeof(float)));
  }
  const bool long_rows = floats.columns > 8 * pipelines_.inputs(false).invocations;
  const Pass& pass = pipelines_.inputs(long_rows && floats.count <= 2 * facts_.multiprocessors);
  for (job.first = 0; job.first < floats.count; job.first += facts_.max_grid) {
    recorder_.Dispatch(phase, *pass.pipeline, job, {std::min(facts_.max_grid, floats.count - job.first), 1, 1});
  }
  return Inputs{floats, job.derived, job.ranges};
}

absl::StatusOr<FloatRows> Passes::NewResults(uint32_t count, uint32_t columns) {
  FloatRows results = FloatRows::ForResults(count, columns);
  ABSL_ASSIGN_OR_RETURN(results.address, recorder_.Scratch(results.bytes()));
  return results;
}

absl::Status Passes::Multiply(Phase phase, const ResidentWeight& weight, const Plan& plan, const Routes& routes,
                              const Inputs& inputs, const FloatRows& results, bool add_bias) {
  if (plan.launches.empty()) return absl::OkStatus();
  const WeightSpec& spec = weight.spec();
  const uint32_t splits = std::ranges::max(plan.launches, {}, &Launch::splits).splits;
  gpu::Address partials = 0;
  if (splits > 1) {
    ABSL_ASSIGN_OR_RETURN(partials, recorder_.Scratch(uint64_t{splits} * routes.grouping.routed * results.stride * 4));
  }
  const std::vector<std::vector<Group>> runs = CutIntoRuns(plan, routes.grouping);

  // The widest first: its workgroups take longest, and narrow ones then fill the gaps.
  for (size_t i = runs.size(); i-- > 0;) {
    const Launch& launch = plan.launches[i];
    for (const Band& band : weight.bands()) {
      const uint64_t band_offset = uint64_t{band.first_row_tile} * kTileRows * sizeof(float);
      const ProductJob job{.x = launch.variant.form() == Form::kFloats ? inputs.floats.address : inputs.derived,
                           .token_ranges = inputs.ranges,
                           .y = results.address + band_offset,
                           .partials = partials + band_offset,
                           .routes = routes.table,
                           .table = pipelines_.Table(spec.type),
                           .routed_tokens = routes.grouping.routed,
                           .x_stride = inputs.floats.stride,
                           .y_stride = results.stride,
                           .row_tiles = band.row_tiles,
                           .steps = CeilDiv(spec.columns, kStepColumns),
                           .steps_per_part = CeilDiv(CeilDiv(spec.columns, kStepColumns), launch.splits),
                           .log2_teams_k = static_cast<uint32_t>(std::countr_zero(launch.teams_k)),
                           .add_bias = add_bias && !spec.bias.empty()};
      for (std::span left = runs[i]; !left.empty();) {
        const std::span some = left.first(std::min<size_t>(left.size(), facts_.max_grid));
        ABSL_RETURN_IF_ERROR(Dispatch(phase, weight, band, launch, some, job));
        left = left.subspan(some.size());
      }
    }
  }
  return absl::OkStatus();
}

absl::Status Passes::Dispatch(Phase phase, const ResidentWeight& weight, const Band& band, const Launch& launch,
                              std::span<const Group> runs, ProductJob job) {
  const std::vector<float>& scales = weight.spec().scales;
  const auto describe = [&](const Group& run) {
    return Run{band.AddressOf(run.matrix), scales.empty() ? 1 : scales[run.matrix], run.first, run.count};
  };
  if (job.routes == 0) {
    const Run first = describe(runs.front());
    job.matrix = first.matrix, job.scale = first.scale;
    job.first = first.first, job.count = runs.back().first + runs.back().count - first.first;
  } else {
    std::vector<Run> table(runs.size());
    std::ranges::transform(runs, table.begin(), describe);
    ABSL_ASSIGN_OR_RETURN(job.runs, recorder_.Table(table));
  }
  const gpu::Grid grid = {CeilDiv(band.row_tiles, launch.row_tiles()), static_cast<uint32_t>(runs.size()),
                          launch.splits};
  if (launch.splits > 1) {
    ABSL_ASSIGN_OR_RETURN(job.arrivals, recorder_.Table(std::vector<uint32_t>(size_t{grid[0]} * grid[1])));
  }
  recorder_.Dispatch(phase, pipelines_.Product(weight.layout(), launch.variant), job, grid);
  return absl::OkStatus();
}

absl::Status Passes::ToHost(const FloatRows& results, const std::vector<Term>& terms,
                            const std::vector<HostRow>& rows) {
  const auto count = static_cast<uint32_t>(rows.size());
  OutputsJob job{
      .results = results.address, .columns = results.columns, .stride = results.stride, .terms = results.count / count};
  ABSL_ASSIGN_OR_RETURN(job.host_rows, recorder_.Table(rows));
  ABSL_ASSIGN_OR_RETURN(job.weights, recorder_.Table(terms));
  const Pass& pass = pipelines_.outputs();
  for (job.first = 0; job.first < count; job.first += facts_.max_grid) {
    recorder_.Dispatch(
        Phase::kOutputs, *pass.pipeline, job,
        {CeilDiv(results.columns, 4 * pass.invocations), std::min(facts_.max_grid, count - job.first), 1});
  }
  return absl::OkStatus();
}

}  // namespace quern
