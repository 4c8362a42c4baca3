// quern-server as an operator meets it: flags, exits and signals.
#include <csignal>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/shared_memory.h"
#include "tests/server/raw_client.h"
#include "tests/support/eventually.h"
#include "tests/support/server_process.h"
#include "tests/support/status.h"

namespace quern {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

std::string Succeeds(const std::vector<std::string>& arguments) {
  ServerProcess server(arguments);
  EXPECT_EQ(server.Wait(), 0) << server.Output();
  return server.Output();
}

// Returns the last line of the output, which must name the cause.
std::string Fails(const std::vector<std::string>& arguments) {
  ServerProcess server(arguments);
  EXPECT_THAT(server.Wait(), testing::AnyOf(1, 2)) << server.Output();
  const std::vector<std::string> lines = absl::StrSplit(server.Output(), '\n', absl::SkipEmpty());
  return lines.empty() ? "" : lines.back();
}

std::string Plain() { return TestData("files/plain.gguf"); }

TEST(ProgramTest, DescribesDevicesAndMemoryNeedsWithoutServing) {
  EXPECT_THAT(Succeeds({"--list-devices"}), HasSubstr("kernels: "));
  EXPECT_THAT(Succeeds({"--help"}), HasSubstr("QUERN_MAX_QUEUED_BYTES"));
  // A dry run opens no device, and counts a split model once however it is named.
  const std::string needs =
      Succeeds({"--dry-run", "--device", "99", "--tensors", "^[ab].weight", TestData("files/split-00001-of-00003.gguf"),
                TestData("files/split-00002-of-00003.gguf")});
  EXPECT_THAT(needs,
              testing::MatchesRegex("split: 2 weights .4 other[^\n]*492 bytes in the file[^\n]*\ntotal: [^\n]*\n"));
}

TEST(ProgramTest, FailsWithOneLineThatNamesTheCause) {
  const TempFolder folder;
  WriteFile(folder / "cut.gguf", ReadFile(Plain()).substr(0, 1000));
  EXPECT_THAT(Fails({folder / "cut.gguf"}), HasSubstr("cut.gguf: the file ends at byte 1000"));
  EXPECT_THAT(Fails({folder / "absent.gguf"}), HasSubstr("absent.gguf"));
  EXPECT_THAT(Fails({TestData("files/big_endian.gguf")}), HasSubstr("byte order"));
  fs::copy(TestData("files/unicode.gguf"), folder / "plain.gguf");
  EXPECT_THAT(Fails({Plain(), folder / "plain.gguf", "--tensors", "^a.weight"}),
              HasSubstr("model \"plain\" is loaded"));
  EXPECT_THAT(Fails({"--tensors", "("}), HasSubstr("--tensors"));
  EXPECT_THAT(Fails({Plain(), "--tensors", "mistyped"}), HasSubstr("matches no weight"));
  EXPECT_THAT(Fails({"--model-dir", folder / "absent"}), HasSubstr("--model-dir"));
  EXPECT_THAT(Fails({"--max-reply-bytes", "3GiB"}), HasSubstr("--max-reply-bytes"));
  EXPECT_THAT(Fails({"--listen", "50051"}), HasSubstr("HOST:PORT"));
  EXPECT_THAT(Fails({"--kernel", "fastest"}), HasSubstr("fastest"));
  EXPECT_THAT(Fails({"--device", "99"}), HasSubstr("99"));
}

TEST(ProgramTest, ListensBeyondLoopbackOnlyWhenToldTo) {
  // These are dry runs, so that no port is opened whatever the outcome.
  for (const std::string address : {"0.0.0.0:0", "[::]:0", "127.example:0"}) {
    EXPECT_THAT(Fails({"--dry-run", "--listen", address}), HasSubstr("--insecure"));
    Succeeds({"--dry-run", "--listen", address, "--insecure"});
  }
}

TEST(ProgramTest, ServesDescribesItselfAndKeepsItsAddresses) {
  const auto server = Must(ServerProcess::Start({"--max-reply-bytes", "64MiB", TestData("files/no_tensors.gguf")}));
  RawClient client(server->address());
  EXPECT_EQ(Must(client.Health()), "SERVING");
  EXPECT_EQ(Must(client.List()).models(0).name(), "no_tensors");
  grpc::ClientContext context;
  v1::DescribeServerResponse description;
  ASSERT_OK(FromGrpc(client.compute->DescribeServer(&context, {}, &description)));
  EXPECT_EQ(description.limits().max_reply_bytes(), 64 << 20);
  EXPECT_THAT(description.device().kernels(), testing::Contains("tiled"));
  EXPECT_EQ(server->Metric(absl::StrCat(R"(quern_build_info{version=")", description.version(), R"("})")), 1);
  EXPECT_EQ(server->Metric(R"(quern_requests_total{call="ExpertFfn",code="UNAVAILABLE"})"), 0);

  for (const std::string& socket : {server->shm_socket(), ShmGrpcPath(server->shm_socket())}) {
    EXPECT_TRUE(fs::is_socket(socket));
    EXPECT_EQ(fs::status(socket).permissions() & ~fs::perms::owner_all, fs::perms::none);
  }
  EXPECT_THAT(Fails({"--listen", server->address()}), HasSubstr("cannot listen on --listen"));
  EXPECT_THAT(Fails({"--metrics-listen", server->metrics_address()}), HasSubstr("cannot listen on --metrics-listen"));
}

TEST(ProgramTest, StopsCleanlyWithStreamsOpen) {
  // Polling is forced on, so that this path runs in the real program on any device.
  const auto server = Must(ServerProcess::Start({Plain(), "--tensors", "a.weight", "--poll-us", "500"}));
  RawClient client(server->address());
  RawClient::Stream stream(client);
  stream.Send(MulMat("a.weight", Filled({64}, 1)));
  EXPECT_OK(Outcome(stream.Receive()));
  EXPECT_EQ(server->Stop(), 0) << server->Output();
  EXPECT_THAT(stream.Finish(/*half_close=*/false), FailsWith(absl::StatusCode::kUnavailable, "stopping"));
  EXPECT_FALSE(fs::exists(server->shm_socket()));
}

TEST(ProgramTest, StopsCleanlyWhileLoading) {
  ServerProcess server({TestData("golden.gguf")});
  ASSERT_TRUE(Eventually([&] { return fs::exists(server.shm_socket()); }));
  EXPECT_EQ(server.Stop(), 0) << server.Output();
}

TEST(ProgramTest, RestartsOverTheSocketsOfAKilledServer) {
  const auto killed = Must(ServerProcess::Start({}));
  kill(killed->pid(), SIGKILL);
  ASSERT_EQ(killed->Wait(), 128 + SIGKILL);
  const auto next = Must(ServerProcess::Start({"--shm-socket", killed->shm_socket()}));
  EXPECT_EQ(Must(RawClient("unix:" + ShmGrpcPath(killed->shm_socket())).Health()), "SERVING");
}

}  // namespace
}  // namespace quern
