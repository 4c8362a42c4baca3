// Listing, uploading and unloading, and the load generator's own checks.
#include <cmath>

#include "client/load/generator.h"
#include "client/load/synthetic_model.h"
#include "tests/client/fixture.h"

namespace quern::client {
namespace {

using enum absl::StatusCode;

// Each of its expert weights takes several chunks.
ModelSource LargerThanAChunk() { return Must(load::SyntheticModel("random", {512, 512, 9, 2}, WeightType::kF16)); }

class Models : public testing::Test {
 protected:
  uint64_t UploadAndCount(const ModelSource& source) {
    UploadProgress last{UploadProgress::Stage::kSending};
    EXPECT_OK(client_.Upload(source, {.progress = [&](const UploadProgress& progress) {
                               if (progress.stage == UploadProgress::Stage::kSending) last = progress;
                             }}));
    EXPECT_EQ(last.done_bytes, last.total_bytes);
    return last.done_bytes;
  }

  Client client_{{SharedServer().address()}};
};

TEST_F(Models, AnUploadedFileHasTheDigestsOfALoadedOneAndIsNotSentAgain) {
  ModelSource source = Must(OpenGguf(TestData("moe.gguf")));
  source.name = "copy";
  EXPECT_EQ(UploadAndCount(source), 0);
  EXPECT_EQ(Must(client_.FindModel("copy")).digest, Must(client_.FindModel("moe")).digest);
  EXPECT_THAT(client_.FindModel(""), FailsWith(kInvalidArgument, "copy, moe"));
  EXPECT_OK(client_.Unload("copy"));
  EXPECT_THAT(client_.Unload("copy"), FailsWith(kNotFound, "copy"));
}

TEST_F(Models, AnUploadReportsEveryByteAndRespectsATakenName) {
  ModelSource source = LargerThanAChunk();
  const uint64_t sent = UploadAndCount(source);
  uint64_t held = 0;
  for (const WeightInfo& weight : Must(client_.FindModel("random")).weights) held += weight.file_bytes;
  EXPECT_EQ(sent, held);
  EXPECT_GE(Must(client_.Describe()).weight_bytes, held);
  EXPECT_OK(client_.Unload("random"));
  source.name = "moe";
  EXPECT_THAT(client_.Upload(source), FailsWith(kAlreadyExists, "moe"));
}

TEST_F(Models, ASourceThatFailsOrChangesLeavesNothingBehind) {
  for (const bool fails : {true, false}) {
    ModelSource source = LargerThanAChunk();
    std::atomic<bool> sending = false;
    source.weights.back().read = [&, read = source.weights.back().read](uint64_t offset, std::span<std::byte> bytes) {
      if (sending && fails) return absl::DataLossError("the disk is gone");
      absl::Status status = read(offset, bytes);
      if (sending) bytes[0] ^= std::byte{1};
      return status;
    };
    const auto watch = [&](const UploadProgress& progress) {
      sending = progress.stage == UploadProgress::Stage::kSending;
    };
    EXPECT_THAT(client_.Upload(source, {.progress = watch}), FailsWith(kDataLoss, fails ? "disk is gone" : "digest"));
    EXPECT_THAT(client_.FindModel("random"), FailsWith(kNotFound, "random"));
  }
}

TEST_F(Models, AWeightThatContradictsItselfIsRefused) {
  const std::vector<std::byte> bytes(4 * 32 * 4);
  EXPECT_THAT(client_.Upload({"bad", "", {WeightInMemory("w", {4, 32}, {.rows = 5, .columns = 32}, bytes)}}),
              FailsWith(kInvalidArgument, "shape"));
  EXPECT_THAT(client_.Upload({"bad", "", {WeightInMemory("w", {5, 32}, {.rows = 5, .columns = 32}, bytes)}}),
              FailsWith(kInvalidArgument, "has 512 bytes"));
}

TEST_F(Models, TheLoadGeneratorPassesRightResultsAndCatchesWrongOnes) {
  const ModelSource source = Must(load::SyntheticModel("random", load::kSmallLayer, WeightType::kQ4_K));
  ASSERT_OK(client_.Upload(source));
  const std::vector<load::Target> targets = load::TargetsOf(source);
  EXPECT_EQ(targets.size(), 5);
  for (const load::Target& target : targets) {
    const load::Workload workload = Must(load::Workload::Create("random", target, {.max_tokens = 3, .slots = 2}));
    load::Trial trial =
        load::Drive(client_, workload, {.tokens = 3, .clients = 4, .warmup_seconds = 0, .seconds = 0}, false);
    EXPECT_EQ(trial.measurement.microseconds.size(), 4);
    EXPECT_LE(workload.Error(trial.answers), workload.error_bound()) << target.name;
    // A result left over from another request.
    trial.answers.back().result = trial.answers.front().result;
    trial.measurement.error = workload.Error(trial.answers);
    EXPECT_THAT(trial.measurement.Verdict(), FailsWith(kDataLoss, target.name));
  }
  EXPECT_OK(client_.Unload("random"));
}

TEST(Measurement, PercentilesAreByNearestRank) {
  load::Measurement run;
  EXPECT_TRUE(std::isnan(run.Percentile(0.5)));
  for (int time = 200; time > 0; --time) run.microseconds.push_back(static_cast<float>(time));
  EXPECT_EQ(run.Percentile(0.5), 100);
  EXPECT_EQ(run.Percentile(0.99), 198);
}

}  // namespace
}  // namespace quern::client
