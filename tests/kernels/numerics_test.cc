// The numerical contract where it is hardest to keep, on every kernel.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/kernels/rig.h"

namespace quern {
namespace {

using enum WeightType;
using testing::Each;
using testing::FloatEq;

constexpr std::array<uint32_t, 4> kTokenCounts = {1, 8, 9, 64};

// Gives each row a power of ten of its own, from 10^-most to 10^most.
void SpreadMagnitudes(std::span<float> values, size_t columns, int most) {
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] *= std::pow(10.0F, static_cast<float>(static_cast<int>(i / columns * 7 % (2 * most + 1)) - most));
  }
}

void SetHalf(TestWeight& weight, size_t offset, uint16_t bits) { std::memcpy(&weight.bytes[offset], &bits, 2); }

class NumericsTest : public PathTest {};

TEST_P(NumericsTest, SumsBeyondAHalfFloat) {
  const Operation operation = Plain(TestWeight::Uniform(2, 64, 4096, [](uint32_t) { return 1; }));
  for (const uint32_t tokens : kTokenCounts) {
    Call call{.tokens = tokens, .x = std::vector<float>(size_t{tokens} * 4096, 32)};
    EXPECT_THAT(rig().Run(operation, call), Each(FloatEq(131072)));
    call.ids.assign(tokens, 1);
    EXPECT_THAT(rig().Run(operation, call), Each(FloatEq(131072)));
  }
}

TEST_P(NumericsTest, TinyAndHugeRowsAndTokensSideBySide) {
  std::vector<float> values = RandomActivations(size_t{64} * 256, 3);
  SpreadMagnitudes(values, 256, 12);
  TestWeight powers = TestWeight::Random({kMXFP4, 1, 64, 256}), halves = TestWeight::Random({kQ8_0, 1, 64, 256});
  for (size_t block = 0; block < size_t{64} * 8; ++block) {
    powers.bytes[17 * block] = static_cast<std::byte>(88 + block / 8 * 7 % 80 + block % 3);
    SetHalf(halves, 34 * block, block / 8 * 503 + block % 8 + 1);  // From subnormal to near the largest.
  }
  for (const TestWeight& weight :
       {TestWeight::Floats(kF32, 256, values), TestWeight::Floats(kBF16, 256, values), powers, halves}) {
    for (const uint32_t tokens : kTokenCounts) {
      Call call = Call::Dense(weight.spec, tokens);
      SpreadMagnitudes(call.x, 256, 12);
      EXPECT_LE(rig().Error(weight, call, precision()), bound()) << Info(weight.spec.type).name << ", " << tokens;
    }
  }
}

TEST_P(NumericsTest, OperandsAndResultsNearTheEndsOfF32) {
  for (const auto& [weights, tokens] : {std::pair(1e-33F, 1e33F), {1e33F, 1e-33F}, {1e-16F, 1e-15F}, {1e18F, 1e18F}}) {
    std::vector<float> values = RandomActivations(size_t{64} * 256, 3);
    Call call = Call::Dense({.columns = 256}, 3);
    for (float& value : values) value *= weights;
    for (float& value : call.x) value *= tokens;
    EXPECT_LE(rig().Error(TestWeight::Floats(kF32, 256, values), call, precision()), bound()) << weights;
  }
}

TEST_P(NumericsTest, ATokenThatGrowsOrShrinksAlongK) {
  const TestWeight weight = TestWeight::Random({kQ8_0, 1, 64, 8192});
  for (const uint32_t tokens : {1, 2, 4, 9}) {
    Call call = Call::Dense(weight.spec, tokens);
    for (size_t i = 0; i < call.x.size(); ++i)
      call.x[i] *= std::exp2(static_cast<float>(i % 8192) / (i / 8192 % 2 == 0 ? 200 : -200));
    EXPECT_LE(rig().Error(weight, call, precision()), bound());
  }
}

// One outlier puts the offset far from zero, and all other weights are the difference of two large numbers.
TEST_P(NumericsTest, OffsetsThatCancel) {
  TestWeight weight{{kQ4_1, 1, 256, 32}, std::vector<std::byte>(size_t{256} * 20, std::byte{0xFF})};
  for (size_t row = 0; row < 256; ++row) {
    const auto scale = static_cast<uint16_t>(0x3C40 + row);
    SetHalf(weight, 20 * row, scale);
    SetHalf(weight, 20 * row + 2, FloatToHalf(-15.01F * HalfToFloat(scale)));
    weight.bytes[20 * row + 4] = std::byte{0xF0};
  }
  EXPECT_LE(rig().Error(weight, Call::Dense(weight.spec, 64), precision()), bound());
}

