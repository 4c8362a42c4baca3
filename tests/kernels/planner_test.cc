// The planner on devices that it is only told about.
#include "kernels/plan/planner.h"

#include <algorithm>
#include <random>

#include "gtest/gtest.h"
#include "kernels/formats/synthetic.h"

namespace quern {
namespace {

using enum WeightType;

const DeviceFacts kLarge{.multiprocessors = 132,
                         .shared_bytes = 49152,
                         .max_invocations = 1024,
                         .memory_bytes = uint64_t{80} << 30,
                         .half_matrices = MatrixShape{16, 8, 16},
                         .int8_matrices = MatrixShape{16, 8, 32},
                         .known_ownership = true,
                         .workgroup_matrices = true};
const DeviceFacts kOtherVendor{.multiprocessors = 48,
                               .shared_bytes = 32768,
                               .max_invocations = 1024,
                               .half_matrices = MatrixShape{16, 16, 16},
                               .int8_matrices = MatrixShape{16, 16, 16}};
const DeviceFacts kLeast{.multiprocessors = 4, .subgroup_size = 64};

Census CensusOf(const WeightSpec& spec, uint32_t tokens, double skew = 1) {
  const uint32_t slots = std::min(spec.matrices, 4U);
  const std::vector<int32_t> ids = RandomIds(tokens, slots, spec.matrices, skew, tokens);
  return Census(GroupByMatrix(std::array{Routing{tokens, 1, slots, ids}}, spec.matrices));
}

void ExpectLegal(const Plan& plan, const Planner& planner, const WeightSpec& spec, Precision precision) {
  ASSERT_FALSE(plan.launches.empty());
  EXPECT_TRUE(std::ranges::is_sorted(plan.launches, {}, &Launch::width));
  const uint32_t steps = CeilDiv(spec.columns, kStepColumns);
  for (const Launch& launch : plan.launches) {
    const Form form = launch.variant.form();
    EXPECT_EQ(std::ranges::count(planner.menu(), launch.variant), 1);
    EXPECT_TRUE(form == Form::kFloats || (form == plan.form() && precision != Precision::kExact));
    EXPECT_TRUE(form != Form::kInt8 || precision == Precision::kInt8);
    EXPECT_LT((launch.splits - 1) * CeilDiv(steps, launch.splits), steps) << "a part is empty";
    EXPECT_LE(CeilDiv(steps, launch.splits) * kStepColumns, 32768);
  }
}

TEST(Planner, HasALegalPlanForEveryTypeDeviceKernelAndPrecision) {
  std::mt19937 random(1);
  for (const DeviceFacts& facts : {kLarge, kOtherVendor, kLeast}) {
    std::vector<std::optional<Kernel>> kernels = {std::nullopt};
    std::ranges::copy(KernelsOf(facts), std::back_inserter(kernels));
    for (const std::optional<Kernel> kernel : kernels) {
      for (const TypeInfo& info : AllTypes()) {
        const auto size = [&](uint32_t bits) { return static_cast<uint32_t>(1 + random() % (1U << random() % bits)); };
        const WeightSpec spec{info.type, size(7), size(17), RoundUp(size(20), info.block_elements)};
        const Planner planner(facts, spec, kernel);
        for (const Precision precision : {Precision::kDefault, Precision::kExact, Precision::kInt8}) {
          const Launch fixed = planner.Choose({CensusOf(spec, 1), precision, true}).launches.at(0);
          for (const uint32_t tokens : {1U, size(7), size(12)}) {
            ExpectLegal(planner.Choose({CensusOf(spec, tokens), precision}), planner, spec, precision);
            const Plan reproducible = planner.Choose({CensusOf(spec, tokens), precision, true});
            ExpectLegal(reproducible, planner, spec, precision);
            for (const Launch& launch : reproducible.launches) {
              EXPECT_EQ(std::tuple(launch.variant.shader, launch.teams_k, launch.splits),
                        std::tuple(fixed.variant.shader, fixed.teams_k, fixed.splits));
            }
          }
        }
      }
    }
  }
}

Shader ShaderFor(const DeviceFacts& facts, std::optional<Kernel> kernel, WeightType type, uint32_t tokens,
                 Precision precision) {
  const WeightSpec spec{type, 1, 14336, 4096};
  return Planner(facts, spec, kernel).Choose({CensusOf(spec, tokens), precision}).launches.back().variant.shader;
}

TEST(Planner, UsesTheVectorKernelForOneTokenAndMatricesForMany) {
  EXPECT_EQ(ShaderFor(kLarge, {}, kQ4_K, 1, Precision::kDefault), Shader::kVector);
  EXPECT_EQ(ShaderFor(kLarge, {}, kQ4_K, 16, Precision::kDefault), Shader::kCoopmat);
  EXPECT_EQ(ShaderFor(kLarge, {}, kQ4_K, 512, Precision::kExact), Shader::kTiled);
  EXPECT_EQ(ShaderFor(kOtherVendor, {}, kQ4_K, 8, Precision::kDefault), Shader::kCoopmatStaged);
}

TEST(Planner, AForcedKernelServesUnlessItIsNotPreciseEnough) {
  EXPECT_EQ(ShaderFor(kLarge, Kernel::kCoopmat, kQ4_K, 1, Precision::kDefault), Shader::kCoopmat);
  EXPECT_EQ(ShaderFor(kLarge, Kernel::kCoopmat, kQ4_K, 1, Precision::kExact), Shader::kTiled);
  EXPECT_EQ(ShaderFor(kLarge, Kernel::kCoopmat, kF16, 1, Precision::kInt8), Shader::kCoopmat);
  EXPECT_EQ(ShaderFor(kLarge, Kernel::kCoopmat2, kQ4_K, 1, Precision::kInt8), Shader::kCoopmat2);
  EXPECT_EQ(ShaderFor(kLarge, Kernel::kVector, kQ4_K, 512, Precision::kInt8), Shader::kVector);
  for (const TypeInfo& info : AllTypes()) {
    if (!info.quantized()) continue;
    EXPECT_EQ(ShaderFor(kLarge, Kernel::kCoopmat, info.type, 1, Precision::kInt8), Shader::kCoopmatInt8) << info.name;
  }
}

TEST(Planner, SplitsKWhereRowsCannotFillTheDevice) {
  const WeightSpec spec{kQ4_K, 1, 256, 32768};
  EXPECT_GT(Planner(kLarge, spec, {}).Choose({CensusOf(spec, 8)}).launches.back().splits, 1);
}

TEST(Planner, GivesUnpopularExpertsNarrowerTiles) {
  const WeightSpec spec{kQ4_K, 256, 2048, 7168};
  const Plan plan = Planner(kLarge, spec, {}).Choose({CensusOf(spec, 2048)});
  EXPECT_LE(plan.launches.front().width(), 16);
  EXPECT_GE(plan.launches.back().width(), 64);
}

}  // namespace
}  // namespace quern
