#include "bench/kernels/report.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"

namespace quern::bench {
namespace {

// Zero where no peer has a figure.
double BestPeerSeconds(const Result& result) {
  double best = 0;
  for (const Measurement& peer : result.peers) {
    if (peer.seconds > 0 && (best == 0 || peer.seconds < best)) best = peer.seconds;
  }
  return best;
}

// Prints how many times as long `seconds` is than Quern's time, over those cells that have it.
void PrintRatio(std::string_view name, std::span<const Result* const> results,
                const std::function<double(const Result&)>& seconds) {
  double log_sum = 0, least = INFINITY;
  int count = 0;
  const Result* worst = nullptr;
  for (const Result* result : results) {
    const double ratio = seconds(*result) / result->quern.seconds;
    if (ratio == 0) continue;
    log_sum += std::log(ratio), ++count;
    if (ratio < least) least = ratio, worst = result;
  }
  if (worst)
    absl::PrintF("  %-12s %5.2fx over %3d cells, at least %.2fx (%s)\n", name, std::exp(log_sum / count), count, least,
                 worst->cell.Name());
}

void PrintSteepestStep(std::span<const Result> results) {
  double steepest = 0;
  const Result* where = nullptr;
  for (size_t i = 1; i < results.size(); ++i) {
    const Result &before = results[i - 1], &now = results[i];
    if (!now.cell.SameWeight(before.cell) || now.cell.tokens != before.cell.tokens + 1) continue;
    const double rise = now.quern.seconds / now.floor_seconds / (before.quern.seconds / before.floor_seconds);
    if (rise > steepest) steepest = rise, where = &now;
  }
  if (where)
    absl::PrintF("One more token raises time over floor by at most %.2fx (%s)\n", steepest, where->cell.Name());
}

}  // namespace

void PrintHeader(std::span<const std::string> peers) {
  absl::PrintF("%-50s %9s %6s %7s %6s %7s", "cell", "us", "GB/s", "TFLOP/s", "/floor", "error");
  for (const std::string& peer : peers) absl::PrintF(" %16s", peer);
  absl::PrintF("  plan\n");
}

void PrintRow(const Result& result) {
  const double seconds = result.quern.seconds;
  absl::PrintF("%-50s %9.1f %6.0f %7.1f %6.2f %7.0e", result.cell.Name(), seconds * 1e6, result.bytes / seconds / 1e9,
               result.flops / seconds / 1e12, seconds / result.floor_seconds, result.quern.error);
  for (const Measurement& peer : result.peers) {
    absl::PrintF(" %16s",
                 peer.seconds > 0 ? absl::StrFormat("%.1f %5.2fx", peer.seconds * 1e6, peer.seconds / seconds) : "-");
  }
  absl::PrintF("  %s\n", result.plan);
  std::fflush(stdout);
}

void PrintSummary(std::span<const Result> results, std::span<const std::string> peers) {
  for (auto first = results.begin(); first != results.end();) {
    const std::string& family = first->cell.family;
    std::vector<const Result*> quantized;
    for (; first != results.end() && first->cell.family == family; ++first) {
      if (Info(first->cell.spec.type).quantized()) quantized.push_back(&*first);
    }
    absl::PrintF("%s, quantized cells, Quern's speed as a multiple of:\n", family);
    for (size_t i = 0; i < peers.size(); ++i)
      PrintRatio(peers[i], quantized, [&](const Result& r) { return r.peers[i].seconds; });
    if (peers.size() > 1) PrintRatio("best peer", quantized, BestPeerSeconds);
    PrintRatio("H100 floor", quantized, &Result::floor_seconds);
  }
  PrintSteepestStep(results);
}

void WriteJson(std::span<const Result> results, std::span<const std::string> peers, const std::string& device,
               std::ostream& out) {
  nlohmann::ordered_json cells = nlohmann::json::array();
  for (const Result& result : results) {
    const Cell& cell = result.cell;
    nlohmann::ordered_json entry = {{"name", cell.Name()},
                                    {"family", cell.family},
                                    {"type", Info(cell.spec.type).name},
                                    {"shape", {cell.spec.matrices, cell.spec.rows, cell.spec.columns}},
                                    {"tokens", cell.tokens},
                                    {"bytes", result.bytes},
                                    {"flops", result.flops},
                                    {"floor_us", result.floor_seconds * 1e6},
                                    {"plan", result.plan},
                                    {"forecast_us", result.forecast_seconds * 1e6}};
    const auto add = [&](const std::string& name, const Measurement& measured) {
      if (measured.seconds > 0) entry[name] = {{"us", measured.seconds * 1e6}, {"error", measured.error}};
    };
    add("quern", result.quern);
    for (size_t i = 0; i < peers.size(); ++i) add(peers[i], result.peers[i]);
    cells.push_back(std::move(entry));
  }
  out << nlohmann::ordered_json{{"device", device}, {"cells", std::move(cells)}}.dump(1) << '\n';
}

}  // namespace quern::bench