TEST_P(NumericsTest, ZerosUnderAHugeScaleHideNothing) {
  TestWeight powers = TestWeight::Random({kMXFP4, 1, 64, 256}), halves = TestWeight::Random({kQ8_0, 1, 64, 256});
  for (size_t row = 0; row < 64; ++row) {
    std::fill_n(&powers.bytes[row * powers.spec.RowBytes()], 17, std::byte{0});
    powers.bytes[row * powers.spec.RowBytes()] = std::byte{250};
    const size_t start = row * halves.spec.RowBytes();
    for (size_t block = 0; block < 8; ++block) SetHalf(halves, start + 34 * block, block == 0 ? 0x7BFF : 100 + row);
    std::fill_n(&halves.bytes[start + 2], 32, std::byte{0});
  }
  for (const TestWeight& weight : {powers, halves}) {
    EXPECT_LE(rig().Error(weight, Call::Dense(weight.spec, 9), precision()), bound()) << Info(weight.spec.type).name;
  }
}

TEST_P(NumericsTest, NothingLeaksBetweenTokensOrBatches) {
  const Operation operation = Plain(TestWeight::Uniform(1, 64, 256, [](uint32_t) { return 1; }));
  float value = 0;
  for (const uint32_t tokens : {10, 2, 10}) {
    Call call{.tokens = tokens};
    for (uint32_t token = 0; token < tokens; ++token) call.x.insert(call.x.end(), 256, ++value);
    const std::vector<float> y = rig().Run(operation, call);
    for (size_t i = 0; i < y.size(); ++i) ASSERT_FLOAT_EQ(y[i], 256 * call.x[i / 64 * 256]);
  }
  for (const uint32_t tokens : kTokenCounts) {
    const Call ones{.tokens = tokens, .x = std::vector<float>(size_t{tokens} * 256, 1)};
    Call poisoned{.tokens = 2, .x = std::vector<float>(512, 1)};
    poisoned.x[3] = NAN, poisoned.x[300] = INFINITY;
    const auto together = rig().RunAll(operation, {poisoned, ones});
    EXPECT_TRUE(std::ranges::none_of(together[0], [](float y) { return std::isfinite(y); }));
    EXPECT_THAT(together[1], Each(FloatEq(256)));
    EXPECT_THAT(rig().Run(operation, ones), Each(FloatEq(256)));
  }
}

TEST_P(NumericsTest, ReproducibleBitsDoNotDependOnTheBatch) {
  const bool software = rig().engine().device().software;
  const TestWeight weight = TestWeight::Random({kQ4_K, 1, software ? 48U : 512U, 4096});
  Operation operation = Plain(weight);
  const Call token = Call::Dense(weight.spec, 1), crowd = Call::Dense(weight.spec, 40);
  EXPECT_EQ(rig().Run(operation, crowd), rig().Run(operation, crowd));

  operation.reproducible = true;
  const std::vector<float> alone = rig().Run(operation, token);
  EXPECT_LE(ProductError(ReferenceProduct(weight.view(), token.routing(), token.x), alone), bound());
  for (const uint32_t others : {1, 7, 8, 63, 511}) {
    const uint32_t before = others * 2 / 3;
    const auto results = rig().RunAll(
        operation, {Call::Dense(weight.spec, before, 5), token, Call::Dense(weight.spec, others - before, 6)});
    EXPECT_EQ(results[1], alone) << others;
  }
}

TEST_P(NumericsTest, NarrowTypesAreWidenedExactlyAndRoundedOnce) {
  for (const uint32_t columns : {64, 37}) {
    std::vector<float> values = RandomActivations(size_t{2} * columns * columns, 3);
    SpreadMagnitudes(values, columns, 9);  // Results reach a half float's subnormals and infinity.
    const Operation operation = Plain(TestWeight::Floats(kF32, columns, values));
    for (const ElementType type : {ElementType::kF16, ElementType::kBF16}) {
      Call call = Call::Dense(operation.weight->spec(), 9);
      call.x = ToFloats(type, FromFloats(type, call.x));
      const std::vector<float> wide = rig().Run(operation, call);
      call.input_type = type;
      EXPECT_EQ(rig().Run(operation, call), wide);
      call.output_type = type;
      EXPECT_EQ(rig().Run(operation, call), ToFloats(type, FromFloats(type, wide)));
    }
  }
}

QUERN_FOR_EACH_PATH(NumericsTest);

}  // namespace
}  // namespace quern
