// The real quern-server, on ports of its own choosing and on the device that QUERN_TEST_DEVICE names (default cpu).
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "tests/support/files.h"

namespace quern {

// QUERN_TEST_DEVICE, or "cpu".
std::string TestDevice();

// The value of one series, spelled as /metrics spells it: `quern_requests_total{call="MulMat",code="OK"}`.
// NaN if there is none. `address` is on 127.0.0.1.
double ScrapeMetric(const std::string& address, std::string_view series);

class ServerProcess {
 public:
  // Returns once the server is ready. If it exits first, the error holds its exit status and output.
  // `arguments` override the defaults, which travel as QUERN_* variables.
  static absl::StatusOr<std::unique_ptr<ServerProcess>> Start(const std::vector<std::string>& arguments);

  // Does not wait for the server to be ready, and leaves its addresses unknown.
  explicit ServerProcess(const std::vector<std::string>& arguments);

  // Fails the test unless a server that is still running stops cleanly.
  ~ServerProcess();

  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }
  std::string shm_socket() const { return folder_ / "shm"; }
  pid_t pid() const { return pid_; }

  double Metric(std::string_view series) const { return ScrapeMetric(metrics_address_, series); }

  // Standard output and error so far.
  std::string Output() const { return ReadFile(folder_ / "output"); }

  // Both return the exit status, or 128 plus the signal. Stop sends SIGTERM first.
  int Wait();
  int Stop();

 private:
  bool Exited();

  TempFolder folder_;
  pid_t pid_ = 0;
  std::optional<int> exit_status_;
  std::string address_;
  std::string metrics_address_;
};

}  // namespace quern
