// Lesser devices, limits, memory and the choice of device.
#include <algorithm>
#include <cstring>
#include <filesystem>

#include "kernels/engine/resident_weight.h"
#include "tests/kernels/rig.h"
#include "tests/support/files.h"

namespace quern {
namespace {

using enum WeightType;
using absl::StatusCode;

void ExpectRightAtAllSizes(Rig& rig, WeightType type, Precision precision) {
  const TestWeight weight = TestWeight::Random({type, 3, 100, 2048});
  for (const uint32_t tokens : {1, 5, 40}) {
    EXPECT_LE(rig.Error(weight, Call::Routed(weight.spec, tokens, 1, 2), precision), ProductErrorBound(precision))
        << tokens;
  }
}

// CTest repeats this with lavapipe's other subgroup sizes.
class SubgroupTest : public PathTest {};

TEST_P(SubgroupTest, Works) {
  if (const char* bits = std::getenv("LP_NATIVE_VECTOR_WIDTH")) {
    ASSERT_EQ(rig().engine().device().subgroup_size, std::stoi(bits) / 32);
  }
  ExpectRightAtAllSizes(rig(), kQ4_K, precision());
}

QUERN_FOR_EACH_PATH(SubgroupTest);

TEST(LesserDevice, WithTheLeastThatVulkanGuaranteesServesEveryPrecision) {
  Rig rig("auto", [](DeviceFacts& facts) {
    facts.RemoveMatrices();
    facts.shared_bytes = 16384, facts.max_invocations = 128;
  });
  for (const Precision precision : {Precision::kDefault, Precision::kExact, Precision::kInt8}) {
    ExpectRightAtAllSizes(rig, kIQ2_S, precision);
  }
}

TEST(LesserDevice, NeedsNoHalfFloatArithmetic) {
  const auto needs_it = [](Shader shader) {
    constexpr std::array<uint32_t, 2> kCapabilityFloat16 = {2 << 16 | 17, 9};  // As SPIR-V encodes the instruction.
    return !std::ranges::search(Spirv(shader), kCapabilityFloat16).empty();
  };
  using enum Shader;
  EXPECT_TRUE(needs_it(kCoopmat));
  for (const Shader shader : {kVector, kTiled, kInputs, kOutputs, kProbeSubnormals}) EXPECT_FALSE(needs_it(shader));
}

TEST(LesserDevice, WithUnknownOwnershipStagesItsMatrices) {
  Rig rig("coopmat", [](DeviceFacts& facts) { facts.known_ownership = false; });
  ExpectRightAtAllSizes(rig, kQ4_K, Precision::kDefault);
}

// Lavapipe gets a short menu of its own. This runs the tilings and the plans of a real GPU on it.
TEST(LargerDevice, PlansWithSeveralLaunchesAndSplitsAreRight) {
  Rig rig("auto", [](DeviceFacts& facts) {
    facts.RemoveMatrices();
    facts.software = false, facts.multiprocessors = 8, facts.shared_bytes = std::min(facts.shared_bytes, 32768U);
  });
  const TestWeight weight = TestWeight::Random({kQ8_0, 4, 120, 4096});
  const Operation operation{.weight = rig.Load(weight)};
  // One expert fills wide tiles, and each of the others most of a narrow one.
  Call lopsided = Call::Routed(weight.spec, 146, 1, 1);
  for (int32_t token = 0; token < 146; ++token) lopsided.ids[token] = token % 7 == 0 ? 1 + token % 3 : 0;
  for (const Call& call : {Call::Dense(weight.spec, 1), Call::Dense(weight.spec, 7), Call::Dense(weight.spec, 131),
                           Call::Routed(weight.spec, 3, 1, 2), lopsided}) {
    EXPECT_LE(ProductError(ReferenceProduct(weight.view(), call.routing(), call.x), rig.Run(operation, call)),
              ProductErrorBound(Precision::kExact));
  }
  const auto plan_for = [&](const Call& call) {
    const Grouping grouping = GroupByMatrix(std::array{call.routing()}, weight.spec.matrices);
    return ResidentWeight::Of(*operation.weight).PlanFor({Census(grouping)});
  };
  EXPECT_GT(plan_for(Call::Dense(weight.spec, 7)).launches.back().splits, 1);
  for (const Plan& plan : {plan_for(Call::Dense(weight.spec, 131)), plan_for(lopsided)}) {
    EXPECT_GT(plan.launches.size(), 1) << plan.Describe();
    EXPECT_GT(plan.launches.back().splits, 1) << plan.Describe();
  }
}

TEST(LesserDevice, RefusesAKernelThatItLacksByName) {
  EXPECT_THAT(VulkanEngine::Open({.device = TestDevice(), .kernel = "coopmat"}, &DeviceFacts::RemoveMatrices),
              FailsWith(StatusCode::kFailedPrecondition, "\"coopmat\"; it has auto, vector, tiled"));
}

TEST(Limits, WeightsBeyondOneBufferAndProductsBeyondOneGridOrTheScratch) {
  Rig rig("auto", [](DeviceFacts& facts) { facts.max_buffer_bytes = 64 << 10, facts.max_grid = 3; });
  TestWeight many = TestWeight::Random({kQ8_0, 20, 40, 256}), tall = TestWeight::Random({kQ8_0, 2, 203, 2048});
  EXPECT_GT(ResidentWeight::Of(*rig.Load(many)).bands()[0].buffers.size(), 1);
  EXPECT_GT(ResidentWeight::Of(*rig.Load(tall)).bands().size(), 1);
  for (const TestWeight& weight : {many, tall}) {
    EXPECT_LE(rig.Error(weight, Call::Routed(weight.spec, 30, 1, 4), Precision::kDefault), 2e-3);
    EXPECT_LE(rig.Error(weight, Call::Routed(weight.spec, 2, 12, 12), Precision::kDefault), 2e-3);
    EXPECT_LE(rig.Error(weight, Call::Dense(weight.spec, 70), Precision::kDefault), 2e-3);
  }
}

TEST(Limits, ExpertsBeyondFourGibibytes) {
  Rig& rig = *Rig::Shared("auto");
  if (rig.engine().device().software) GTEST_SKIP() << "needs a real GPU; the test above is its small twin";
  const Operation operation{.weight =
                                rig.Load(TestWeight::Uniform(128, 5120, 8192, [](uint32_t expert) { return expert; }))};
  for (const uint32_t tokens : {1, 8, 9, 64}) {
    Call call{.tokens = tokens, .slots = 8, .x = std::vector<float>(size_t{tokens} * 8192, 1.0F / 64)};
    for (uint32_t token = 0; token < tokens; ++token)
      call.ids.insert(call.ids.end(), {0, 48, 49, 96, 97, 102, 103, 127});
    const std::vector<float> y = rig.Run(operation, call);
    for (size_t i = 0; i < y.size(); ++i) ASSERT_EQ(y[i], 128 * call.ids[i / 5120]);
  }
}

TEST(Memory, IsReturnedByAWeightThatIsDroppedOrNeverFinished) {
  Rig& rig = *Rig::Shared("auto");
  const uint64_t before = rig.engine().memory().weight_bytes;
  const TestWeight weight = TestWeight::Random({kQ8_0, 2, 64, 64});
  {
    const auto loaded = rig.Load(weight);
    const auto unfinished = Must(rig.engine().BeginWeight(weight.spec));
    EXPECT_THAT(unfinished->Write(0, weight.bytes), FailsWith(StatusCode::kInvalidArgument, "piece 0"));
    EXPECT_THAT(unfinished->Finish(), FailsWith(StatusCode::kFailedPrecondition, "incomplete"));
    EXPECT_EQ(rig.engine().memory().weight_bytes, before + 2 * ResidentBytes(weight.spec));
  }
  EXPECT_THAT(rig.engine().BeginWeight({kF32, 4096, 65536, 65536}),
              FailsWith(StatusCode::kResourceExhausted, "are free"));
  EXPECT_THAT(rig.engine().BeginWeight({kQ4_K, 1, 8, 288}), FailsWith(StatusCode::kInvalidArgument, "multiple of 256"));
  EXPECT_EQ(rig.engine().memory().weight_bytes, before);
}

TEST(Memory, HostBuffersNeverOverlapAndTheirGapsRejoin) {
  Engine& engine = Rig::Shared("auto")->engine();
  const std::byte* start = Must(engine.Allocate(30 << 20, HostUse::kOutput))->bytes().data();
  std::vector<std::unique_ptr<HostBuffer>> held(61);
  for (size_t turn = 0; turn < 600; ++turn) {
    const size_t slot = turn * turn * 7 % held.size();
    if (held[slot]) {
      ASSERT_EQ(std::ranges::count(held[slot]->bytes(), static_cast<std::byte>(slot)), held[slot]->bytes().size());
    }
    held[slot] = Must(engine.Allocate(turn % 50 == 0 ? 12 << 20 : turn * 977 % 50000, HostUse::kOutput));
    std::ranges::fill(held[slot]->bytes(), static_cast<std::byte>(slot));
  }
  held.clear();
  EXPECT_EQ(Must(engine.Allocate(30 << 20, HostUse::kOutput))->bytes().data(), start);
}

TEST(Device, ThatIsMissingIsRefusedWithThoseSeen) {
  const std::string name = Rig::Shared("auto")->engine().device().name;
  EXPECT_THAT(OpenEngine({.device = "99"}), FailsWith(StatusCode::kFailedPrecondition, name));
  EXPECT_THAT(OpenEngine({.device = "tpu"}), FailsWith(StatusCode::kInvalidArgument, "expected gpu, cpu or an index"));
}

TEST(Device, ReplacesADamagedPipelineCache) {
  const TempFolder folder;
  WriteFile(folder / "cache", "not a cache");
  const auto engine = Must(VulkanEngine::Open({.device = TestDevice(), .pipeline_cache = folder / "cache"}));
  EXPECT_OK(engine->gpu().SavePipelineCache());
  EXPECT_NE(ReadFile(folder / "cache"), "not a cache");
}

TEST(Device, OpensThoughItsPipelineCacheIsAFolder) {
  const TempFolder folder;
  std::filesystem::create_directory(folder / "cache");
  const auto engine = Must(VulkanEngine::Open({.device = TestDevice(), .pipeline_cache = folder / "cache"}));
  EXPECT_THAT(engine->gpu().SavePipelineCache(), FailsWith(StatusCode::kFailedPrecondition, "Is a directory"));
}

// Proves that the other tests would notice a message from the validation layer.
TEST(DeviceDeathTest, MisuseOfVulkanAborts) {
  if (!std::getenv("VK_INSTANCE_LAYERS")) GTEST_SKIP() << "no validation layer was asked for";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto copy_twice_without_a_barrier = [] {
    const auto device = Must(gpu::OpenDevice(TestDevice(), ""));
    const auto buffer = Must(device->Allocate(512, gpu::Placement::kDevice));
    const auto commands = Must(device->NewCommands(0));
    CHECK_OK(commands->Begin());
    commands->Copy(*buffer, 0, *buffer, 256, 256);
    commands->Copy(*buffer, 256, *buffer, 0, 256);
  };
  EXPECT_DEATH(copy_twice_without_a_barrier(), "Vulkan validation.*hazard");
}

}  // namespace
}  // namespace quern
