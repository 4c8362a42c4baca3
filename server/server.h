// A whole server on a given engine. main adds only the flags, the device and the signals.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/engine/engine.h"
#include "server/backend.h"
#include "server/models/model_file.h"
#include "server/options.h"
#include "server/rpc/grpc_server.h"
#include "server/scheduling/scheduler.h"
#include "server/shm/shm_server.h"

namespace quern {

// Refuses options that are unsafe or cannot work, before anything slow is done.
absl::Status CheckOptions(const ServerOptions& options);

class Server : private SchedulerObserver {
 public:
  // Called at most once, on the scheduler's thread. The server then refuses all work and should be destroyed.
  using DeviceLostHandler = std::function<void(const absl::Status& cause)>;

  // Listens, answering health checks with NOT_SERVING until BeginServing. The engine outlives the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options, Engine& engine,
                                                       DeviceLostHandler on_device_lost);

  // Refuses new work, finishes what was admitted within the grace period, and cancels the rest.
  ~Server() override;

  // Loads the first models, unless `cancelled` returns true, and then admits requests.
  absl::Status BeginServing(std::span<const ModelFile> files, absl::FunctionRef<bool()> cancelled);

  // With the ports that were chosen for 0. The second is empty if metrics are off.
  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }

 private:
  Server(const ServerOptions& options, Engine& engine, DeviceLostHandler on_device_lost);
  absl::Status Listen();
  Gauges ReadGauges() const;

  void Submitted(std::span<const Product> products) override { metrics_.CountProducts(products); }
  void Completed(const Submission& submission) override { metrics_.CountSubmission(submission); }
  void DeviceLost(const absl::Status& cause) override;

  const ServerOptions options_;
  const SchedulerOptions timing_;
  const DeviceLostHandler on_device_lost_;
  NameFilter tensor_filter_;
  Metrics metrics_;
  ModelStore store_;
  Scheduler scheduler_;
  Frontend frontend_;
  const Backend backend_;
  std::unique_ptr<ShmServer> shm_;
  std::unique_ptr<GrpcServer> grpc_;
  std::string address_;
  std::string metrics_address_;
};

}  // namespace quern
