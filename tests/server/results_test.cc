// Numbers from the real server, against results that were computed elsewhere.
#include <algorithm>
#include <cmath>
#include <deque>

#include "kernels/formats/gguf.h"
#include "kernels/formats/reference.h"
#include "kernels/formats/synthetic.h"
#include "proto/conversions.h"
#include "tests/server/raw_client.h"
#include "tests/support/eventually.h"
#include "tests/support/server_process.h"
#include "tests/support/status.h"

namespace quern {
namespace {

using testing::Each;
using testing::ElementsAreArray;

constexpr double kBound = ProductErrorBound(Precision::kDefault);

TEST(GoldenTest, EveryTypeMatchesGgmlsDecoding) {
  const GgufModel golden = Must(GgufModel::Open(TestData("golden.gguf")));
  // Lavapipe takes minutes to compile every kernel for every type, and the engine's own tests cover those.
  const std::string kernel = TestDevice() == "cpu" ? "vector" : "auto";
  const auto server =
      Must(ServerProcess::Start({TestData("golden.gguf"), "--kernel", kernel, "--tensors", R"(\.weight$)"}));
  RawClient client(server->address());
  ASSERT_EQ(Must(client.List()).models(0).weights_size(), 29);
  for (const TypeInfo& type : AllTypes()) {
    const std::string name(type.name);
    const std::vector<std::byte> decoded = Must(golden.ReadAll(*golden.Find(name + ".expected")));
    const std::vector<float> x = RandomActivations(64 * 512, 1);
    const ExpectedProduct expected = ReferenceProduct({{.rows = 16, .columns = 512}, decoded}, {.tokens = 64}, x);
    const v1::ComputeResponse response = Must(client.Call(MulMat(name + ".weight", MakeTensor({64, 512}, x))));
    EXPECT_LE(ProductError(expected, ValuesOf(response)), kBound) << name;
  }
}

class MoeTest : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    server = Must(ServerProcess::Start({TestData("moe.gguf"), "--tensors", R"(\.weight$)"}));
  }
  static void TearDownTestSuite() { server.reset(); }

  std::vector<float> Floats(const std::string& name) { return Must(moe_.ReadFloats(*moe_.Find(name))); }
  v1::Tensor Input(const std::string& name) { return MakeTensor(moe_.Find(name)->shape, Floats(name)); }

  std::vector<int32_t> Ids(const std::string& name) {
    std::vector<int32_t> ids(7 * 4);
    CHECK_OK(moe_.Read(*moe_.Find(name), 0, std::as_writable_bytes(std::span(ids))));
    return ids;
  }

  // The worst relative distance of any `width` consecutive results.
  double Distance(const v1::StreamRequest& request, const std::string& expected_name, uint32_t width) {
    const v1::ComputeResponse response = Must(client_.Call(request));
    EXPECT_THAT(response.y().shape(), ElementsAreArray(moe_.Find(expected_name)->shape));
    const std::vector<float> expected = Floats(expected_name);
    return FfnError(std::vector<double>(expected.begin(), expected.end()), ValuesOf(response), width);
  }

  v1::StreamRequest Ffn() {
    return ExpertFfn("blk.0", MakeTensor({7, 256}, Floats("input.x")), Ids("input.ids"),
                     Floats("input.router_weights"));
  }

  static inline std::unique_ptr<ServerProcess> server;
  const GgufModel moe_ = Must(GgufModel::Open(TestData("moe.gguf")));
  RawClient client_{server->address()};
  const std::string gate_ = "blk.0.ffn_gate_exps.weight";
  const std::string up_ = "blk.0.ffn_up_exps.weight";
  const std::string down_ = "blk.0.ffn_down_exps.weight";
};

TEST_F(MoeTest, BatchedMulMat) {
  EXPECT_LE(Distance(MulMat(gate_, Input("input.batch3")), "expected.mul_mat.batch3", 256), kBound);
  EXPECT_LE(Distance(MulMat("batch.weight", Input("input.batch4")), "expected.mul_mat.batch4", 120), kBound);
}

TEST_F(MoeTest, MulMatId) {
  for (const auto& [weight, x, ids, expected] : {std::tuple{gate_, "input.x", "input.ids", "shared"},
                                                 {down_, "input.x_slots", "input.ids", "per_slot"},
                                                 {up_, "input.x_pairs", "input.ids", "pairs"},
                                                 {down_, "input.x_slots", "input.ids_dup", "dup"}}) {
    EXPECT_LE(Distance(MulMatId(weight, Input(x), Ids(ids)), std::string("expected.mul_mat_id.") + expected, 256),
              kBound)
        << expected;
  }
}

