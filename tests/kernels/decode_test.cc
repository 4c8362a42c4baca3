// The CPU's side of each type: decoding, the size of its resident layout, and the measure that all other tests rely on.
#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "kernels/formats/gguf.h"
#include "kernels/layout/pack.h"
#include "tests/kernels/rig.h"
#include "tests/support/files.h"

namespace quern {
namespace {

void ExpectSameBits(std::string_view file, const TypeInfo& info) {
  const TestWeight weight = TestWeight::FromFile(file, absl::StrCat(info.name, ".weight"));
  const std::vector<float> expected = FloatsFromFile(file, absl::StrCat(info.name, ".expected"));
  std::vector<float> decoded(expected.size());
  DecodeBlocks(info.type, weight.bytes, decoded);
  const auto bits = [](float value) { return std::bit_cast<uint32_t>(value); };
  const auto [got, wanted] = std::ranges::mismatch(decoded, expected, {}, bits, bits);
  EXPECT_TRUE(got == decoded.end()) << info.name << " at " << got - decoded.begin() << ": " << *got << " for "
                                    << *wanted;
}

TEST(Decode, MatchesGgmlBitForBit) {
  ASSERT_EQ(AllTypes().size(), 29);
  for (const TypeInfo& info : AllTypes()) ExpectSameBits("golden.gguf", info);
}

TEST(Decode, MatchesGgmlOnEveryCodebookEntryAndScaleByte) {
  const GgufModel edges = Must(GgufModel::Open(TestData("edges.gguf")));
  int covered = 0;
  for (const TypeInfo& info : AllTypes()) {
    if (edges.Find(absl::StrCat(info.name, ".weight"))) ExpectSameBits("edges.gguf", info), ++covered;
  }
  EXPECT_EQ(covered, 11);
}

TEST(Layout, TakesAtMostATenthMoreThanTheFile) {
  for (const TypeInfo& info : AllTypes()) {
    for (const uint32_t columns : {256U, 4096U}) {
      const WeightSpec spec{info.type, 3, 16, columns};
      WeightSpec allowed = spec;
      if (info.type == WeightType::kTQ1_0) allowed.type = WeightType::kTQ2_0;
      EXPECT_LE(ResidentBytes(spec), 1.1 * allowed.FileBytes() + 4 * 3 * 16) << info.name;
    }
  }
}

TEST(Layout, RefusesAScaleThatIsNotFinite) {
  for (const uint8_t high_byte : {0x7C, 0xFE}) {
    TestWeight weight = TestWeight::Random({WeightType::kQ4_0, 1, 16, 64});
    weight.bytes[5 * weight.spec.RowBytes() + 18] = std::byte{0};
    weight.bytes[5 * weight.spec.RowBytes() + 19] = std::byte{high_byte};
    std::vector<std::byte> packed(ResidentBytes(weight.spec));
    EXPECT_THAT(PackRows(weight.spec, 0, weight.bytes, packed), FailsWith(absl::StatusCode::kInvalidArgument, "row 5"));
  }
}

TEST(Synthetic, WeightsOfEveryTypeHaveAnOrdinarySize) {
  for (const TypeInfo& info : AllTypes()) {
    const TestWeight weight = TestWeight::Random({info.type, 1, 4, 4096});
    std::vector<float> values(size_t{4} * 4096);
    DecodeBlocks(info.type, weight.bytes, values);
    double squares = 0;
    for (const double value : values) squares += value * value;
    EXPECT_THAT(std::sqrt(squares / 4), testing::AllOf(testing::Gt(0.4), testing::Lt(2.5))) << info.name;
  }
}

TEST(ErrorMeasure, SeesOneBadTokenOrRowAmongGoodOnes) {
  const TestWeight weight = TestWeight::Random({WeightType::kQ8_0, 1, 64, 64});
  const Call call = Call::Dense(weight.spec, 64);
  const ExpectedProduct expected = ReferenceProduct(weight.view(), call.routing(), call.x);
  const std::vector<float> right(expected.values.begin(), expected.values.end());
  EXPECT_LT(ProductError(expected, right), 1e-6);

  for (const auto& [first, stride] : {std::pair<size_t, size_t>(7 * 64, 1), {7, 64}}) {
    std::vector<float> wrong = right;
    for (size_t i = 0; i < 64; ++i) wrong[first + i * stride] += 0.01 * expected.units[first + i * stride];
    EXPECT_NEAR(ProductError(expected, wrong), 0.01, 1e-4);
    wrong[first] = NAN;
    EXPECT_EQ(ProductError(expected, wrong), INFINITY);
  }
}

}  // namespace
}  // namespace quern
