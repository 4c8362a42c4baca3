#include "server/server.h"

#include <arpa/inet.h>

#include <filesystem>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "server/clock.h"

namespace quern {
namespace {

// Polling takes a core for the scheduler and one for the network, which a small machine or lavapipe needs for itself.
constexpr uint32_t kCoresToPoll = 4;
constexpr uint32_t kPollMicros = 2000;
// Two slices of bulk work and a short job of its own keep an interactive request under a millisecond.
constexpr uint32_t kSliceMicros = 250;
constexpr uint32_t kSoftwareSliceMicros = 20'000;

SchedulerOptions Timing(const ServerOptions& options, const DeviceDescription& device) {
  const bool can_poll = !device.software && UsableCores() >= kCoresToPoll;
  return {.slice = absl::Microseconds(options.slice_us.value_or(device.software ? kSoftwareSliceMicros : kSliceMicros)),
          .poll = absl::Microseconds(options.poll_us.value_or(can_poll ? kPollMicros : 0))};
}

std::string HostOf(const std::string& address) { return address.substr(0, address.rfind(':')); }

absl::Status CheckAddress(std::string_view flag, const std::string& address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon != std::string::npos && colon > 0 && absl::SimpleAtoi(address.substr(colon + 1), &port) && port < 65536) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(flag, " is ", Quoted(address), "; expected HOST:PORT"));
}

bool IsLoopback(const std::string& host) {
  in_addr ip{};
  return host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &ip) == 1 && ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET);
}

}  // namespace

absl::Status CheckOptions(const ServerOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckAddress("--listen", options.listen));
  if (!options.insecure && !IsLoopback(HostOf(options.listen))) {
    return absl::InvalidArgumentError(
        absl::StrCat("--listen ", Quoted(options.listen),
                     " is not a loopback address, and anyone who reaches it could read, replace and unload the models;"
                     " add --insecure if the network is trusted"));
  }
  if (!options.metrics_listen.empty()) {
    ABSL_RETURN_IF_ERROR(CheckAddress("--metrics-listen", options.metrics_listen));
  }
  std::error_code ignored;
  if (!options.model_dir.empty() && !std::filesystem::is_directory(options.model_dir, ignored)) {
    return absl::InvalidArgumentError(absl::StrCat("--model-dir ", Quoted(options.model_dir), " is not a folder"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options, Engine& engine,
                                                      DeviceLostHandler on_device_lost) {
  ABSL_RETURN_IF_ERROR(CheckOptions(options));
  std::unique_ptr<Server> server(new Server(options, engine, std::move(on_device_lost)));
  ABSL_RETURN_IF_ERROR(server->Listen());
  return server;
}

Server::Server(const ServerOptions& options, Engine& engine, DeviceLostHandler on_device_lost)
    : options_(options),
      timing_(Timing(options, engine.device())),
      on_device_lost_(std::move(on_device_lost)),
      metrics_(engine.device()),
      scheduler_(engine, *this, timing_),
      frontend_(engine, store_, scheduler_, metrics_, options.limits),
      backend_{options_, timing_.poll, tensor_filter_, engine, store_, frontend_, metrics_} {}

absl::Status Server::Listen() {
  ABSL_ASSIGN_OR_RETURN(tensor_filter_, MakeTensorFilter(options_.tensors));
  // First, because it finds a live server at that path, whose second socket gRPC would replace without asking.
  if (!options_.shm_socket.empty()) {
    ABSL_ASSIGN_OR_RETURN(shm_, ShmServer::Start(backend_));
  }
  ABSL_ASSIGN_OR_RETURN(grpc_, GrpcServer::Start(backend_));
  address_ = absl::StrCat(HostOf(options_.listen), ":", grpc_->port());
  if (options_.metrics_listen.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const int port, metrics_.Serve(options_.metrics_listen, [this] { return ReadGauges(); }));
  metrics_address_ = absl::StrCat(HostOf(options_.metrics_listen), ":", port);
  return absl::OkStatus();
}

absl::Status Server::BeginServing(std::span<const ModelFile> files, absl::FunctionRef<bool()> cancelled) {
  for (const ModelFile& file : files) {
    ABSL_RETURN_IF_ERROR(
        LoadModelFile(file, /*replace=*/false, backend_.engine, store_, options_.load_threads, cancelled).status());
  }
  frontend_.Enter(ServerPhase::kServing);
  grpc_->AnnouncePhase();
  return absl::OkStatus();
}

Server::~Server() {
  frontend_.Enter(ServerPhase::kStopping);
  const absl::Time deadline = Now() + absl::Seconds(options_.grace_seconds);
  const auto drained = [&] { return frontend_.queued_bytes() == 0; };
  if (grpc_ != nullptr) grpc_->AnnouncePhase();
  WaitUntil(drained, deadline);
  if (grpc_ != nullptr) grpc_->Stop(deadline);
  if (shm_ != nullptr) shm_->Stop();
  scheduler_.Stop();
  // gRPC may let go of a reply's buffer, which is the engine's, a moment after its connection has closed.
  WaitUntil(drained, absl::InfiniteFuture());
  metrics_.StopServing();
}

Gauges Server::ReadGauges() const {
  return {.ready = frontend_.phase() == ServerPhase::kServing,
          .models = store_.List().size(),
          .queued_requests = scheduler_.jobs(),
          .queued_bytes = frontend_.queued_bytes(),
          .shm_bytes = shm_ == nullptr ? 0 : shm_->mapped_bytes(),
          .memory = backend_.engine.memory()};
}

void Server::DeviceLost(const absl::Status& cause) {
  frontend_.Enter(ServerPhase::kStopping);
  on_device_lost_(cause);
}

}  // namespace quern
