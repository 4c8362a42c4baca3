// Compute calls over each transport.
#include <netinet/in.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "absl/strings/str_cat.h"
#include "proto/descriptor.h"
#include "tests/client/fixture.h"

namespace quern::client {
namespace {

using enum absl::StatusCode;
using ::testing::Each;
using ::testing::ElementsAre;

constexpr float kUntouched = -12345;

void FreezeServer() {
  kill(SharedServer().pid(), SIGSTOP);
  waitpid(SharedServer().pid(), nullptr, WUNTRACED);
}

void ThawServer() { kill(SharedServer().pid(), SIGCONT); }

// A model whose one weight, "w", has `rows` rows that each pick out the input's first element times `factor`.
class Picker {
 public:
  static constexpr uint32_t kColumns = 32;

  explicit Picker(float factor, uint32_t rows = 8) : values_(size_t{rows} * kColumns), rows_(rows) {
    for (size_t row = 0; row < rows; ++row) values_[row * kColumns] = factor;
  }

  ModelSource Source() const {
    return {.name = "picker",
            .weights = {WeightInMemory("w", {rows_, kColumns}, {.rows = rows_, .columns = kColumns},
                                       std::as_bytes(std::span(values_)))}};
  }

 private:
  std::vector<float> values_;
  uint32_t rows_;
};

// A call on a Picker whose token t starts with `first` + t.
struct Picking {
  explicit Picking(float first, uint64_t tokens = 1, uint64_t rows = 8)
      : x{std::vector<float>(tokens * Picker::kColumns), {tokens, Picker::kColumns}}, y(tokens * rows, kUntouched) {
    for (size_t token = 0; token < tokens; ++token)
      x.values[token * Picker::kColumns] = first + static_cast<float>(token);
  }

  Call AsCall() {
    return {
        .model = "picker", .operation = MulMat{"w"}, .x = x.AsInput(), .y = Into(y), .precision = Precision::kExact};
  }

  bool IsRight(float factor = 1) const {
    const size_t rows = y.size() / x.shape[0];
    for (size_t i = 0; i < y.size(); ++i) {
      if (y[i] != factor * x.values[i / rows * Picker::kColumns]) return false;
    }
    return true;
  }

  Array<> x;
  std::vector<float> y;
};

class Calls : public testing::TestWithParam<std::string> {
 protected:
  ~Calls() override { Client({SharedServer().address()}).Unload("picker").IgnoreError(); }

  static Options For(const ServerProcess& server) {
    return {.address = GetParam() == "shm" ? "shm:" + server.shm_socket() : server.address(),
            .unary = GetParam() == "unary",
            .max_polling_threads = OnPollingThreads() ? 2U : 0U};
  }

  static Call FfnCall(const ExpertFfn& ffn, const Array<>& x, std::vector<float>& y) {
    return {.model = "moe", .operation = ffn, .x = {x.AsInput().bytes, {7, 256}}, .y = Into(y)};
  }

