// Shapes and routings, ordinary and odd, on every kernel.
#include <algorithm>
#include <random>

#include "absl/strings/str_format.h"
#include "tests/kernels/rig.h"

namespace quern {
namespace {

using enum WeightType;

class ShapeTest : public PathTest {};

TEST_P(ShapeTest, RaggedShapesAndRoutings) {
  const bool software = rig().engine().device().software;
  std::mt19937 random(7);
  const auto up_to = [&](uint32_t most) { return static_cast<uint32_t>(1 + random() % most); };
  for (int trial = 0; trial < (software ? 24 : 48); ++trial) {
    const TypeInfo& info = Info(std::array{kQ8_0, kQ4_K, kF32, kMXFP4}[trial / 2 % 4]);
    const uint32_t experts = trial % 3 == 0 ? 1 : up_to(12), inputs = up_to(2), slots = inputs * up_to(3);
    const uint32_t rows = up_to(software ? 150 : 3000), tokens = up_to(trial % 2 == 0 ? 12 : software ? 50 : 300);
    TestWeight weight = TestWeight::Random(
        {info.type, experts, rows, RoundUp(up_to(software ? 900 : 5000), info.block_elements)}, trial);
    if (trial % 5 == 0) weight.spec.scales = RandomActivations(experts, trial);
    Call call = experts == 1 ? Call::Dense(weight.spec, tokens, trial)
                             : Call::Routed(weight.spec, tokens, inputs, slots, trial);
    for (int32_t& id : call.ids) id = up_to(10) == 1 ? Routing::kPadding : id;
    EXPECT_LE(rig().Error(weight, call, precision(), 64), bound())
        << absl::StrFormat("%s [%d, %d, %d], %d tokens", info.name, experts, rows, weight.spec.columns, tokens);
  }
}

TEST_P(ShapeTest, EdgesOfTilesBetweenWeightsOfNans) {
  const TestWeight nans = TestWeight::Floats(kF32, 256, std::vector<float>(size_t{64} * 256, NAN));
  struct Case {
    WeightSpec spec;
    uint32_t tokens;
  };
  for (const auto& [spec, tokens] :
       {Case{{kQ4_0, 1, 576, 576}, 512}, {{kQ8_0, 1, 16, 1024}, 33}, {{kMXFP4, 1, 65, 2880}, 9}}) {
    const TestWeight weight = TestWeight::Random(spec);
    const Operation before = Plain(nans), operation = Plain(weight), after = Plain(nans);
    // This leaves NaNs in the scratch memory too.
    rig().Run(after, {.tokens = 64, .x = std::vector<float>(size_t{64} * 256, NAN)});
    const Call call = Call::Dense(spec, tokens);
    EXPECT_LE(ProductError(ReferenceProduct(weight.view(), call.routing(), call.x), rig().Run(operation, call)),
              bound());
  }
}

TEST_P(ShapeTest, AnIdMayRepeatWithinAToken) {
  const Operation operation = Plain(TestWeight::Uniform(8, 64, 256, [](uint32_t expert) { return expert + 1; }));
  for (const uint32_t tokens : {1, 16, 256}) {
    Call call{.tokens = tokens, .inputs_per_token = 4, .slots = 4};
    for (uint32_t slot = 0; slot < 4 * tokens; ++slot) {
      call.ids.push_back(slot % 4 == 1 ? 2 : 5);
      call.x.insert(call.x.end(), 256, static_cast<float>(slot % 4 + 1));
    }
    const std::vector<float> y = rig().Run(operation, call);
    for (size_t i = 0; i < y.size(); ++i) ASSERT_FLOAT_EQ(y[i], (std::array{1536, 1536, 4608, 6144}[i / 64 % 4]));
  }
}

TEST_P(ShapeTest, PaddingAloneGivesZerosAndNoTokensGiveNothing) {
  const TestWeight weight = TestWeight::Random({kQ8_0, 4, 20, 64});
  Call padding = Call::Routed(weight.spec, 3, 1, 2);
  std::ranges::fill(padding.ids, Routing::kPadding);
  const auto results = rig().RunAll(Plain(weight), {Call{}, padding});
  EXPECT_TRUE(results[0].empty());
  EXPECT_EQ(results[1], std::vector<float>(size_t{3} * 2 * 20));
}

TEST_P(ShapeTest, TensOfThousandsOfRoutedRowsOnOneExpertOrMany) {
  const TestWeight weight = TestWeight::Random({kQ8_0, 300, 16, 32});
  Call call = Call::Routed(weight.spec, 5000, 1, 4);
  EXPECT_LE(rig().Error(weight, call, precision()), bound());
  std::ranges::fill(call.ids, 299);
  EXPECT_LE(rig().Error(weight, call, precision()), bound());
}

TEST_P(ShapeTest, VeryLongAndVeryWide) {
  const uint32_t limit = rig().engine().device().software ? 4 : 1;
  for (const WeightSpec& spec :
       {WeightSpec{kQ8_0, 1, 16, kMaxColumns / limit}, {kQ8_0, 1, kMaxRows / limit / limit / limit, 32}}) {
    EXPECT_LE(rig().Error(TestWeight::Random(spec), Call::Dense(spec, 4), precision(), 4096), bound());
  }
}

TEST_P(ShapeTest, MergedCallsEachGetTheirOwnRows) {
  const TestWeight weight = TestWeight::Random({kQ8_0, 5, 67, 96});
  const std::vector<Call> calls = {Call::Routed(weight.spec, 3, 1, 2, 1), Call::Routed(weight.spec, 9, 4, 4, 2),
                                   Call::Dense(weight.spec, 2, 3), Call::Routed(weight.spec, 1, 2, 6, 4)};
  const auto results = rig().RunAll(Plain(weight), calls);
  for (size_t i = 0; i < calls.size(); ++i) {
    EXPECT_LE(ProductError(ReferenceProduct(weight.view(), calls[i].routing(), calls[i].x), results[i]), bound());
  }
}

QUERN_FOR_EACH_PATH(ShapeTest);

}  // namespace
}  // namespace quern
