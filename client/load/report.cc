#include "client/load/report.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"

namespace quern::load {

double Measurement::Percentile(double fraction) const {
  if (microseconds.empty()) return NAN;
  std::vector<float> times = microseconds;
  const auto rank = static_cast<ptrdiff_t>(std::ceil(fraction * static_cast<double>(times.size())));
  const auto place = times.begin() + std::max<ptrdiff_t>(rank, 1) - 1;
  std::ranges::nth_element(times, place);
  return *place;
}

double Measurement::MeanBatch() const {
  return static_cast<double>(batch_requests) / static_cast<double>(microseconds.size());
}

absl::Status Measurement::Verdict() const {
  if (failures > 0) {
    return {first_failure.code(), absl::StrFormat("%s (%d calls failed)", first_failure.message(), failures)};
  }
  if (error <= error_bound) return absl::OkStatus();
  return absl::DataLossError(absl::StrFormat("%s on %s is wrong: its error is %.2g, and the bound is %.2g", operation,
                                             absl::Utf8SafeCHexEscape(target), error, error_bound));
}

std::string TableHeader() {
  return absl::StrFormat("%-9s %-28s %-11s %6s %7s %8s %9s %9s %9s %6s %8s %6s\n", "operation", "target", "transport",
                         "tokens", "clients", "calls", "p50_us", "p99_us", "tokens/s", "batch", "error", "failed");
}

std::string TableRow(const Measurement& run) {
  return absl::StrFormat("%-9s %-28s %-11s %6d %7d %8d %9.1f %9.1f %9.0f %6.1f %8.1e %6d\n", run.operation,
                         absl::Utf8SafeCHexEscape(run.target), run.transport, run.tokens, run.clients,
                         run.microseconds.size(), run.Percentile(0.5), run.Percentile(0.99),
                         run.CallsPerSecond() * run.tokens, run.MeanBatch(), run.error, run.failures);
}

}  // namespace quern::load
