#include <future>

#include "kernels/formats/gguf_writer.h"
#include "kernels/formats/synthetic.h"
#include "proto/digest.h"
#include "tests/server/service_fixture.h"

namespace quern {
namespace {

namespace fs = std::filesystem;
using enum absl::StatusCode;

class AdminTest : public ServiceTest {
 protected:
  // Uploads a weight "w", of shape [64, 256] and all `value`.
  absl::StatusOr<v1::Model> UploadConstant(const std::string& model, int8_t value, bool replace = false) {
    v1::UploadManifest manifest = Manifest(model, "Q8_0", {64, 256});
    manifest.set_replace(replace);
    return client_->Upload(manifest, {ConstantQ8(64 * 256, value)});
  }

  static v1::StreamRequest Use(const std::string& model, uint64_t pin = 0) {
    v1::StreamRequest request = MulMat("w", Filled({1, 256}, 1));
    request.mutable_mul_mat()->mutable_model()->set_name(model);
    request.mutable_mul_mat()->mutable_model()->set_digest(pin);
    return request;
  }
};

TEST(DigestTest, DependsOnEverythingButHowTheRowsAreGrouped) {
  const WeightSpec spec{.type = WeightType::kQ4_0, .matrices = 2, .rows = 3, .columns = 64};
  const std::vector<std::byte> bytes = RandomWeightBytes(spec, 1);
  const auto digest_of = [](const WeightSpec& of, const Dimensions& shape, std::span<const std::byte> rows) {
    WeightDigest digest(of, shape);
    digest.AddRows(0, rows);
    return digest.Finish();
  };
  const uint64_t whole = digest_of(spec, {2, 3, 64}, bytes);
  WeightDigest backwards(spec, Dimensions{2, 3, 64});
  for (uint64_t row = 6; row-- > 0;) backwards.AddRows(row * 36, std::span(bytes).subspan(row * 36, 36));
  EXPECT_EQ(backwards.Finish(), whole);

  std::vector<std::byte> rotated = bytes;
  std::rotate(rotated.begin(), rotated.begin() + 36, rotated.end());
  EXPECT_NE(digest_of(spec, {2, 3, 64}, rotated), whole);
  EXPECT_NE(digest_of(spec, {1, 2, 3, 64}, bytes), whole);
  std::vector<WeightSpec> others(3, spec);
  others[0].type = WeightType::kIQ4_NL;
  others[1].scales = {1, 2};
  others[2].bias.resize(6);
  for (const WeightSpec& other : others) EXPECT_NE(digest_of(other, {2, 3, 64}, bytes), whole);
}

TEST_F(AdminTest, AnUploadEqualsTheLoadedFileHoweverItIsCut) {
  const WeightSpec spec{.type = WeightType::kNVFP4, .matrices = 2, .rows = 50, .columns = 64};
  const std::vector<std::byte> bytes = RandomWeightBytes(spec, 1);
  const std::vector<float> bias = RandomActivations(100, 2);
  GgufWriter writer;
  writer.AddTensor("w.weight", spec.type, {2, 50, 64}, bytes);
  writer.AddFloats("w.scale", {2}, std::vector{2.F, 3.F});
  writer.AddFloats("w.bias", {2, 50}, bias);
  writer.AddFloats("norm.weight", {2}, std::vector{1.F, 1.F});
  ASSERT_OK(writer.Write(folder_ / "file.gguf"));
  Start();
  const v1::LoadModelResponse loaded = Must(client_->Load("file.gguf"));
  EXPECT_EQ(loaded.skipped_tensors(), 1);
  EXPECT_TRUE(loaded.model().weights(0).has_scales() && loaded.model().weights(0).has_bias());

  v1::UploadManifest manifest = Manifest("sent", "NVFP4", {2, 50, 64});
  v1::UploadWeight& weight = *manifest.mutable_weights(0);
  weight.set_name("w.weight");
  weight.add_scales(2);
  weight.add_scales(3);
  weight.mutable_bias()->Assign(bias.begin(), bias.end());
  for (const size_t chunk_bytes : {7, 36 * 32, 1 << 20}) {
    EXPECT_EQ(Must(client_->Upload(manifest, {bytes}, chunk_bytes)).digest(), loaded.model().digest());
    ASSERT_OK(client_->Unload("sent"));
  }

  const uint64_t resident = engine_.memory().weight_bytes;
  uint64_t sent = 0;
  weight.set_digest(loaded.model().weights(0).digest());
  EXPECT_EQ(Must(client_->Upload(manifest, {bytes}, 1000, &sent)).digest(), loaded.model().digest());
  EXPECT_EQ(sent, 0);
  EXPECT_EQ(engine_.memory().weight_bytes, resident);
}

TEST_F(AdminTest, BadUploadsNameTheirFaultAndLeaveNothing) {
  Start();
  const uint64_t baseline = engine_.memory().weight_bytes;
  const auto upload = [&](const v1::UploadManifest& manifest, size_t bytes = 0) {
    return client_->Upload(manifest, {std::vector<std::byte>(bytes)});
  };
  EXPECT_THAT(upload(Manifest("m", "Q4_0", {1, 1})), FailsWith(kInvalidArgument, "multiple of 32"));
  EXPECT_THAT(upload(Manifest("m", "Q4_K", {1, 288})), FailsWith(kInvalidArgument, "multiple of 256"));
  EXPECT_THAT(upload(Manifest("m", "9999", {1, 32})), FailsWith(kInvalidArgument, "type is \"9999\""));
  EXPECT_THAT(upload(Manifest("m", "Q4_2", {1, 32})), FailsWith(kInvalidArgument, "type is \"Q4_2\""));
  EXPECT_THAT(upload(Manifest("m", "F32", {0, 32})), FailsWith(kInvalidArgument, "shape is [0, 32]"));
  EXPECT_THAT(upload(Manifest("m", "F32", {1ULL << 32, 1ULL << 32})), FailsWith(kInvalidArgument, "shape is"));
  EXPECT_THAT(upload(Manifest("m", "F32", {32})), FailsWith(kInvalidArgument, "1 dimensions"));
  EXPECT_THAT(upload(Manifest("a\nb", "F32", {1, 1})), FailsWith(kInvalidArgument, "control characters"));
  EXPECT_THAT(upload(Manifest("", "F32", {1, 1})), FailsWith(kInvalidArgument, "the model's name"));

  v1::UploadManifest manifest = Manifest("m", "F32", {100, 2});
  EXPECT_THAT(upload(manifest, 799), FailsWith(kInvalidArgument, "has 799 bytes; expected 800"));
  EXPECT_THAT(upload(manifest, 801), FailsWith(kInvalidArgument, "1 bytes past the end"));
  manifest.mutable_weights(0)->set_digest(5);
  EXPECT_THAT(upload(manifest, 800), FailsWith(kDataLoss, "expected 0000000000000005"));
  manifest.mutable_weights(0)->clear_digest();
  engine_.weight_capacity = baseline + 799;
  EXPECT_THAT(upload(manifest, 800), FailsWith(kResourceExhausted, "weight \"w\""));
  *manifest.add_weights() = manifest.weights(0);
  EXPECT_THAT(upload(manifest, 800), FailsWith(kInvalidArgument, "appears twice"));

  EXPECT_EQ(engine_.memory().weight_bytes, baseline);
  EXPECT_EQ(Must(client_->List()).models_size(), 1);
  EXPECT_THAT(client_->Call(Small()), Gives(256));
}

TEST_F(AdminTest, DroppedUploadsAreNeverVisibleAndGiveTheirMemoryBack) {
  options_.limits.max_loads = 1;
  Start();
  const uint64_t baseline = engine_.memory().weight_bytes;
  for (int round = 1; round <= 20; ++round) {
    grpc::ClientContext context;
    const auto stream = client_->admin->UploadModel(&context);
    v1::UploadModelRequest request;
    *request.mutable_manifest() = Manifest("dropped", "F32", {256, 256});
    v1::UploadModelResponse plan;
    ASSERT_TRUE(stream->Write(request) && stream->Read(&plan));
    request.mutable_chunk()->set_data(std::string(128 << 10, 0));
    ASSERT_TRUE(stream->Write(request));
    EXPECT_GT(engine_.memory().weight_bytes, baseline);
    EXPECT_EQ(Must(client_->List()).models_size(), 1);
    EXPECT_THAT(client_->Load("toy"), FailsWith(kResourceExhausted, "--max-loads is 1"));
    context.TryCancel();
    EXPECT_FALSE(stream->Finish().ok());
    ASSERT_TRUE(Eventually([&] { return client_->Load("toy").ok(); }));
    EXPECT_EQ(engine_.memory().weight_bytes, baseline);
  }
}

TEST_F(AdminTest, ReplacingIsAskedForAndBreaksPins) {
  Start();
  const uint64_t first = Must(UploadConstant("m", 1)).digest();
  EXPECT_EQ(Must(UploadConstant("m", 1)).digest(), first);
  EXPECT_THAT(UploadConstant("m", 2), FailsWith(kAlreadyExists, "\"m\""));
  EXPECT_THAT(client_->Load("toy", "m"), FailsWith(kAlreadyExists, "\"m\""));
  EXPECT_EQ(Must(client_->Call(Use("m", first))).model_digest(), first);
  EXPECT_THAT(client_->Call(Use("")), FailsWith(kInvalidArgument, "2 models are loaded"));

  ASSERT_OK(UploadConstant("m", 2, /*replace=*/true));
  EXPECT_THAT(client_->Call(Use("m")), Gives(512));
  EXPECT_THAT(client_->Call(Use("m", first)), FailsWith(kFailedPrecondition, DigestText(first)));

  engine_.weight_capacity = engine_.memory().weight_bytes + 20000;  // Room for the first of the two weights only.
  EXPECT_THAT(client_->Load("toy", "m", /*replace=*/true), FailsWith(kResourceExhausted, "of GPU memory"));
  EXPECT_EQ(engine_.memory().free_bytes, 20000);
  EXPECT_THAT(client_->Call(Use("m")), Gives(512));
  EXPECT_OK(client_->Load("toy"));  // Already there, so it needs no room.
}

TEST_F(AdminTest, QueuedCallsFinishOnAnUnloadedModel) {
  Start();
  Occupy();
  auto queued = std::async(std::launch::async, [&] { return client_->Call(Small()); });
  ASSERT_TRUE(MetricReaches("quern_queued_requests", 4));
  ASSERT_OK(client_->Unload("toy"));
  EXPECT_THAT(client_->Unload("toy"), FailsWith(kNotFound, "holds none"));
  EXPECT_EQ(client_->Call(Small()).status().code(), kNotFound);
  EXPECT_GT(engine_.memory().weight_bytes, 0);
  engine_.Release();
  EXPECT_THAT(queued.get(), Gives(256));
  EXPECT_TRUE(MetricReaches("quern_gpu_resident_bytes", 0));
}

TEST_F(AdminTest, LoadingReadsOnlyUnderTheModelFolder) {
  const fs::path models = folder_ / "models";
  fs::create_directories(models / "sub");
  for (const std::string part : {"1", "2", "3"}) {
    const std::string name = "split-0000" + part + "-of-00003.gguf";
    fs::copy(TestData("files") / name, models / "sub" / name);
    fs::copy(TestData("files") / name, (part == "2" ? folder_.path() : models) / name);
  }
  fs::create_symlink(folder_ / "split-00002-of-00003.gguf", models / "split-00002-of-00003.gguf");
  fs::create_symlink(folder_ / "toy.gguf", models / "link.gguf");
  fs::create_directory_symlink(folder_.path(), models / "up");
  options_.model_dir = models;
  Start();
  for (const std::string file : {"../toy.gguf", "../absent", "link", "up/toy.gguf", "split", ""}) {
    EXPECT_THAT(client_->Load(file), FailsWith(kInvalidArgument, "under --model-dir")) << file;
  }
  EXPECT_THAT(client_->Load(folder_ / "toy.gguf"), FailsWith(kInvalidArgument, "under --model-dir"));
  EXPECT_THAT(client_->Load("absent"), FailsWith(kNotFound, "absent.gguf"));
  const v1::Model split = Must(client_->Load("sub/split")).model();
  EXPECT_EQ(split.name(), "split");
  EXPECT_EQ(split.weights_size(), 6);
}

TEST_F(AdminTest, LoadingNeedsAModelFolder) {
  options_.model_dir.clear();
  Start();
  EXPECT_THAT(client_->Load(folder_ / "toy.gguf"), FailsWith(kFailedPrecondition, "--model-dir"));
}

}  // namespace
}  // namespace quern
