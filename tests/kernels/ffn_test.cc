// The fused FFN on every kernel.
#include "tests/kernels/rig.h"

namespace quern {
namespace {

using enum WeightType;

TestWeight WithBias(const WeightSpec& spec, uint64_t seed) {
  TestWeight weight = TestWeight::Random(spec, seed);
  weight.spec.bias = RandomActivations(size_t{spec.matrices} * spec.rows, seed);
  return weight;
}

Call Weighted(const WeightSpec& up, uint32_t tokens, uint32_t slots) {
  Call call = Call::Routed(up, tokens, 1, slots, tokens);
  call.router_weights = RandomActivations(call.ids.size(), 9);
  return call;
}

class FfnTest : public PathTest {
 protected:
  void Check(const TestWeight* gate, const TestWeight& up, const TestWeight& down, Activation activation,
             const std::vector<Call>& calls) {
    const Operation operation{.weight = rig().Load(up),
                              .gate = gate ? rig().Load(*gate) : nullptr,
                              .down = rig().Load(down),
                              .activation = activation,
                              .precision = precision()};
    const FfnView ffn{gate ? std::optional(gate->view()) : std::nullopt, up.view(), down.view(), activation};
    const auto results = rig().RunAll(operation, calls);
    for (size_t i = 0; i < calls.size(); ++i) {
      EXPECT_LE(FfnError(ReferenceFfn(ffn, calls[i].routing(), calls[i].x), results[i], down.spec.rows),
                FfnErrorBound(precision()))
          << "activation " << static_cast<int>(activation) << ", call " << i;
    }
  }
};

TEST_P(FfnTest, EveryActivationWithBiasesAndATypeForEachTensor) {
  const TestWeight gate = WithBias({kF32, 4, 96, 256}, 1), up = WithBias({kQ4_K, 4, 96, 256}, 2);
  const TestWeight down = WithBias({kQ8_0, 4, 256, 96}, 3);
  using enum Activation;
  for (const Activation activation : {kSwiglu, kGeglu, kGegluErf, kGegluQuick, kReglu, kSwigluOai}) {
    Call call = Weighted(up.spec, 9, 2);
    for (float& value : call.x) value *= 4;  // Some values pass gpt-oss's limit.
    Check(&gate, up, down, activation, {call});
  }
}

TEST_P(FfnTest, MergedGateAndUpOfAnOddWidth) {
  const TestWeight merged = WithBias({kQ8_0, 3, 2 * 45, 64}, 1), down = TestWeight::Random({kF32, 3, 64, 45});
  Check(nullptr, merged, down, Activation::kSwiglu, {Weighted(merged.spec, 20, 3)});
}

TEST_P(FfnTest, CallsWithPaddingAndDifferentSlotCountsMerge) {
  const TestWeight merged = TestWeight::Random({kQ8_0, 6, 128, 64}), down = WithBias({kQ8_0, 6, 64, 64}, 2);
  Call padded = Weighted(merged.spec, 3, 2);
  padded.ids[0] = padded.ids[2] = padded.ids[3] = Routing::kPadding;
  Check(nullptr, merged, down, Activation::kGeglu, {padded, Weighted(merged.spec, 1, 2), Weighted(merged.spec, 4, 5)});
}

TEST_P(FfnTest, DenseWithIntermediatesBeyondAHalfFloat) {
  const TestWeight gate = TestWeight::Random({kQ8_0, 1, 128, 64}, 1), up = TestWeight::Random({kQ8_0, 1, 128, 64}, 2);
  Call call = Call::Dense(up.spec, 3);
  for (size_t k = 0; k < 64; ++k) call.x[k] *= 1e6F, call.x[64 + k] *= 1e-6F;
  Check(&gate, up, TestWeight::Random({kQ8_0, 1, 64, 128}, 3), Activation::kSwiglu, {call});
}

QUERN_FOR_EACH_PATH(FfnTest);

}  // namespace
}  // namespace quern
