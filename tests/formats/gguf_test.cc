#include "kernels/formats/gguf.h"

#include <sys/stat.h>

#include <cstring>
#include <random>

#include "kernels/formats/gguf_weights.h"
#include "kernels/formats/gguf_writer.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace quern {
namespace {

namespace fs = std::filesystem;
using enum absl::StatusCode;
using testing::ElementsAre;
using testing::IsEmpty;

class GgufTest : public testing::Test {
 protected:
  absl::StatusOr<GgufModel> Open(const GgufWriter& writer) {
    CHECK_OK(writer.Write(path_));
    return GgufModel::Open(path_);
  }

  absl::StatusOr<GgufModel> OpenBytes(std::string_view bytes) {
    WriteFile(path_, bytes);
    return GgufModel::Open(path_);
  }

  absl::StatusOr<GgufModel> OpenOneTensor(WeightType type, const std::vector<uint64_t>& shape, size_t bytes) {
    GgufWriter writer;
    writer.AddTensor("w", type, shape, std::vector<std::byte>(bytes));
    return Open(writer);
  }

  fs::path CopyPart(int number) {
    const std::string name = "split-0000" + std::to_string(number) + "-of-00003.gguf";
    WriteFile(folder_ / name, ReadFile(TestData("files") / name));
    return folder_ / name;
  }

