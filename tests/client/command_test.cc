// The `quern` program, as a user runs it.
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/npy.h"
#include "tests/client/fixture.h"

namespace quern::client {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;

class Command : public testing::Test {
 protected:
  // Runs in the test's folder, and returns the exit status.
  int Quern(const std::string& arguments) {
    const int status = std::system(  // NOLINT(bugprone-command-processor): a shell is how users run it.
        absl::StrFormat("cd '%s' && QUERN_SERVER=%s '%s' %s >out 2>err", folder_.path().string(), address_,
                        SiblingProgram("quern").string(), arguments)
            .c_str());
    out_ = ReadFile(folder_ / "out");
    err_ = ReadFile(folder_ / "err");
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  void Succeeds(const std::string& arguments) {
    EXPECT_EQ(Quern(arguments), 0) << arguments;
    EXPECT_EQ(err_, "");
  }

  void Fails(const std::string& arguments, const std::string& cause, int status = 1) {
    EXPECT_EQ(Quern(arguments), status) << arguments;
    EXPECT_THAT(err_, HasSubstr(cause));
    EXPECT_EQ(std::ranges::count(err_, '\n'), 1) << err_;
  }

  void Save(const std::string& file, const Array<>& array) {
    CHECK_OK(WriteNpy(folder_ / file, array.shape, array.values));
  }

  // As int64, which is what NumPy's argsort gives.
  void SaveIds(const std::string& file, const Array<int32_t>& ids) {
    const std::string header =
        absl::StrFormat("{'descr': '<i8', 'fortran_order': False, 'shape': (%s)}\n", absl::StrJoin(ids.shape, ", "));
    const std::vector<int64_t> wide(ids.values.begin(), ids.values.end());
    WriteFile(folder_ / file,
              std::string("\x93NUMPY\1") + '\0' + static_cast<char>(header.size()) + '\0' + header +
                  std::string(reinterpret_cast<const char*>(wide.data()), wide.size() * sizeof(int64_t)));
  }

  double DistanceOfOutput(const std::string& golden) {
    const NpyArray<float> y = Must(ReadNpy<float>(folder_ / "y.npy"));
    const Array expected = Golden(golden);
    EXPECT_THAT(y.shape, testing::ElementsAreArray(expected.shape));
    return Distance(expected, y.values);
  }

  TempFolder folder_;
  std::string address_ = SharedServer().address();
  std::string out_;
  std::string err_;
};

TEST_F(Command, ListsEachWeightAsJsonAndAsATable) {
  Succeeds("list --json");
  const json weights = json::parse(out_);
  const auto down = std::ranges::find_if(weights, [](const json& weight) { return weight["name"] == kDown; });
  ASSERT_NE(down, weights.end());
  EXPECT_EQ((*down)["model"], "moe");
  EXPECT_EQ((*down)["type"], "Q6_K");
  EXPECT_EQ((*down)["shape"], json({8, 256, 256}));
  EXPECT_EQ((*down)["file_bytes"], 8 * 256 * 210);
  EXPECT_GE((*down)["resident_bytes"], 8 * 256 * 210);
  Succeeds("list");
  EXPECT_THAT(out_, testing::ContainsRegex("ffn_down_exps.weight +Q6_K +\\[8, 256, 256\\]"));
}

TEST_F(Command, ComputesTheGoldenResultsFromNpyFiles) {
  Save("batch.npy", Golden("input.batch4"));
  Succeeds("mulmat --weight batch.weight --input batch.npy --output y.npy --precision exact");
  EXPECT_LT(DistanceOfOutput("expected.mul_mat.batch4"), 1e-5);

  Save("x.npy", {Golden("input.x").values, {7, 256}});
  SaveIds("ids.npy", Golden<int32_t>("input.ids"));
  Succeeds(
      absl::StrCat("mulmat --model moe --input x.npy --ids ids.npy --output y.npy --reproducible --weight ", kGate));
  EXPECT_LT(DistanceOfOutput("expected.mul_mat_id.shared"), ProductErrorBound(Precision::kDefault));

  Save("w.npy", Golden("input.router_weights"));
  Succeeds(
      "ffn --layer blk.0 --input x.npy --ids ids.npy --router-weights w.npy --activation swiglu_oai --output y.npy "
      "--server shm:" +
      SharedServer().shm_socket());
  EXPECT_LT(DistanceOfOutput("expected.ffn.swiglu_oai"), FfnErrorBound(Precision::kDefault));
}

TEST_F(Command, AFailureIsOneLineAndKeepsTheOldOutput) {
  Save("x.npy", {std::vector<float>(7 * 256), {7, 256}});
  Save("w.npy", {Golden("input.router_weights").values, {4, 7}});
  SaveIds("ids.npy", Golden<int32_t>("input.ids"));
  WriteFile(folder_ / "y.npy", "precious");
  Fails("mulmat --weight absent --input x.npy --output y.npy", "absent");
  Fails("mulmat --weight batch.weight --input x.npy --output y.npy", "INVALID_ARGUMENT");
  Fails("mulmat --weight batch.weight --input y.npy --output y.npy", "y.npy: it is not a .npy file");
  Fails("ffn --layer blk.0 --input x.npy --ids ids.npy --router-weights w.npy --output y.npy", "[4, 7]");
  Fails("ffn --layer blk.0 --input x.npy --ids ids.npy --output y.npy", "--router-weights", 2);
  Fails("mulmat --weight w --input x.npy --output y.npy --precision high", "high", 2);
  Fails("upload x.npy", "x.npy");
  Fails("health --server unix:absent", "unix:absent");
  Fails("health --server http://127.0.0.1:1", "expected HOST:PORT or shm:PATH");
  EXPECT_EQ(ReadFile(folder_ / "y.npy"), "precious");
}

TEST_F(Command, UploadsLoadsAndUnloads) {
  const auto server = Must(ServerProcess::Start({"--model-dir", TestData("files")}));
  address_ = server->address();
  Succeeds("health");
  Succeeds(absl::StrFormat("upload '%s'", TestData("files/split-00002-of-00003.gguf").string()));
  EXPECT_THAT(out_, HasSubstr("\"split\": 6 weights"));
  Fails("load unicode --name split", "ALREADY_EXISTS");
  Succeeds("load unicode --name split --replace");
  Succeeds("list");
  EXPECT_THAT(out_, HasSubstr("größe"));
  Succeeds("unload split");
  Succeeds("list --json");
  EXPECT_EQ(json::parse(out_), json::array());
}

TEST_F(Command, BenchChecksEachOperationAndRemovesItsModel) {
  Succeeds("bench --preset small --tokens 1,3 --concurrency 1,5 --warmup 0 --seconds 0 --json");
  const json report = json::parse(out_);
  EXPECT_GT(report["upload"]["bytes"], 0);
  EXPECT_EQ(report["runs"].size(), 5 * 2 * 2);
  for (const json& run : report["runs"]) {
    EXPECT_EQ(run["calls"], run["clients"]);
    EXPECT_GT(run["error"], 0);
    EXPECT_LE(run["error"], run["error_bound"]);
  }
  EXPECT_EQ(Must(Client({address_}).ListModels()).size(), 1);
}

TEST_F(Command, BenchRunsAThousandStreamsAFixedRateAndANeighbour) {
  const std::string bench =
      absl::StrFormat("bench --gguf '%s' --warmup 0 --check 4 --json ", TestData("moe.gguf").string());
  Succeeds(bench + "--only ffn_up --seconds 0 --concurrency 1000");
  EXPECT_EQ(json::parse(out_)["runs"][0]["calls"], 1000);
  Succeeds(bench + "--only ffn_up --seconds 0.25 --rate 20 --unary");
  EXPECT_THAT(json::parse(out_)["runs"][0]["calls"].get<int>(), testing::AllOf(testing::Ge(1), testing::Le(5)));
  Succeeds(bench + "--op ffn --seconds 0 --beside 9 --server shm:" + SharedServer().shm_socket());
  EXPECT_EQ(json::parse(out_)["runs"][1]["tokens"], 9);
}

}  // namespace
}  // namespace quern::client