  Client client_{For(SharedServer())};
};

TEST_P(Calls, BatchedMulMatMatchesTheGoldenResult) {
  const Array x = Golden("input.batch3"), expected = Golden("expected.mul_mat.batch3");
  std::vector<float> y(expected.values.size());
  const Call call{.operation = MulMat{kGate}, .x = x.AsInput(), .y = Into(y), .precision = Precision::kExact};
  EXPECT_EQ(Must(client_.ResultShape(call)), expected.shape);
  EXPECT_EQ(Must(client_.Run(call)).shape, expected.shape);
  EXPECT_LT(Distance(expected, y), 1e-5);
}

TEST_P(Calls, MulMatIdMatchesTheGoldenResultWholeAndInParts) {
  const Array x = Golden("input.x_slots"), expected = Golden("expected.mul_mat_id.dup");
  const Array ids = Golden<int32_t>("input.ids_dup");
  for (const uint64_t part_bytes : {1 << 20, 1}) {
    Options options = For(SharedServer());
    options.min_part_bytes = part_bytes;
    Client client(options);
    std::vector<float> y(expected.values.size());
    const Call call{
        .operation = MulMatId{kDown, ids.AsIds()}, .x = x.AsInput(), .y = Into(y), .precision = Precision::kExact};
    EXPECT_EQ(Must(client.ResultShape(call)), expected.shape);
    EXPECT_EQ(Must(client.Run(call)).shape, expected.shape);
    EXPECT_LT(Distance(expected, y), 1e-5);
  }
}

TEST_P(Calls, FfnMatchesTheGoldenResultsByLayerAndByWeights) {
  const Array x = Golden("input.x"), router_weights = Golden("input.router_weights");
  const Array ids = Golden<int32_t>("input.ids");
  std::vector<float> y(x.values.size());
  ASSERT_OK(client_.Run(FfnCall({"blk.0", ids.AsIds(), router_weights.values, Activation::kSwigluOai}, x, y)));
  EXPECT_LT(Distance(Golden("expected.ffn.swiglu_oai"), y), FfnErrorBound(Precision::kDefault));

  Options in_parts = For(SharedServer());
  in_parts.min_part_bytes = 1;
  const ExpertFfn named{FfnWeights{kGate, kUp, kDown}, ids.AsIds(), router_weights.values, Activation::kGeglu, true};
  ASSERT_OK(Client(in_parts).Run(FfnCall(named, x, y)));
  EXPECT_LT(Distance(Golden("expected.ffn.geglu"), y), FfnErrorBound(Precision::kDefault));
}

TEST_P(Calls, CarriesSixteenBitElementsAndNoTokensAtAll) {
  ASSERT_OK(client_.Upload(Picker(2).Source()));
  Picking picking(3, 2);
  const std::vector<std::byte> x = FromFloats(ElementType::kF16, picking.x.values);
  std::vector<std::byte> y(picking.y.size() * 2);
  Call call = picking.AsCall();
  call.x = {x, picking.x.shape, ElementType::kF16};
  call.y = {y, ElementType::kBF16};
  ASSERT_OK(client_.Run(call));
  picking.y = ToFloats(ElementType::kBF16, y);
  EXPECT_TRUE(picking.IsRight(2));

  EXPECT_THAT(Must(client_.Run(Picking(0, 0).AsCall())).shape, ElementsAre(0, 8));
}

TEST_P(Calls, BlockingCallsOfManyThreadsGetTheirOwnResults) {
  ASSERT_OK(client_.Upload(Picker(1).Source()));
  std::vector<std::jthread> threads(8);
  for (size_t thread = 0; thread < threads.size(); ++thread) {
    threads[thread] = std::jthread([this, thread] {
      for (size_t round = 0; round < 20; ++round) {
        Picking picking(static_cast<float>(thread * 1000 + round * 10), 1 + round % 3);
        ASSERT_OK(client_.Run(picking.AsCall()));
        EXPECT_TRUE(picking.IsRight());
      }
    });
  }
}

TEST_P(Calls, MoreAsynchronousCallsThanARingHoldsAllEndBeforeTheClientDoes) {
  ASSERT_OK(client_.Upload(Picker(1).Source()));
  std::vector<Picking> pickings;
  pickings.reserve(600);
  for (int i = 0; i < 600; ++i) pickings.emplace_back(static_cast<float>(i), 1 + i % 100);
  std::atomic<size_t> succeeded = 0;
  {
    Options options = For(SharedServer());
    options.threads = 1;
    options.streams_per_thread = 2;
    Client client(options);
    for (Picking& picking : pickings) {
      client.Start(picking.AsCall(), [&](const absl::StatusOr<Reply>& reply) { succeeded += reply.ok(); });
    }
  }
  EXPECT_EQ(succeeded, pickings.size());
  EXPECT_TRUE(std::ranges::all_of(pickings, [](const Picking& picking) { return picking.IsRight(); }));
}

TEST_P(Calls, AResultPastGrpcsDefaultLimitArrivesWholeAndInParts) {
  ASSERT_OK(client_.Upload(Picker(1, 4096).Source()));
  for (const uint32_t threads : {1, 4}) {
    Options options = For(SharedServer());
    options.threads = threads;
    Client client(options);
    // The small call first, so that the session in shared memory has to grow.
    for (const uint64_t tokens : {1, 301}) {
      Picking picking(1, tokens, 4096);
      EXPECT_THAT(Must(client.Run(picking.AsCall())).shape, ElementsAre(tokens, 4096));
      EXPECT_TRUE(picking.IsRight());
    }
  }
}

TEST_P(Calls, ACallbackMayMakeABlockingCallInParts) {
  ASSERT_OK(client_.Upload(Picker(1).Source()));
  Options options = For(SharedServer());
  options.min_part_bytes = 1;
  Picking first(1, 9), second(100, 9);
  {
    Client client(options);
    client.Start(first.AsCall(), [&](const absl::StatusOr<Reply>&) { EXPECT_OK(client.Run(second.AsCall())); });
  }
  EXPECT_TRUE(first.IsRight());
  EXPECT_TRUE(second.IsRight());
}

TEST_P(Calls, ABadCallIsExplainedAndTheNextOneWorks) {
  ASSERT_OK(client_.Upload(Picker(1).Source()));
  Picking picking(5);
  Call call = picking.AsCall();
  call.operation = MulMat{"absent"};
  EXPECT_THAT(client_.Run(call), FailsWith(kNotFound, "absent"));
  EXPECT_THAT(client_.ResultShape(call), FailsWith(kNotFound, "absent"));

  call = picking.AsCall();
  call.y.bytes = call.y.bytes.first(16);
  EXPECT_THAT(client_.Run(call), FailsWith(kInvalidArgument, "32"));
  EXPECT_THAT(std::span(picking.y).subspan(4), Each(kUntouched));
  std::vector<float> too_large(9);
  call.y = Into(too_large);
  EXPECT_THAT(client_.Run(call), FailsWith(kInvalidArgument, "36"));

  ASSERT_OK(client_.Run(picking.AsCall()));
  EXPECT_TRUE(picking.IsRight());
}

TEST_P(Calls, AFaultInOnePartNamesItsTokens) {
  const Array x = Golden("input.x");
  Array ids = Golden<int32_t>("input.ids");
  ids.values.back() = 8;
  Options options = For(SharedServer());
  options.min_part_bytes = 1;
  std::vector<float> y(ids.values.size() * 256);
  EXPECT_THAT(Client(options).Run({.operation = MulMatId{kUp, ids.AsIds()}, .x = x.AsInput(), .y = Into(y)}),
              FailsWith(kInvalidArgument, "tokens 5 to 6"));
}

TEST_P(Calls, AReplacedModelIsRefusedUntilItIsUnpinned) {
  ASSERT_OK(client_.Upload(Picker(1).Source()));
  Picking picking(7);
  ASSERT_OK(client_.Run(picking.AsCall()));
  ASSERT_OK(client_.Upload(Picker(2).Source(), {.replace = true}));
  EXPECT_THAT(client_.Run(picking.AsCall()), FailsWith(kFailedPrecondition, "picker"));
  client_.Unpin("picker");
  ASSERT_OK(client_.Run(picking.AsCall()));
  EXPECT_TRUE(picking.IsRight(2));
}

TEST_P(Calls, ALateReplyDoesNotTouchTheBufferOfAnExpiredCall) {
  ASSERT_OK(client_.Upload(Picker(1).Source()));
  Picking first(1), expired(2), last(3);
  ASSERT_OK(client_.Run(first.AsCall()));
  Call call = expired.AsCall();
  call.timeout = absl::Milliseconds(200);
  FreezeServer();
  EXPECT_THAT(client_.Run(call), FailsWith(kDeadlineExceeded, ""));
  ThawServer();
  ASSERT_OK(client_.Run(last.AsCall()));
  EXPECT_TRUE(last.IsRight());
  EXPECT_THAT(expired.y, Each(kUntouched));
}

TEST_P(Calls, AShortDeadlineHoldsWhileTheThreadWaitsForALongOne) {
  ASSERT_OK(client_.Upload(Picker(1).Source()));
  Options options = For(SharedServer());
  options.threads = 1;
  Picking patient(1), hasty(2);
  {
    Client client(options);
    FreezeServer();
    client.Start(patient.AsCall(), [](const absl::StatusOr<Reply>& reply) { EXPECT_OK(reply); });
    absl::SleepFor(absl::Milliseconds(50));
    Call call = hasty.AsCall();
    call.timeout = absl::Milliseconds(50);
    client.Start(call, [](const absl::StatusOr<Reply>& reply) {
      EXPECT_THAT(reply, FailsWith(kDeadlineExceeded, ""));
      ThawServer();
    });
  }
  EXPECT_TRUE(patient.IsRight());
}

TEST_P(Calls, SurvivesARestartAndReportsAnAbsentServer) {
  // A port that is bound without listening refuses connections, and stays free for a server that names it.
  const Descriptor reserved(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int yes = 1;
  sockaddr_in bound{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof bound;
  ASSERT_EQ(setsockopt(reserved.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes), 0);
  ASSERT_EQ(bind(reserved.get(), reinterpret_cast<sockaddr*>(&bound), size), 0);
  ASSERT_EQ(getsockname(reserved.get(), reinterpret_cast<sockaddr*>(&bound), &size), 0);

  const TempFolder folder;
  const std::vector<std::string> arguments = {"--listen", absl::StrCat("127.0.0.1:", ntohs(bound.sin_port)),
                                              "--shm-socket", folder / "shm"};
  const std::string address = GetParam() == "shm" ? "shm:" + arguments[3] : arguments[1];
  Client client({.address = address, .unary = GetParam() == "unary"});
  Picking picking(1);
  EXPECT_THAT(client.Run(picking.AsCall()), FailsWith(kUnavailable, address));
  for (int life = 0; life < 2; ++life) {
    const auto server = Must(ServerProcess::Start(arguments));
    EXPECT_THAT(client.Run(picking.AsCall()), FailsWith(kNotFound, "picker"));
    ASSERT_OK(client.Upload(Picker(1).Source()));
    picking = Picking(static_cast<float>(life));
    ASSERT_OK(client.Run(picking.AsCall()));
    EXPECT_TRUE(picking.IsRight());
  }
  EXPECT_THAT(client.Run(picking.AsCall()), FailsWith(kUnavailable, address));
}

TEST_P(Calls, AnOversizedRequestFailsAlone) {
  const auto server = Must(ServerProcess::Start({"--max-request-bytes", "65536"}));
  Options options = For(*server);
  options.threads = 1;
  Picking before(1), oversized(2, 1000), after(3);
  {
    Client client(options);
    ASSERT_OK(client.Upload(Picker(1).Source()));
    client.Start(before.AsCall(), [](const absl::StatusOr<Reply>& reply) { EXPECT_OK(reply); });
    client.Start(oversized.AsCall(), [](const absl::StatusOr<Reply>& reply) {
      EXPECT_THAT(reply, FailsWith(kResourceExhausted, "65536"));
    });
    client.Start(after.AsCall(), [](const absl::StatusOr<Reply>& reply) { EXPECT_OK(reply); });
  }
  EXPECT_TRUE(before.IsRight());
  EXPECT_TRUE(after.IsRight());
}

INSTANTIATE_TEST_SUITE_P(, Calls, testing::Values("stream", "unary", "shm"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace quern::client
