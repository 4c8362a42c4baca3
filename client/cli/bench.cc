#include <algorithm>
#include <csignal>
#include <cstdio>
#include <future>
#include <nlohmann/json.hpp>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/load/generator.h"
#include "client/shm_session.h"
#include "proto/tuning.h"

namespace quern::cli {
namespace {

constexpr uint32_t kClientsAtRate = 256;
constexpr uint64_t kMaxResultBytes = uint64_t{8} << 30;

std::atomic<bool> interrupted = false;

// The first signal lets the run end tidily, taking its model off the server. The second kills it.
void StopOnSignals() {
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int caught) {
      interrupted = true;
      std::signal(caught, SIG_DFL);
    });
  }
}

class Benchmark {
 public:
  Benchmark(const client::Options& options, const BenchFlags& flags) : options_(options), flags_(flags) {}

  absl::Status Run() {
    ABSL_ASSIGN_OR_RETURN(const client::ServerInfo server, admin_.Describe());
    json_["device"] = server.device;
    const absl::Status status = flags_.gguf.empty() ? OnSyntheticWeights() : OnGguf();
    if (flags_.json) absl::PrintF("%s\n", json_.dump(2, ' ', false, Json::error_handler_t::replace));
    return status;
  }

 private:
  using Json = nlohmann::ordered_json;

  absl::Status OnGguf() {
    ABSL_ASSIGN_OR_RETURN(client::ModelSource model, client::OpenGguf(flags_.gguf));
    if (!flags_.model.empty()) model.name = flags_.model;
    ABSL_RETURN_IF_ERROR(admin_.FindModel(model.name).status());
    return OnModel(model);
  }

  absl::Status OnSyntheticWeights() {
    const std::string name = absl::StrFormat("quern-bench-%08x", absl::Uniform<uint32_t>(absl::BitGen()));
    ABSL_ASSIGN_OR_RETURN(const client::ModelSource model, load::SyntheticModel(name, flags_.shape, flags_.type));
    ABSL_RETURN_IF_ERROR(TimeUpload(model));
    absl::Status status = OnModel(model);
    status.Update(admin_.Unload(name));
    return status;
  }

  absl::Status TimeUpload(const client::ModelSource& model) {
    uint64_t sent = 0;
    const auto count = [&](const client::UploadProgress& progress) {
      if (progress.stage == client::UploadProgress::Stage::kSending) sent = progress.done_bytes;
    };
    const absl::Time start = absl::Now();
    ABSL_RETURN_IF_ERROR(admin_.Upload(model, {.progress = count}).status());
    const double seconds = absl::ToDoubleSeconds(absl::Now() - start);
    const double megabytes = static_cast<double>(sent) / 1e6;
    json_["upload"] = {{"bytes", sent}, {"seconds", seconds}};
    Print(absl::StrFormat("upload: %.1f MB in %.3f s, %.0f MB/s\n", megabytes, seconds, megabytes / seconds));
    return absl::OkStatus();
  }

  absl::Status OnModel(const client::ModelSource& model) {
    std::vector<load::Target> targets = load::TargetsOf(model);
    std::erase_if(targets, [&](const load::Target& target) {
      return !absl::StrContains(target.name, flags_.only) ||
             (!flags_.operations.empty() && std::ranges::count(flags_.operations, target.operation) == 0);
    });
    if (targets.empty()) return absl::NotFoundError("nothing in the model matches --op and --only");
    std::vector<uint32_t> concurrency = flags_.concurrency;
    if (concurrency.empty()) concurrency = {flags_.rate > 0 ? kClientsAtRate : 1};

    Print(load::TableHeader());
    for (const load::Target& target : targets) {
      ABSL_ASSIGN_OR_RETURN(
          const load::Workload workload,
          load::Workload::Create(model.name, target,
                                 {std::max(std::ranges::max(flags_.tokens), flags_.beside_tokens), flags_.shape.slots,
                                  flags_.skew, flags_.precision, flags_.checked_tokens}));
      for (const uint32_t tokens : flags_.tokens) {
        for (const uint32_t clients : concurrency) ABSL_RETURN_IF_ERROR(RunLoad(workload, tokens, clients));
      }
    }
    return absl::OkStatus();
  }

  absl::Status RunLoad(const load::Workload& workload, uint32_t tokens, uint32_t clients) {
    if (clients * workload.ResultSize(tokens) * sizeof(float) > kMaxResultBytes) {
      return absl::ResourceExhaustedError(
          "the clients' results would take over 8 GiB; lower --concurrency or --tokens");
    }
    std::atomic<bool> stop_beside = false;
    std::future<load::Trial> beside;
    if (flags_.beside_tokens > 0) {
      beside = std::async(std::launch::async, [&] {
        client::Client client(OptionsFor(1));
        return load::Drive(client, workload, {.tokens = flags_.beside_tokens, .warmup_seconds = 0, .seconds = 1e6},
                           stop_beside);
      });
    }
    client::Client client(OptionsFor(clients));
    load::Trial trial = load::Drive(client, workload,
                                    {tokens, clients, flags_.rate, flags_.warmup_seconds, flags_.seconds}, interrupted);
    stop_beside = true;
    if (beside.valid()) beside.wait();
    if (interrupted) return absl::CancelledError("interrupted");
    ABSL_RETURN_IF_ERROR(Report(workload, std::move(trial)));
    return beside.valid() ? Report(workload, beside.get()) : absl::OkStatus();
  }

  // Gives each client a stream of its own.
  client::Options OptionsFor(uint32_t clients) const {
    client::Options options = options_;
    if (flags_.threads > 0) {
      options.threads = flags_.threads;
    } else if (clients > 1) {
      options.threads = std::clamp(NetworkCores(), 1U, clients);
    }
    options.streams_per_thread = (clients + options.threads - 1) / options.threads;
    options.connections_per_thread = std::min(options.streams_per_thread, flags_.connections / options.threads);
    return options;
  }

  absl::Status Report(const load::Workload& workload, load::Trial trial) {
    load::Measurement& run = trial.measurement;
    run.error = workload.Error(trial.answers);
    run.transport = client::ShmSocketPath(options_.address) ? "shm" : options_.unary ? "unary" : "stream";
    Print(load::TableRow(run));
    json_["runs"].push_back({{"operation", run.operation},
                             {"target", run.target},
                             {"transport", run.transport},
                             {"tokens", run.tokens},
                             {"clients", run.clients},
                             {"seconds", run.seconds},
                             {"calls", run.microseconds.size()},
                             {"failed_calls", run.failures},
                             {"p50_us", run.Percentile(0.5)},
                             {"p99_us", run.Percentile(0.99)},
                             {"calls_per_second", run.CallsPerSecond()},
                             {"tokens_per_second", run.CallsPerSecond() * run.tokens},
                             {"mean_batch_requests", run.MeanBatch()},
                             {"error", run.error},
                             {"error_bound", run.error_bound}});
    return run.Verdict();
  }

  void Print(const std::string& text) const {
    if (flags_.json) return;
    std::fputs(text.c_str(), stdout);
    std::fflush(stdout);
  }

  const client::Options& options_;
  const BenchFlags& flags_;
  const client::Client admin_{options_};
  Json json_;
};

}  // namespace

absl::Status Bench(const client::Options& options, const BenchFlags& flags) {
  StopOnSignals();
  return Benchmark(options, flags).Run();
}

}  // namespace quern::cli
