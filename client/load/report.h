// What one run of a load measured.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace quern::load {

struct Measurement {
  std::string operation;
  std::string target;
  std::string transport;
  uint32_t tokens = 0;
  uint32_t clients = 0;
  double seconds = 0;
  std::vector<float> microseconds;  // Of each call that succeeded.
  uint64_t batch_requests = 0;      // Summed over those calls.
  uint64_t failures = 0;
  absl::Status first_failure;
  double error = 0;
  double error_bound = 0;

  // The least time that `fraction` of the calls did not exceed.
  double Percentile(double fraction) const;
  double CallsPerSecond() const { return static_cast<double>(microseconds.size()) / seconds; }
  double MeanBatch() const;

  // Not OK if a call failed or a result was wrong.
  absl::Status Verdict() const;
};

std::string TableHeader();
std::string TableRow(const Measurement& run);

}  // namespace quern::load
