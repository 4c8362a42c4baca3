#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <memory>
#include <thread>
#include <vector>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/engine/engine.h"
#include "proto/tuning.h"
#include "server/flags.h"
#include "server/log.h"
#include "server/models/model_file.h"
#include "server/server.h"

namespace quern {
namespace {

constexpr double kGiB = 1 << 30;

absl::Status PrintDevices() {
  ABSL_ASSIGN_OR_RETURN(const std::vector<DeviceDescription> devices, ListDevices());
  if (devices.empty()) return absl::NotFoundError("Vulkan sees no device; is a driver installed?");
  for (const DeviceDescription& device : devices) {
    absl::PrintF("%d: %s%s\n   driver: %s\n   memory: %.1f GiB\n   subgroup size: %d\n", device.index, device.name,
                 device.software ? " (software)" : "", device.driver, device.memory_bytes / kGiB, device.subgroup_size);
    if (device.unusable_because.empty()) {
      absl::PrintF("   kernels: %s\n", absl::StrJoin(device.kernels, ", "));
    } else {
      absl::PrintF("   unusable: %s\n", device.unusable_because);
    }
  }
  return absl::OkStatus();
}

void PrintMemoryNeeds(const std::vector<ModelFile>& files) {
  uint64_t total = 0;
  for (const ModelFile& file : files) {
    absl::PrintF("%s: %d weights (%d other tensors skipped), %d bytes in the file, %d bytes on the GPU\n",
                 file.plan.name, file.plan.weights.size(), file.skipped_tensors, file.FileBytes(),
                 file.ResidentBytes());
    total += file.ResidentBytes();
  }
  absl::PrintF("total: %d bytes (%.2f GiB) of GPU memory for weights\n", total, total / kGiB);
}

// Runs before any thread starts. Returns the signals that stop the server, which no thread will then receive unasked.
sigset_t PrepareProcess() {
  KeepGrpcOnPollingThreads();
  KeepFreedPages();
  umask(S_IRWXG | S_IRWXO);  // Sockets and the pipeline cache are their owner's alone.
  // Each client is a descriptor or two, and the usual soft limit is 1024.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  signal(SIGPIPE, SIG_IGN);
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  return stop_signals;
}

absl::Status Serve(const ServerOptions& options, std::vector<ModelFile> files) {
  const sigset_t stop_signals = PrepareProcess();
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, OpenEngine(options.engine));
  Log("using ", engine->device().name, " (", engine->device().driver, ")");

  // Each is written by one thread, which has ended before it is read.
  absl::Status device_status;
  absl::Status load_status;
  const auto fail = [](absl::Status& slot, const absl::Status& cause) {
    slot = cause;
    kill(getpid(), SIGTERM);
  };
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Server> server, Server::Start(options, *engine, [&](const absl::Status& cause) {
                          fail(device_status, cause);
                        }));
  std::atomic<bool> stopping = false;
  std::thread loader([&] {
    const absl::Status status = server->BeginServing(files, [&] { return stopping.load(); });
    files.clear();
    if (stopping) return;
    if (!status.ok()) return fail(load_status, status);
    const std::string& metrics = server->metrics_address();
    Log("ready on ", server->address(), metrics.empty() ? "" : ", metrics on ", metrics);
  });

  int received = 0;
  sigwait(&stop_signals, &received);
  stopping = true;
  loader.join();
  if (load_status.ok()) Log("stopping");
  server.reset();
  load_status.Update(device_status);
  return load_status;
}

absl::Status Run(const ServerOptions& options) {
  if (options.list_devices) return PrintDevices();
  ABSL_RETURN_IF_ERROR(CheckOptions(options));
  ABSL_ASSIGN_OR_RETURN(const NameFilter filter, MakeTensorFilter(options.tensors));
  ABSL_ASSIGN_OR_RETURN(std::vector<ModelFile> files, OpenModelFiles(options.models, filter));
  const auto is_empty = [](const ModelFile& file) { return file.plan.weights.empty(); };
  if (!options.tensors.empty() && !files.empty() && std::ranges::all_of(files, is_empty)) {
    return absl::InvalidArgumentError(absl::StrCat("--tensors ", Quoted(options.tensors), " matches no weight"));
  }
  if (!options.dry_run) return Serve(options, std::move(files));
  PrintMemoryNeeds(files);
  return absl::OkStatus();
}

}  // namespace
}  // namespace quern

int main(int argc, char** argv) {
  absl::InitializeLog();
  // gRPC and Protobuf log a line for each bad message or connection, which would let a client fill the log.
  absl::SetStderrThreshold(absl::LogSeverity::kFatal);
  quern::ServerOptions options;
  if (const std::optional<int> exit_status = quern::ParseFlags(argc, argv, options)) return *exit_status;
  const absl::Status status = quern::Run(options);
  if (!status.ok()) quern::Log(status.message());
  return status.ok() ? 0 : 1;
}
