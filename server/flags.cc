#include "server/flags.h"

#include <CLI/CLI.hpp>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace quern {
namespace {

// A protobuf message must stay under 2 GiB, its other fields included.
constexpr uint64_t kLargestMessage = (uint64_t{2} << 30) - (1 << 20);
constexpr uint64_t kLargestBudget = uint64_t{1} << 50;

void AddBytes(CLI::App& app, const std::string& name, uint64_t& value, uint64_t largest, const std::string& help) {
  app.add_option(name, value, help)
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(uint64_t{1} << 16, largest).description(""))
      ->type_name("SIZE");
}

void AddModelFlags(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->group("Models");
  app.add_option("--tensors", options.tensors, "Load only the weights in whose names this is found")
      ->type_name("REGEX");
  app.add_option("--model-dir", options.model_dir, "The folder from which `quern load` may read")->type_name("FOLDER");
  app.add_flag("--dry-run", options.dry_run, "Print the GPU memory that the models need, and exit");
}

void AddDeviceFlags(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->group("Device");
  app.add_option("--device", options.engine.device, "gpu for the best real one, cpu for lavapipe, or an index");
  app.add_option("--kernel", options.engine.kernel, "auto, or one of vector, tiled, coopmat and coopmat2");
  app.add_option("--pipeline-cache", options.engine.pipeline_cache, "A disposable file that shortens later starts")
      ->type_name("FILE");
  app.add_flag("--list-devices", options.list_devices, "Print what each device can do, and exit");
}

void AddNetworkFlags(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->group("Network");
  app.add_option("--listen", options.listen, "Where gRPC listens; port 0 picks one")->type_name("HOST:PORT");
  app.add_option("--metrics-listen", options.metrics_listen, "Where /metrics is served; empty for nowhere")
      ->type_name("IP:PORT");
  app.add_option("--shm-socket", options.shm_socket, "Offer shared memory to this user's processes at this Unix socket")
      ->type_name("PATH");
  app.add_flag("--insecure", options.insecure, "Allow --listen beyond loopback, with no encryption or authentication");
}

void AddLimitFlags(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->group("Limits (a SIZE may have a unit, as in 512MiB)");
  Limits& limits = options.limits;
  AddBytes(app, "--max-request-bytes", limits.max_request_bytes, kLargestMessage, "The largest request");
  AddBytes(app, "--max-reply-bytes", limits.max_reply_bytes, kLargestMessage, "The largest result");
  AddBytes(app, "--max-queued-bytes", limits.max_queued_bytes, kLargestBudget, "Admitted requests and unsent results");
  AddBytes(app, "--max-shm-bytes", limits.max_shm_bytes, kLargestBudget, "The memory of all shared-memory sessions");
  app.add_option("--max-loads", limits.max_loads, "Loads and uploads in progress")->check(CLI::Range(1, 1024));
  app.add_option("--grace-seconds", options.grace_seconds, "How long admitted work may take after SIGTERM");
}

void AddTuningFlags(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->group("Tuning");
  app.add_option("--network-threads", options.network_threads,
                 "The most threads for gRPC, and as many for shared memory")
      ->check(CLI::Range(1, 256));
  app.add_option("--load-threads", options.load_threads, "Threads that read and repack one model")
      ->check(CLI::Range(1, 256));
  app.add_option("--poll-us", options.poll_us,
                 "How long an idle thread polls before it sleeps; 2000, or 0 on lavapipe or under 4 cores");
  app.add_option("--slice-us", options.slice_us, "The GPU time that a submission aims for; 250, or 20000 on lavapipe")
      ->check(CLI::Range(1, 10'000'000));
}

}  // namespace

std::optional<int> ParseFlags(int argc, char** argv, ServerOptions& options) {
  CLI::App app("Holds GGUF weights on a GPU and multiplies them with activations that clients send.", "quern-server");
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL.gguf", options.models, "Models to load; any one part stands for a split model")
      ->default_str("");
  AddModelFlags(app, options);
  AddDeviceFlags(app, options);
  AddNetworkFlags(app, options);
  AddLimitFlags(app, options);
  AddTuningFlags(app, options);
  for (CLI::Option* option : app.get_options()) {
    if (option == app.get_help_ptr() || option->get_lnames().empty()) continue;
    option->envname("QUERN_" + absl::AsciiStrToUpper(absl::StrReplaceAll(option->get_lnames()[0], {{"-", "_"}})));
  }
  app.set_version_flag("--version", QUERN_VERSION)->group(app.get_help_ptr()->get_group());
  app.failure_message(
      [](const CLI::App*, const CLI::Error& error) { return std::string("quern-server: ") + error.what() + "\n"; });
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return std::nullopt;
}

}  // namespace quern