TEST_F(MoeTest, ExpertFfnWithEveryActivationAndPrecision) {
  for (const auto& [activation, name] : {std::pair{Activation::kSwiglu, "swiglu"},
                                         {Activation::kGeglu, "geglu"},
                                         {Activation::kGegluErf, "geglu_erf"},
                                         {Activation::kReglu, "reglu"},
                                         {Activation::kSwigluOai, "swiglu_oai"}}) {
    for (const Precision precision : {Precision::kDefault, Precision::kExact, Precision::kInt8}) {
      v1::StreamRequest request = Ffn();
      request.mutable_expert_ffn()->set_activation(ToProto(activation));
      request.mutable_expert_ffn()->set_omit_biases(activation != Activation::kSwigluOai);
      request.mutable_expert_ffn()->mutable_options()->set_precision(ToProto(precision));
      EXPECT_LE(Distance(request, std::string("expected.ffn.") + name, 256), FfnErrorBound(precision))
          << name << " at precision " << static_cast<int>(precision);
    }
  }
}

TEST_F(MoeTest, ExpertFfnTakesNamedWeightsAndGuessesNoActivation) {
  v1::StreamRequest request = Ffn();
  EXPECT_THAT(client_.Call(request), FailsWith(absl::StatusCode::kInvalidArgument, "architecture \"fixture\""));
  v1::ExpertFfnRequest& ffn = *request.mutable_expert_ffn();
  ffn.set_activation(v1::ACTIVATION_SWIGLU_OAI);
  ffn.mutable_weights()->mutable_gate()->set_name(gate_);
  ffn.mutable_weights()->mutable_up()->set_name(up_);
  ffn.mutable_weights()->mutable_down()->set_name(down_);
  EXPECT_LE(Distance(request, "expected.ffn.swiglu_oai", 256), FfnErrorBound(Precision::kDefault));
}

// The weights are uploaded: "ones" is Q8_0 [64, 4096], and in "experts", [8, 64, 256], expert e is all e + 1.
class TrafficTest : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    server = Must(ServerProcess::Start({}));
    v1::UploadManifest manifest;
    manifest.set_name("traffic");
    std::vector<std::vector<std::byte>> weights;
    const auto add = [&](const std::string& name, const Dimensions& shape, std::vector<std::byte> bytes) {
      *manifest.add_weights() = Manifest("", "Q8_0", shape).weights(0);
      manifest.mutable_weights()->rbegin()->set_name(name);
      weights.push_back(std::move(bytes));
    };
    std::vector<std::byte> experts;
    for (int8_t e = 0; e < 8; ++e) std::ranges::copy(ConstantQ8(64 * 256, e + 1), std::back_inserter(experts));
    add("experts", {8, 64, 256}, experts);
    add("ones", {64, 4096}, ConstantQ8(64 * 4096, 1));
    add("tall", {7168, 32}, ConstantQ8(7168 * 32, 1));
    add("random", {128, 1024}, RandomWeightBytes({.type = WeightType::kQ8_0, .rows = 128, .columns = 1024}, 1));
    CHECK_OK(RawClient(server->address()).Upload(manifest, weights, 1 << 16).status());
  }
  static void TearDownTestSuite() { server.reset(); }

  std::vector<float> Run(const v1::StreamRequest& request) { return ValuesOf(Must(client_.Call(request))); }

  // Sends the requests at once, each on its own stream, and repeats that until the first has shared its product.
  std::vector<v1::ComputeResponse> RunTogether(const std::vector<v1::StreamRequest>& requests) {
    std::deque<RawClient::Stream> streams;
    while (streams.size() < requests.size()) streams.emplace_back(client_);
    std::vector<v1::ComputeResponse> responses(requests.size());
    EXPECT_TRUE(Eventually([&] {
      for (size_t i = requests.size(); i-- > 0;) streams[i].Send(requests[i]);
      for (size_t i = 0; i < requests.size(); ++i) responses[i] = Must(Outcome(streams[i].Receive()));
      return responses[0].batch_requests() > 1;
    }));
    return responses;
  }

  static inline std::unique_ptr<ServerProcess> server;
  RawClient client_{server->address()};
};

