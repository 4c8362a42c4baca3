// What Prometheus sees. docs/server.md lists the series.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/engine/engine.h"
#include "server/requests/request.h"

namespace quern {

struct CallRecord {
  std::optional<RequestKind> kind;
  Transport transport;
  absl::StatusCode code;
  absl::Duration queue_time;  // Infinite if it never reached the GPU.
  absl::Duration total_time;
  uint64_t input_bytes;
  uint64_t output_bytes;
};

// What is read when Prometheus asks, rather than counted.
struct Gauges {
  bool ready;
  uint64_t models;
  uint64_t queued_requests;
  uint64_t queued_bytes;
  uint64_t shm_bytes;
  MemoryUse memory;
};

// Thread-safe.
class Metrics {
 public:
  explicit Metrics(const DeviceDescription& device);
  ~Metrics();

  // Serves /metrics at HOST:PORT until StopServing, and returns the port.
  absl::StatusOr<int> Serve(const std::string& address, std::function<Gauges()> gauges);
  void StopServing();

  void CountCall(const CallRecord& call);
  // For the calls that compute nothing. `method` is the RPC's name.
  void CountOtherCall(std::string_view method, absl::StatusCode code);
  void CountProducts(std::span<const Product> products);
  void CountSubmission(const Submission& submission);

 private:
  struct Series;

  std::shared_ptr<Series> series_;
};

}  // namespace quern
