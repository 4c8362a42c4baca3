#include <grpcpp/generic/generic_stub.h>

#include <deque>
#include <future>
#include <map>
#include <thread>

#include "grpc/health/v1/health.grpc.pb.h"
#include "kernels/formats/gguf_writer.h"
#include "kernels/formats/reference.h"
#include "kernels/formats/synthetic.h"
#include "tests/server/service_fixture.h"

namespace quern {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;
using ComputeTest = ServiceTest;

template <typename Change>
v1::StreamRequest With(v1::StreamRequest request, Change change) {
  change(request);
  return request;
}

TEST_F(ComputeTest, BadRequestsNameTheirFaultOnEveryPath) {
  Start();
  const v1::Tensor x = Filled({1, 256}, 1);
  const v1::StreamRequest experts = MulMatId("experts", x, {0, 1});
  const v1::StreamRequest ffn = With(ExpertFfn("", x, {0}, {1}), [](auto& r) {
    r.mutable_expert_ffn()->mutable_weights()->mutable_up()->set_name("experts");
    r.mutable_expert_ffn()->mutable_weights()->mutable_down()->set_name("experts");
  });
  const auto shaped = [](const Dimensions& shape) { return MakeTensor(shape, {}); };
  const std::vector<std::tuple<v1::StreamRequest, absl::StatusCode, std::string>> cases = {
      {MulMat("absent\n", x), kNotFound, R"(weight.name is "absent\n")"},
      {MulMat("", x), kInvalidArgument, "weight.name is empty"},
      {With(Small(), [](auto& r) { r.mutable_mul_mat()->mutable_model()->set_name("other"); }), kNotFound, "\"toy\""},
      {With(Small(), [](auto& r) { r.mutable_mul_mat()->mutable_model()->set_digest(1); }), kFailedPrecondition,
       "model.digest is 0000000000000001"},
      {With(Small(), [](auto& r) { r.mutable_mul_mat()->mutable_weight()->set_digest(1); }), kFailedPrecondition,
       "weight.digest"},
      {With(Small(), [](auto& r) { r.mutable_mul_mat()->mutable_x()->set_type(static_cast<v1::ElementType>(99)); }),
       kInvalidArgument, "x.type is 99"},
      {With(Small(), [](auto& r) { r.mutable_mul_mat()->mutable_x()->set_data(std::string(1023, 0)); }),
       kInvalidArgument, "x.data has 1023 bytes; expected 1024"},
      {MulMat("ones", shaped({})), kInvalidArgument, "x.shape is []"},
      {MulMat("ones", Filled({256, 2}, 1)), kInvalidArgument, "transposed"},
      {MulMat("ones", shaped({1ULL << 32, 1ULL << 32, 256})), kInvalidArgument, "more than 2^64"},
      {MulMat("ones", shaped(Dimensions(100, 0))), kInvalidArgument, "100 dimensions"},
      {MulMat("experts", x), kInvalidArgument, "expected 3 dimensions"},
      {MulMat("experts", Filled({6, 1, 256}, 1)), kInvalidArgument, "multiples of [4]"},
      {MulMatId("experts", x, {0, 4}), kInvalidArgument, "has 4 at token 0, slot 1; expected 0 to 3"},
      {MulMatId("experts", x, {0, -2}), kInvalidArgument, "has -2 at token 0, slot 1"},
      {MulMatId("experts", x, {0, INT32_MIN}), kInvalidArgument, "token 0, slot 1"},
      {MulMatId("experts", x, {0, INT32_MAX}), kInvalidArgument, "token 0, slot 1"},
      {MulMatId("experts", x, {}), kInvalidArgument, "ids.shape is [1, 0]"},
      {MulMatId("experts", x, std::vector(1025, 0)), kInvalidArgument, "U from 1 to 1024"},
      {MulMatId("experts", Filled({1, 2, 256}, 1), {0, 1, 2}), kInvalidArgument, "multiple of 2"},
      {MulMatId("experts", shaped({1, 0, 256}), {0}), kInvalidArgument, "R above 0"},
      {With(experts, [](auto& r) { r.mutable_mul_mat_id()->clear_ids(); }), kInvalidArgument, "ids is absent"},
      {With(experts, [](auto& r) { r.mutable_mul_mat_id()->mutable_ids()->add_values(0); }), kInvalidArgument,
       "ids.values has 3 elements; expected 2"},
      {ExpertFfn("", x, {0}, {1}), kInvalidArgument, "layer and weights"},
      {ExpertFfn("blk.9", x, {0}, {1}), kNotFound, "blk.9.ffn_up_exps.weight"},
      {ffn, kInvalidArgument, "expected [4, 512, 64]"},
  };
  RawClient::Stream stream(*client_);
  for (const auto& [request, code, text] : cases) {
    EXPECT_THAT(client_->Call(request), FailsWith(code, text));
    stream.Send(request);
    EXPECT_THAT(Outcome(stream.Receive()), FailsWith(code, text));
  }
  stream.Send({});
  EXPECT_THAT(Outcome(stream.Receive()), FailsWith(kInvalidArgument, "operation is absent"));
  EXPECT_THAT(engine_.submissions(), testing::IsEmpty());
  stream.Send(Small());
  EXPECT_THAT(Outcome(stream.Receive()), Gives(256));
  EXPECT_OK(stream.Finish());
  EXPECT_EQ(Metric(R"(quern_requests_total{call="MulMat",code="NOT_FOUND"})"), 4);
  EXPECT_TRUE(MetricReaches("quern_queued_bytes", 0));
}

TEST_F(ComputeTest, AMessageThatCannotBeParsedIsAnError) {
  Start();
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  const auto call =
      grpc::GenericStub(client_->channel).PrepareCall(&context, "/quern.v1.ComputeService/Stream", &queue);
  const auto await = [&] {
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
  };
  call->StartCall(this);
  await();
  const grpc::Slice garbage(std::string("\xFF\xFF\xFF"));
  call->Write(grpc::ByteBuffer(&garbage, 1), this);
  await();
  grpc::Status status;
  call->Finish(&status, this);
  await();
  EXPECT_THAT(FromGrpc(status), FailsWith(kInvalidArgument, "not a valid quern.v1.StreamRequest"));
}

TEST_F(ComputeTest, ResultsKeepTheInputsShapeAndNoTokensIsNoWork) {
  Start();
  EXPECT_THAT(Must(client_->Call(MulMat("ones", Filled({0, 256}, 1)))).y().shape(), ElementsAre(0, 64));
  EXPECT_THAT(Must(client_->Call(MulMat("experts", Filled({1ULL << 40, 0, 256}, 1)))).y().shape(),
              ElementsAre(1ULL << 40, 0, 64));
  EXPECT_THAT(Must(client_->Call(MulMatId("experts", Filled({0, 256}, 1), {}))).y().shape(), ElementsAre(0, 1, 64));
  EXPECT_THAT(engine_.submissions(), testing::IsEmpty());
  EXPECT_THAT(Must(client_->Call(MulMat("ones", Filled({256}, 1)))).y().shape(), ElementsAre(64));
  const v1::ComputeResponse deep = Must(client_->Call(MulMat("ones", Filled({2, 1, 3, 256}, 1))));
  EXPECT_THAT(deep.y().shape(), ElementsAre(2, 1, 3, 64));
  EXPECT_EQ(deep.y().data().size(), 6 * 64 * 4);  // The engine's buffer is larger.
}

TEST_F(ComputeTest, AnFfnIsFoundByLayerWithItsArchitecturesActivationAndBiases) {
  GgufWriter writer;
  writer.AddString("general.architecture", "gpt-oss");
  std::deque<std::vector<std::byte>> bytes;
  const auto add = [&](const std::string& name, uint32_t experts, uint32_t rows, uint32_t columns) {
    WeightSpec spec{.type = WeightType::kQ8_0, .matrices = experts, .rows = rows, .columns = columns};
    bytes.push_back(RandomWeightBytes(spec, bytes.size()));
    spec.bias = RandomActivations(size_t{experts} * rows, bytes.size());
    writer.AddTensor(name + ".weight", spec.type, {experts, rows, columns}, bytes.back());
    writer.AddFloats(name + ".bias", {experts, rows}, spec.bias);
    return WeightView{spec, bytes.back()};
  };
  const FfnView merged{.up = add("blk.0.ffn_gate_up_exps", 3, 128, 32),
                       .down = add("blk.0.ffn_down_exps", 3, 32, 64),
                       .activation = Activation::kSwigluOai};
  const FfnView dense{add("blk.0.ffn_gate", 1, 64, 32), add("blk.0.ffn_up", 1, 64, 32),
                      add("blk.0.ffn_down", 1, 32, 64), Activation::kSwigluOai};
  add("blk.1.ffn_up", 1, 64, 32);
  add("blk.1.ffn_down", 1, 32, 64);
  ASSERT_OK(writer.Write(folder_ / "ffn.gguf"));
  Start();
  ASSERT_OK(client_->Unload("toy"));
  ASSERT_OK(client_->Load("ffn"));

  // Enough tokens to be cut into several submissions, each with its own ids and router weights.
  const std::vector<float> x = RandomActivations(500 * 32, 1);
  const std::vector<int32_t> ids = RandomIds(500, 2, 3, 0, 2);
  const std::vector<float> router = RandomActivations(ids.size(), 3);
  const v1::Tensor input = MakeTensor({500, 32}, x);
  const Routing routing{.tokens = 500, .slots = 2, .ids = ids, .router_weights = router};
  const auto run = [&](const v1::StreamRequest& request) { return ValuesOf(Must(client_->Call(request))); };
  EXPECT_LT(FfnError(ReferenceFfn(merged, routing, x), run(ExpertFfn("blk.0", input, ids, router)), 32), 1e-6);
  EXPECT_GT(engine_.submissions().size(), 1);
  EXPECT_LT(FfnError(ReferenceFfn(dense, {.tokens = 500}, x), run(ExpertFfn("blk.0", input, {}, {})), 32), 1e-6);
  EXPECT_THAT(client_->Call(ExpertFfn("blk.0", input, ids, {})), FailsWith(kInvalidArgument, "router_weights has 0"));
  EXPECT_THAT(client_->Call(ExpertFfn("blk.1", input, {}, {})), FailsWith(kNotFound, "blk.1.ffn_gate.weight"));
}

TEST_F(ComputeTest, ClientsShareOneProductBesideABadRequest) {
  Start();
  Occupy();
  std::deque<std::future<absl::StatusOr<v1::ComputeResponse>>> calls;
  for (int i = 0; i < 8; ++i) {
    calls.push_back(std::async(std::launch::async, [this, i] {
      return RawClient(server_->address()).Call(MulMatId("experts", Filled({1, 256}, i), {i % 4}));
    }));
  }
  ASSERT_TRUE(MetricReaches("quern_queued_requests", 3 + 8));
  EXPECT_THAT(client_->Call(MulMatId("experts", Filled({1, 256}, 1), {4})), FailsWith(kInvalidArgument, "slot 0"));
  engine_.Release();
  for (int i = 0; i < 8; ++i) {
    const absl::StatusOr<v1::ComputeResponse> response = calls[i].get();
    ASSERT_THAT(response, Gives(256 * i * (i % 4 + 1)));
    EXPECT_EQ(response->batch_requests(), 8);
  }
  EXPECT_EQ(Metric("quern_batch_requests_count"), 3 + 1);
  EXPECT_EQ(Metric("quern_operations_total"), 2 * 64 * 256 * (121 + 8));
  EXPECT_EQ(Metric("quern_weight_read_bytes_total"), 64 * 272 * (3 + 4));
}

TEST_F(ComputeTest, ManyBusyStreamsEachGetTheirOwnAnswers) {
  Start();
  std::deque<std::jthread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([this, thread] {
      RawClient client(server_->address());
      RawClient::Stream stream(client);
      std::map<uint64_t, int> answers;
      // More than the server reads ahead.
      const std::jthread sender([&] {
        for (int tag = 0; tag < 400; ++tag) stream.Send(Small(1000 * thread + tag), tag);
      });
      for (int i = 0; i < 400; ++i) {
        const v1::StreamResponse response = stream.Receive();
        EXPECT_THAT(Outcome(response), Gives(256. * (1000. * thread + response.tag())));
        EXPECT_EQ(++answers[response.tag()], 1);
      }
    });
  }
}

