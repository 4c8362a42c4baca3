// The benchmark's table, summary and JSON.
#pragma once

#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "bench/kernels/workload.h"

namespace quern::bench {

struct Result {
  Cell cell;
  double bytes = 0;
  double flops = 0;
  double floor_seconds = 0;
  std::string plan;
  double forecast_seconds = 0;
  Measurement quern;
  std::vector<Measurement> peers;
};

void PrintHeader(std::span<const std::string> peers);
void PrintRow(const Result& result);
// Geometric means and worst cases of each family's quantized cells.
void PrintSummary(std::span<const Result> results, std::span<const std::string> peers);
void WriteJson(std::span<const Result> results, std::span<const std::string> peers, const std::string& device,
               std::ostream& out);

// Time against N as SVG, for those results that share the first one's weight.
void WriteChart(std::span<const Result> results, std::span<const std::string> peers, const std::string& device,
                std::ostream& out);

}  // namespace quern::bench