  TempFolder folder_;
  fs::path path_ = folder_ / "model.gguf";
  std::string plain_ = ReadFile(TestData("files/plain.gguf"));
};

TEST_F(GgufTest, EveryVariantHoldsTheSameSixTensors) {
  const GgufModel plain = Must(GgufModel::Open(TestData("files/plain.gguf")));
  ASSERT_EQ(plain.tensors().size(), 6);
  EXPECT_THAT(plain.Find("a.weight")->shape, ElementsAre(3, 64));
  EXPECT_EQ(plain.Find("b.weight")->type(), WeightType::kQ4_K);
  EXPECT_EQ(Must(plain.ReadFloats(*plain.Find("c.weight"))), Must(plain.ReadFloats(*plain.Find("c.expected"))));

  std::string accents;
  for (int i = 0; i < 27; ++i) accents += "é";
  const std::map<char, std::string> renamed = {{'a', "größe"}, {'b', "重み.層0"}, {'c', accents}};
  for (const std::string file :
       {"version2", "align64", "mixed", "unicode", "split-00001-of-00003", "split-00003-of-00003"}) {
    SCOPED_TRACE(file);
    const GgufModel model = Must(GgufModel::Open(TestData("files/" + file + ".gguf")));
    EXPECT_EQ(model.name(), file.substr(0, file.find('-')));
    EXPECT_EQ(model.architecture(), plain.architecture());
    const GgufWeights selected = Must(SelectWeights(model));
    EXPECT_EQ(selected.weights.size(), 6);
    EXPECT_EQ(selected.skipped_tensors, file == "mixed" ? 2 : 0);
    for (const GgufTensor& expected : plain.tensors()) {
      const std::string& name = expected.name;
      const GgufTensor* tensor = model.Find(file == "unicode" ? renamed.at(name[0]) + name.substr(1) : name);
      ASSERT_NE(tensor, nullptr) << name;
      EXPECT_EQ(tensor->shape, expected.shape);
      EXPECT_EQ(Must(model.ReadAll(*tensor)), Must(plain.ReadAll(expected)));
    }
  }
}

TEST_F(GgufTest, AFileMayHaveNoTensors) {
  EXPECT_THAT(Must(GgufModel::Open(TestData("files/no_tensors.gguf"))).tensors(), IsEmpty());
}

TEST_F(GgufTest, NamesWhatIsNotAGgufFile) {
  EXPECT_THAT(GgufModel::Open(TestData("files/big_endian.gguf")), FailsWith(kInvalidArgument, "byte order"));
  EXPECT_THAT(GgufModel::Open(folder_ / "absent.gguf"), FailsWith(kNotFound, "absent.gguf"));
  EXPECT_THAT(GgufModel::Open(folder_.path()), FailsWith(kInvalidArgument, "not a regular file"));
  ASSERT_EQ(mkfifo((folder_ / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(GgufModel::Open(folder_ / "pipe"), FailsWith(kInvalidArgument, "not a regular file"));
  EXPECT_THAT(OpenBytes("<!DOCTYPE html>"), FailsWith(kInvalidArgument, "model.gguf: not a GGUF file"));
  plain_[4] = 1;
  EXPECT_THAT(OpenBytes(plain_), FailsWith(kInvalidArgument, "version is 1"));
}

TEST_F(GgufTest, ChecksThePartsOfASplitModel) {
  const fs::path first = CopyPart(1);
  const fs::path third = CopyPart(3);
  EXPECT_THAT(GgufModel::Open(first), FailsWith(kNotFound, "split-00002-of-00003.gguf"));
  fs::copy(third, folder_ / "split-00002-of-00003.gguf");
  EXPECT_THAT(GgufModel::Open(first), FailsWith(kInvalidArgument, "part 3 of 3"));
  CopyPart(2);
  EXPECT_OK(GgufModel::Open(first));
  const auto refuse_third = [&](const fs::path& path) {
    return path == third ? absl::PermissionDeniedError("third") : absl::OkStatus();
  };
  EXPECT_THAT(GgufModel::Open(first, refuse_third), FailsWith(kPermissionDenied, "third"));
  EXPECT_THAT(OpenBytes(ReadFile(first)), FailsWith(kInvalidArgument, "must end in -00001-of-00003.gguf"));
}

TEST_F(GgufTest, EveryTruncationIsReported) {
  const GgufModel whole = Must(OpenBytes(plain_));
  const GgufTensor& last = whole.tensors().back();
  for (size_t size = last.offset + last.bytes; size-- > 0;) {
    fs::resize_file(path_, size);
    ASSERT_THAT(GgufModel::Open(path_), FailsWith(kDataLoss, "truncated")) << size;
  }
  EXPECT_THAT(whole.ReadAll(last), FailsWith(kDataLoss, "model.gguf: it was truncated"));
}

TEST_F(GgufTest, ADamagedHeaderIsRefusedOrReadable) {
  std::mt19937 random(1);
  const uint64_t header_bytes = Must(OpenBytes(plain_)).tensors().front().offset;
  int refused = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string damaged = plain_;
    damaged[random() % header_bytes] = static_cast<char>(random());
    const absl::StatusOr<GgufModel> model = OpenBytes(damaged);
    refused += model.ok() ? 0 : 1;
    if (!model.ok()) continue;
    for (const GgufTensor& tensor : model->tensors()) ASSERT_OK(model->ReadAll(tensor));
  }
  EXPECT_GT(refused, 100);
}

TEST_F(GgufTest, RefusesImpossibleTensors) {
  EXPECT_THAT(OpenOneTensor(WeightType::kQ4_0, {1, 1}, 18), FailsWith(kInvalidArgument, "multiple of 32"));
  EXPECT_THAT(OpenOneTensor(WeightType::kQ4_K, {1, 288}, 288), FailsWith(kInvalidArgument, "multiple of 256"));
  EXPECT_THAT(OpenOneTensor(static_cast<WeightType>(4), {1, 32}, 32), FailsWith(kInvalidArgument, "retired type 4"));
  EXPECT_THAT(OpenOneTensor(WeightType::kF32, {1ULL << 32, 1ULL << 32}, 0), FailsWith(kInvalidArgument, "impossible"));
  EXPECT_THAT(OpenOneTensor(WeightType::kF32, {1, 1, 1, 1, 1}, 4), FailsWith(kInvalidArgument, "5 dimensions"));

  GgufWriter overlapping;
  overlapping.AddTensor("a", WeightType::kF32, {16}, std::vector<std::byte>(32));
  overlapping.AddTensor("b", WeightType::kF32, {16}, std::vector<std::byte>(64));
  EXPECT_THAT(Open(overlapping), FailsWith(kInvalidArgument, "overlap"));

  GgufWriter repeated;
  for (int i = 0; i < 2; ++i) repeated.AddFloats("a\nb", {1}, std::vector{1.F});
  EXPECT_THAT(Open(repeated), FailsWith(kInvalidArgument, R"("a\nb" appears twice)"));

  GgufWriter unaligned;
  unaligned.AddU32("general.alignment", 0);
  EXPECT_THAT(Open(unaligned), FailsWith(kInvalidArgument, "general.alignment is 0"));
}

TEST_F(GgufTest, AQuantizedVectorIsAWeightOfOneRowWithOrWithoutPadding) {
  const GgufModel padded = Must(OpenOneTensor(WeightType::kQ4_0, {32}, 18));
  EXPECT_THAT(Must(SelectWeights(padded)).weights.at(0).shape, ElementsAre(1, 32));
  fs::resize_file(path_, padded.tensors()[0].offset + 18);
  EXPECT_OK(GgufModel::Open(path_));
}

TEST_F(GgufTest, CompanionsFollowTheirWeight) {
  GgufWriter writer;
  writer.AddTensor("fp4.weight", WeightType::kNVFP4, {2, 3, 64}, std::vector<std::byte>(216));
  writer.AddFloats("fp4.scale", {1}, std::vector{0.5F});
  writer.AddFloats("fp4.input_scale", {1}, std::vector{9.F});
  writer.AddFloats("fp4.bias", {2, 3}, std::vector<float>{1, 2, 3, 4, 5, 6});
  writer.AddFloats("router.weight", {2, 2}, std::vector<float>(4));
  writer.AddFloats("router.scale", {1}, std::vector{7.F});
  writer.AddFloats("norm.weight", {2}, std::vector<float>(2));
  writer.AddFloats("empty.weight", {0, 2}, {});
  const GgufModel model = Must(Open(writer));

  const GgufWeights all = Must(SelectWeights(model));
  ASSERT_EQ(all.weights.size(), 2);
  EXPECT_EQ(all.skipped_tensors, 4);
  EXPECT_THAT(all.weights[1].spec.scales, IsEmpty());

  const GgufWeights some = Must(SelectWeights(model, [](std::string_view name) { return name == "fp4.weight"; }));
  ASSERT_EQ(some.weights.size(), 1);
  EXPECT_THAT(some.weights[0].spec.scales, ElementsAre(0.5, 0.5));
  EXPECT_THAT(some.weights[0].spec.bias, ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(GgufTest, ACompanionThatWouldBeLostIsAnError) {
  for (const std::string companion : {"ffn_up.scale", "ffn_up.bias"}) {
    GgufWriter writer;
    writer.AddTensor("ffn_up.weight", WeightType::kNVFP4, {2, 3, 64}, std::vector<std::byte>(216));
    writer.AddFloats(companion, {3}, std::vector<float>(3));
    EXPECT_THAT(SelectWeights(Must(Open(writer))), FailsWith(kInvalidArgument, companion));
  }
}

}  // namespace
}  // namespace quern