TEST_F(ComputeTest, ExpiredAndAbandonedRequestsAreNotDispatched) {
  Start();
  Occupy();
  const v1::StreamRequest hasty = With(Small(), [](auto& r) { r.set_timeout_micros(1000); });
  RawClient::Stream stream(*client_);
  for (int i = 0; i < 100; ++i) stream.Send(hasty);
  for (int i = 0; i < 100; ++i) EXPECT_THAT(Outcome(stream.Receive()), FailsWith(kDeadlineExceeded, "queued"));
  EXPECT_EQ(client_->Call(With(Small(), [](auto& r) { r.set_timeout_micros(50'000); })).status().code(),
            kDeadlineExceeded);
  ASSERT_TRUE(MetricReaches("quern_queued_requests", 3));
  {
    RawClient::Stream abandoned(*client_);
    abandoned.Send(Small());
    ASSERT_TRUE(MetricReaches("quern_queued_requests", 4));
  }
  ASSERT_TRUE(MetricReaches("quern_queued_requests", 3));
  engine_.Release();
  EXPECT_THAT(client_->Call(Small()), Gives(256));
  EXPECT_EQ(engine_.submissions().size(), 4);
}

TEST_F(ComputeTest, LimitsAreNamedAndTheQueueRecovers) {
  options_.limits = {.max_request_bytes = 1 << 18, .max_reply_bytes = 1 << 17, .max_queued_bytes = 1 << 19};
  Start();
  EXPECT_THAT(client_->Call(MulMat("ones", Filled({257, 256}, 1))), FailsWith(kResourceExhausted, "262144"));
  EXPECT_THAT(client_->Call(MulMatId("experts", Filled({1, 256}, 1), std::vector(513, 0))),
              FailsWith(kResourceExhausted, "--max-reply-bytes is 131072"));
  Occupy();
  const v1::StreamRequest large = MulMat("ones", Filled({200, 256}, 1));
  auto admitted = std::async(std::launch::async, [&] { return client_->Call(large); });
  ASSERT_TRUE(MetricReaches("quern_queued_requests", 4));
  EXPECT_THAT(client_->Call(large), FailsWith(kResourceExhausted, "--max-queued-bytes is 524288 and it is full"));
  engine_.Release();
  EXPECT_THAT(admitted.get(), Gives(256));
  occupier_.reset();
  ASSERT_TRUE(MetricReaches("quern_queued_bytes", 0));
  EXPECT_THAT(client_->Call(large), Gives(256));
}

TEST_F(ComputeTest, StalledClientsHoldBoundedMemoryAndDelayNobody) {
  Start();
  std::deque<RawClient::Stream> idle;
  for (int i = 0; i < 256; ++i) idle.emplace_back(*client_);
  grpc::ClientContext upload_context;
  const auto upload = client_->admin->UploadModel(&upload_context);
  v1::UploadModelRequest manifest;
  *manifest.mutable_manifest() = Manifest("half", "F32", {4, 4});
  upload->Write(manifest);

  // Each reply has 256 KiB of zeros, 250 MiB in all, and none is read.
  std::optional<RawClient::Stream> deaf(*client_);
  for (int i = 0; i < 1000; ++i) deaf->Send(MulMatId("experts", Filled({1, 256}, 1), std::vector(1024, -1)));
  ASSERT_TRUE(Eventually([&] { return Metric("quern_queued_bytes") > 63 << 20; }));
  ASSERT_TRUE(MetricReaches("quern_queued_requests", 0));
  EXPECT_THAT(client_->Call(Small()), Gives(256));
  EXPECT_EQ(Must(client_->Health()), "SERVING");
  EXPECT_LT(Metric("quern_queued_bytes"), 66 << 20);
  deaf.reset();
  EXPECT_TRUE(MetricReaches("quern_queued_bytes", 0));
  upload_context.TryCancel();
}

TEST_F(ComputeTest, HealthFollowsTheServersLife) {
  namespace health = grpc::health::v1;
  Listen();
  grpc::ClientContext context;
  const auto watch = health::Health::NewStub(client_->channel)->Watch(&context, {});
  const auto next_status = [&] {
    health::HealthCheckResponse response;
    watch->Read(&response);
    return response.status();
  };
  EXPECT_EQ(next_status(), health::HealthCheckResponse::NOT_SERVING);
  EXPECT_EQ(Must(client_->Health()), "NOT_SERVING");
  EXPECT_THAT(client_->Call(Small()), FailsWith(kUnavailable, "still loading"));
  ASSERT_OK(server_->BeginServing({}, [] { return false; }));
  EXPECT_EQ(next_status(), health::HealthCheckResponse::SERVING);
  EXPECT_EQ(Must(client_->Health("quern.v1.ComputeService")), "SERVING");
  EXPECT_EQ(client_->Health("other").status().code(), kNotFound);
  server_.reset();
  EXPECT_EQ(next_status(), health::HealthCheckResponse::NOT_SERVING);
  EXPECT_EQ(watch->Finish().error_code(), grpc::StatusCode::UNAVAILABLE);
}

TEST_F(ComputeTest, StoppingFinishesAdmittedWorkAndRefusesTheRest) {
  Start();
  Occupy();
  RawClient::Stream stream(*client_);
  stream.Send(Small(2));
  auto unary = std::async(std::launch::async, [&] { return client_->Call(Small(3)); });
  ASSERT_TRUE(MetricReaches("quern_queued_requests", 5));
  const std::jthread stopper([&] { server_.reset(); });
  EXPECT_TRUE(Eventually([&] { return Must(client_->Health()) == "NOT_SERVING"; }));
  EXPECT_THAT(client_->Call(Small()), FailsWith(kUnavailable, "stopping"));
  engine_.Release();
  EXPECT_THAT(unary.get(), Gives(768));
  EXPECT_THAT(Outcome(stream.Receive()), Gives(512));
  EXPECT_THAT(stream.Finish(/*half_close=*/false), FailsWith(kUnavailable, "stopping"));
}

TEST_F(ComputeTest, AClientThatNeverReadsCannotKeepTheServerFromStopping) {
  options_.grace_seconds = 0;
  Start();
  RawClient::Stream deaf(*client_);
  for (int i = 0; i < 8; ++i) deaf.Send(MulMatId("experts", Filled({1, 256}, 1), std::vector(1024, -1)));
  ASSERT_TRUE(MetricReaches(R"(quern_requests_total{call="MulMatId",code="OK"})", 8));
  ASSERT_GT(Metric("quern_queued_bytes"), 0);
  server_.reset();
  EXPECT_EQ(engine_.memory().weight_bytes, 0);
}

TEST_F(ComputeTest, ALostDeviceFailsPendingCallsAndEndsReadiness) {
  Start();
  Occupy();
  auto queued = std::async(std::launch::async, [&] { return client_->Call(Small()); });
  ASSERT_TRUE(MetricReaches("quern_queued_requests", 4));
  engine_.LoseDevice();
  EXPECT_THAT(queued.get(), FailsWith(kUnavailable, "the GPU is lost"));
  EXPECT_THAT(Outcome(occupier_->Receive()), FailsWith(kUnavailable, "the GPU is lost"));
  EXPECT_TRUE(device_lost_);
  EXPECT_EQ(Must(client_->Health()), "NOT_SERVING");
  EXPECT_EQ(Metric("quern_ready"), 0);
}

}  // namespace
}  // namespace quern
