// quern-kernel-bench: docs/performance.md describes the method.
#include <CLI/CLI.hpp>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <regex>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "bench/kernels/peer.h"
#include "bench/kernels/report.h"
#include "bench/kernels/sweep.h"

namespace quern::bench {
namespace {

constexpr const char* kQuickFilter = "^(dense Q4_K 14336|experts Q4_K 768.*uniform)";

struct Options {
  EngineOptions engine;
  std::vector<std::string> peer_libraries;
  std::string filter = "^(dense|experts|types|unseen)";
  uint64_t seed = 1;
  Precision precision = Precision::kDefault;
  bool reproducible = false;
  bool without_matrices = false;
  std::string json_file;
  std::string chart_file;
  std::string sweep_file;
};

absl::StatusOr<std::unique_ptr<VulkanEngine>> Open(const Options& options) {
  return VulkanEngine::Open(options.engine, [&](DeviceFacts& facts) {
    if (options.without_matrices) facts.RemoveMatrices();
  });
}

absl::Status Compare(const Options& options, std::span<const Cell> cells) {
  std::vector<std::string> peers;
  peers.reserve(options.peer_libraries.size());
  for (const std::string& library : options.peer_libraries) {
    peers.emplace_back(absl::StripPrefix(std::filesystem::path(library).stem().string(), "lib"));
  }
  ABSL_ASSIGN_OR_RETURN(const auto peer_times, MeasurePeers(options.peer_libraries, cells));
  ABSL_ASSIGN_OR_RETURN(const auto engine, Open(options));
  const std::string device = absl::StrCat(engine->device().name, ", ", engine->device().driver);
  std::cout << device << '\n';

  PrintHeader(peers);
  QuernRunner runner(*engine);
  std::vector<Result> results;
  absl::Status verdict;
  for (size_t i = 0; i < cells.size(); ++i) {
    const Workload workload(cells[i]);
    runner.SetUp(cells[i], workload);
    const Plan plan = runner.weight().PlanFor({runner.census(), options.precision, options.reproducible});
    Result& result = results.emplace_back(Result{cells[i], workload.bytes(), workload.flops(), workload.FloorSeconds(),
                                                 plan.Describe(), plan.seconds, runner.Time(plan)});
    for (const std::vector<Measurement>& times : peer_times) result.peers.push_back(times[i]);
    PrintRow(result);
    if (result.quern.error > ProductErrorBound(options.precision)) {
      verdict.Update(absl::DataLossError(absl::StrCat("wrong result for ", cells[i].Name())));
    }
  }
  PrintSummary(results, peers);
  for (const auto& [file, write] :
       {std::pair(options.json_file, &WriteJson), std::pair(options.chart_file, &WriteChart)}) {
    if (file.empty()) continue;
    std::ofstream out(file);
    write(results, peers, device, out);
    if (!out.flush()) verdict.Update(absl::ErrnoToStatus(errno, file));
  }
  return verdict;
}

absl::Status Run(const Options& options) {
  std::vector<Cell> cells = AllCells(options.seed);
  const std::regex filter(options.filter);
  std::erase_if(cells, [&](const Cell& cell) { return !std::regex_search(cell.Name(), filter); });
  if (cells.empty()) return absl::InvalidArgumentError(absl::StrCat("no cell matches ", options.filter));
  if (options.sweep_file.empty()) return Compare(options, cells);

  ABSL_ASSIGN_OR_RETURN(const auto engine, Open(options));
  std::ofstream csv(options.sweep_file);
  if (!csv) return absl::ErrnoToStatus(errno, options.sweep_file);
  return Sweep(*engine, cells, options.precision, csv) ? absl::OkStatus()
                                                       : absl::DataLossError("some launches gave wrong results");
}

}  // namespace
}  // namespace quern::bench

int main(int argc, char** argv) {
  using quern::Precision;
  quern::bench::Options options;
  CLI::App app("Times Quern's kernels, beside back ends of ggml if any are named, and checks every result.");
  app.add_option("--device", options.engine.device, "gpu, cpu or an index")->capture_default_str();
  app.add_option("--kernel", options.engine.kernel, "auto, vector, tiled, coopmat or coopmat2")->capture_default_str();
  app.add_flag("--no-matrices", options.without_matrices, "Plan as for a GPU without matrix units");
  app.add_option("--pipeline-cache", options.engine.pipeline_cache, "A file that keeps compiled pipelines");
  app.add_option("--peer", options.peer_libraries, "A ggml back-end library, such as libggml-cuda.so")
      ->check(CLI::ExistingFile);
  app.add_option("--filter", options.filter, "A regular expression for cell names; ^cliff sweeps N by ones")
      ->capture_default_str();
  app.add_flag_callback(
      "--quick", [&] { options.filter = quern::bench::kQuickFilter; }, "Only one dense and one expert weight");
  app.add_option("--seed", options.seed, "Draws the unseen family")->capture_default_str();
  app.add_option("--precision", options.precision, "default, exact or int8")
      ->transform(CLI::CheckedTransformer(std::map<std::string, Precision>{
          {"default", Precision::kDefault}, {"exact", Precision::kExact}, {"int8", Precision::kInt8}}));
  app.add_flag("--reproducible", options.reproducible, "Plan so that a token's bits do not depend on its batch");
  app.add_option("--json", options.json_file, "Also write the results to this file");
  app.add_option("--chart", options.chart_file, "Also draw the first weight's times into this SVG file");
  app.add_option("--sweep", options.sweep_file,
                 "Instead, time every launch that the planner knows, into this CSV file");
  CLI11_PARSE(app, argc, argv);

  absl::Status status;
  try {
    status = Run(options);
  } catch (const std::regex_error& error) {
    status = absl::InvalidArgumentError(absl::StrCat("--filter: ", error.what()));
  }
  if (!status.ok()) std::cerr << "quern-kernel-bench: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
