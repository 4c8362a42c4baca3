// Every type on every kernel, dense and routed, against float64.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/formats/gguf.h"
#include "tests/kernels/rig.h"
#include "tests/support/files.h"

namespace quern {

static void PrintTo(const TypeInfo& info, std::ostream* out) { *out << info.name; }

namespace {

class TypeTest : public testing::TestWithParam<TypeInfo> {
 protected:
  TestWeight Stored(std::string_view file) const {
    return TestWeight::FromFile(file, absl::StrCat(GetParam().name, ".weight"));
  }
};

TEST_P(TypeTest, MeetsItsBoundOnEveryKernel) {
  const TypeInfo& info = GetParam();
  const TestWeight golden = Stored("golden.gguf");
  TestWeight experts = TestWeight::Random({info.type, 3, 70, RoundUp(1100U, info.block_elements)});
  std::fill_n(experts.bytes.begin(), experts.spec.RowBytes(), std::byte{0});  // As a pruned or padded row is stored.
  for (const Path& path : AllPaths()) {
    Rig* rig = Rig::Shared(path.kernel);
    // On lavapipe the automatic choice is one of the others, and compiling it again would only take time.
    if (!rig || (path.kernel == "auto" && rig->engine().device().software)) continue;
    const double error = std::max({rig->Error(golden, Call::Dense(golden.spec, 64), path.precision),
                                   rig->Error(experts, Call::Routed(experts.spec, 1, 1, 2), path.precision),
                                   rig->Error(experts, Call::Routed(experts.spec, 33, 1, 2), path.precision)});
    EXPECT_LE(error, ProductErrorBound(path.precision)) << path;
    RecordProperty(path.name, absl::StrFormat("%.1e", error));
  }
}

// Multiplying by the identity in F32 reads the resident weights back.
TEST_P(TypeTest, RepackingLosesNothing) {
  Rig& rig = *Rig::Shared("vector");
  std::vector<TestWeight> weights = {Stored("golden.gguf")};
  if (Must(GgufModel::Open(TestData("edges.gguf"))).Find(absl::StrCat(GetParam().name, ".weight"))) {
    weights.push_back(Stored("edges.gguf"));
  }
  for (const TestWeight& weight : weights) {
    const size_t rows = weight.spec.rows, columns = weight.spec.columns;
    Call identity{.tokens = weight.spec.columns, .x = std::vector<float>(columns * columns)};
    for (size_t k = 0; k < columns; ++k) identity.x[k * columns + k] = 1;
    const std::vector<float> read = rig.Run({.weight = rig.Load(weight), .precision = Precision::kExact}, identity);
    std::vector<float> decoded(rows * columns);
    DecodeBlocks(weight.spec.type, weight.bytes, decoded);
    for (size_t i = 0; i < decoded.size(); ++i) {
      if (std::fpclassify(decoded[i]) == FP_SUBNORMAL) continue;  // A GPU may flush such a result.
      ASSERT_EQ(read[i % columns * rows + i / columns], decoded[i])
          << "row " << i / columns << ", column " << i % columns;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, TypeTest, testing::ValuesIn(AllTypes().begin(), AllTypes().end()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace quern
