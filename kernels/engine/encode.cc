#include "kernels/engine/encode.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/engine/host_memory.h"
#include "kernels/engine/passes.h"

namespace quern {
namespace {

// Tokens that go through the passes together.
struct Round {
  std::vector<Routing> routings;
  std::vector<HostRow> inputs;
  std::vector<HostRow> outputs;
  uint64_t scratch_bytes = 0;
};

uint64_t ScratchPerToken(const Operation& operation, const Routing& routing) {
  const WeightSpec& first = operation.weight->spec();
  uint64_t per_slot = FloatRows::ForResults(operation.gate ? 2 : 1, first.rows).bytes();
  if (operation.down) {
    const WeightSpec& down = operation.down->spec();
    per_slot += Passes::InputBytes(down.columns) + FloatRows::ForResults(1, down.rows).bytes();
  }
  return routing.inputs_per_token * Passes::InputBytes(first.columns) + routing.slots * per_slot;
}

void AddRows(const HostTensor& tensor, uint64_t first, uint64_t count, uint32_t columns, std::vector<HostRow>& rows) {
  const gpu::Address start = AddressedBuffer::AddressOf(tensor);
  for (uint64_t row = first; row < first + count; ++row) {
    rows.push_back({start + row * columns * ElementBytes(tensor.type), static_cast<uint64_t>(tensor.type)});
  }
}

void AddTokens(const Operation& operation, const Share& share, uint64_t first, uint64_t count, Round& round) {
  const Routing& routing = round.routings.emplace_back(share.routing.Slice(first, count));
  const uint32_t inputs = routing.inputs_per_token, outputs = operation.down ? 1 : routing.slots;
  AddRows(share.input, first * inputs, count * inputs, operation.weight->spec().columns, round.inputs);
  AddRows(share.output, first * outputs, count * outputs, operation.result_columns(), round.outputs);
  round.scratch_bytes += count * ScratchPerToken(operation, routing);
}

std::vector<Term> TermsOf(const Round& round, bool weighted) {
  std::vector<Term> terms;
  for (const Routing& routing : round.routings) {
    for (uint32_t token = 0; token < routing.tokens; ++token) {
      for (uint32_t slot = 0; slot < routing.slots; ++slot) {
        terms.push_back({weighted ? routing.RouterWeight(token, slot) : 1,
                         routing.Matrix(token, slot) == Routing::kPadding ? 0.0F : 1.0F});
      }
    }
  }
  return terms;
}

class RoundEncoder {
 public:
  RoundEncoder(const Operation& operation, const Round& round, Passes passes, Recorder& recorder)
      : operation_(operation),
        round_(round),
        passes_(passes),
        recorder_(recorder),
        grouping_(GroupByMatrix(round.routings, operation.weight->spec().matrices)),
        census_(grouping_) {}

  absl::Status Encode() {
    const bool is_ffn = operation_.down != nullptr;
    const Plan plan = PlanFor(*operation_.weight);
    ABSL_ASSIGN_OR_RETURN(routes_, recorder_.Table(grouping_.routes));
    ABSL_ASSIGN_OR_RETURN(const Inputs inputs,
                          passes_.FromHost(round_.inputs, operation_.weight->spec().columns, plan.form()));
    ABSL_ASSIGN_OR_RETURN(FloatRows results, Multiply(Phase::kProduct, *operation_.weight, plan, inputs));
    if (is_ffn) {
      ABSL_ASSIGN_OR_RETURN(results, FinishFfn(inputs, plan, results));
    }
    const bool plain = !is_ffn && grouping_.routed == grouping_.outputs;
    return passes_.ToHost(results, plain ? std::vector<Term>() : TermsOf(round_, is_ffn), round_.outputs);
  }

 private:
  Plan PlanFor(const Weight& weight) const {
    return ResidentWeight::Of(weight).PlanFor({census_, operation_.precision, operation_.reproducible});
  }

  absl::StatusOr<FloatRows> Multiply(Phase phase, const Weight& weight, const Plan& plan, const Inputs& inputs) {
    ABSL_ASSIGN_OR_RETURN(const FloatRows results, passes_.NewResults(grouping_.outputs, weight.spec().rows));
    ABSL_RETURN_IF_ERROR(passes_.Multiply(phase, ResidentWeight::Of(weight), plan, {grouping_, routes_}, inputs,
                                          results, operation_.down && operation_.add_biases));
    return results;
  }

  absl::StatusOr<FloatRows> FinishFfn(Inputs inputs, const Plan& up_plan, FloatRows up) {
    FloatRows gate = up;
    if (operation_.gate) {
      // Gate and up have one shape, and planning takes microseconds.
      const Plan& plan =
          operation_.gate->spec().type == operation_.weight->spec().type ? up_plan : PlanFor(*operation_.gate);
      if (plan.form() != up_plan.form()) {
        ABSL_ASSIGN_OR_RETURN(inputs, passes_.FromFloats(Phase::kSecondForm, inputs.floats, plan.form()));
      }
      ABSL_ASSIGN_OR_RETURN(gate, Multiply(Phase::kProduct, *operation_.gate, plan, inputs));
    } else {
      up.columns /= 2;
      up.address += up.columns * sizeof(float);
    }

    // From here on each slot has an input of its own.
    for (Route& route : grouping_.routes) route.input = route.output;
    ABSL_ASSIGN_OR_RETURN(routes_, recorder_.Table(grouping_.routes));
    const Plan plan = PlanFor(*operation_.down);
    ABSL_ASSIGN_OR_RETURN(const Inputs hidden, passes_.FromGlu(gate, up, operation_.activation, plan.form()));
    return Multiply(Phase::kDownProduct, *operation_.down, plan, hidden);
  }

  const Operation& operation_;
  const Round& round_;
  Passes passes_;
  Recorder& recorder_;
  Grouping grouping_;
  Census census_;
  gpu::Address routes_ = 0;
};

}  // namespace

absl::Status Encode(const Product& product, const DeviceFacts& facts, const Pipelines& pipelines, Recorder& recorder) {
  const Operation& operation = product.operation;
  // The rest is for partial sums, which only products too small to fill the GPU have.
  const uint64_t reserve = recorder.scratch_capacity() / 4, budget = recorder.scratch_capacity() - reserve;
  Round round;
  const auto finish_round = [&] {
    if (round.routings.empty()) return absl::OkStatus();
    if (round.scratch_bytes + reserve > recorder.scratch_left()) recorder.Flush();
    const Round finished = std::exchange(round, {});
    return RoundEncoder(operation, finished, Passes(facts, pipelines, recorder), recorder).Encode();
  };

  for (const Share& share : product.shares) {
    const uint64_t per_token = ScratchPerToken(operation, share.routing);
    for (uint64_t done = 0; done < share.routing.tokens;) {
      // An FFN's sum has the same number of terms throughout a round.
      const bool other_terms =
          operation.down && !round.routings.empty() && round.routings[0].slots != share.routing.slots;
      if (other_terms || round.scratch_bytes + per_token > budget) {
        ABSL_RETURN_IF_ERROR(finish_round());
      }
      const uint64_t count =
          std::clamp<uint64_t>((budget - round.scratch_bytes) / per_token, 1, share.routing.tokens - done);
      AddTokens(operation, share, done, count, round);
      done += count;
    }
  }
  return finish_round();
}

}  // namespace quern