TEST_F(TrafficTest, ConcurrentRequestsShareADispatchAndEachGetsItsOwnRows) {
  std::vector<v1::StreamRequest> requests(32);
  for (uint64_t i = 0; i < 32; ++i) requests[i] = MulMat("ones", Filled({1 + i % 3, 4096}, i));
  const auto excess = [&] {
    return server->Metric("quern_batch_requests_sum") - server->Metric("quern_batch_requests_count");
  };
  const double before = excess();
  const std::vector<v1::ComputeResponse> responses = RunTogether(requests);
  for (uint64_t i = 0; i < 32; ++i) EXPECT_EQ(ValuesOf(responses[i]), std::vector<float>((1 + i % 3) * 64, 4096 * i));
  EXPECT_GT(excess(), before);
}

TEST_F(TrafficTest, NotANumberStaysWithItsSender) {
  std::vector<v1::StreamRequest> requests;
  for (int i = 0; i < 8; ++i) {
    for (const float value : {1.F, NAN, INFINITY}) requests.push_back(MulMat("ones", Filled({2, 4096}, value)));
  }
  const std::vector<v1::ComputeResponse> responses = RunTogether(requests);
  for (size_t i = 0; i < responses.size(); ++i) {
    for (const float value : ValuesOf(responses[i])) ASSERT_TRUE(i % 3 == 0 ? value == 4096 : !std::isfinite(value));
  }
  for (const uint64_t tokens : {10, 2, 10}) EXPECT_THAT(Run(MulMat("ones", Filled({tokens, 4096}, 32))), Each(131072));
}

TEST_F(TrafficTest, ReproducibleResultsIgnoreTheirBatchMates) {
  std::vector<v1::StreamRequest> requests;
  for (uint64_t i = 0; i < 24; ++i) {
    const uint64_t tokens = 1 + i % 8;
    requests.push_back(MulMat("random", MakeTensor({tokens, 1024}, RandomActivations(tokens * 1024, i))));
    requests.back().mutable_mul_mat()->mutable_options()->set_reproducible(true);
  }
  const std::vector<v1::ComputeResponse> responses = RunTogether(requests);
  for (size_t i = 0; i < requests.size(); ++i) EXPECT_EQ(ValuesOf(responses[i]), Run(requests[i])) << i;
}

TEST_F(TrafficTest, IdsMayRepeatOrBePadding) {
  for (const uint64_t tokens : {1, 16, 256}) {
    std::vector<float> x;
    std::vector<int32_t> ids;
    std::vector<float> expected;
    for (uint64_t token = 0; token < tokens; ++token) {
      for (const auto& [id, input, result] :
           {std::tuple{5, 1, 1536}, {2, 2, 1536}, {5, 3, 4608}, {5, 4, 6144}, {-1, 5, 0}}) {
        ids.push_back(id);
        x.insert(x.end(), 256, input);
        expected.insert(expected.end(), 64, result);
      }
    }
    EXPECT_EQ(Run(MulMatId("experts", MakeTensor({tokens, 5, 256}, x), ids)), expected);
  }
}

TEST_F(TrafficTest, HalfFloatsTravelBothWays) {
  for (const ElementType type : {ElementType::kF16, ElementType::kBF16}) {
    v1::StreamRequest request = MulMat("ones", MakeTensor({3, 4096}, std::vector(3 * 4096, 0.5F), type));
    request.mutable_mul_mat()->mutable_options()->set_result_type(ToProto(type));
    const v1::ComputeResponse response = Must(client_.Call(request));
    EXPECT_EQ(response.y().type(), ToProto(type));
    EXPECT_EQ(ValuesOf(response), std::vector(3 * 64, 2048.F));
  }
}

TEST_F(TrafficTest, RepliesPassGrpcsDefaultLimitAndStopAtOurs) {
  EXPECT_EQ(Run(MulMatId("tall", Filled({19, 32}, 1), std::vector(19 * 8, 0))), std::vector(19 * 8 * 7168, 32.F));
  const double submissions = server->Metric("quern_batch_tokens_count");
  EXPECT_THAT(client_.Call(MulMatId("tall", Filled({80, 32}, 1), std::vector(80 * 1024, 0))),
              FailsWith(absl::StatusCode::kResourceExhausted, "--max-reply-bytes"));
  EXPECT_EQ(server->Metric("quern_batch_tokens_count"), submissions);
}

}  // namespace
}  // namespace quern
