// What the call benchmark needs of ggml: a model quantized by it, and the time that its RPC server takes.
#include <ggml-rpc.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "bench/calls/layer_model.h"
#include "bench/calls/rpc_ffn.h"
#include "bench/calls/rpc_server.h"
#include "bench/ggml/backend.h"

namespace quern::bench {
namespace {

struct FfnFlags {
  std::string gguf;
  std::filesystem::path back_end;
  std::filesystem::path libraries;
  std::vector<uint32_t> tokens = {1, 8, 64, 512};
  double warmup_seconds = 1;
  double seconds = 2;
  uint32_t checked_tokens = 16;
};

absl::StatusOr<ggml_backend_ptr> Connect(const std::string& rpc_library, const std::string& endpoint) {
  ABSL_ASSIGN_OR_RETURN(ggml_backend_reg_t rpc, LoadGgmlBackend(rpc_library));
  const auto add_server = reinterpret_cast<decltype(&ggml_backend_rpc_add_server)>(
      ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server"));
  ggml_backend_reg_t server = add_server(endpoint.c_str());
  if (server == nullptr) return absl::UnavailableError("ggml cannot reach its own RPC server");
  return ggml_backend_ptr(ggml_backend_dev_init(ggml_backend_reg_dev_get(server, 0), nullptr));
}

absl::Status TimeFfn(const FfnFlags& flags) {
  const std::filesystem::path libraries = flags.libraries.empty() ? flags.back_end.parent_path() : flags.libraries;
  const std::string rpc_library = libraries / "libggml-rpc.so";
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<RpcServer> server, RpcServer::Start(rpc_library, flags.back_end));
  ABSL_ASSIGN_OR_RETURN(const ggml_backend_ptr remote, Connect(rpc_library, server->endpoint()));
  ABSL_ASSIGN_OR_RETURN(ggml_backend_dev_t cpu_device, LoadGgmlDevice(libraries / "libggml-cpu.so"));
  const ggml_backend_ptr cpu(ggml_backend_dev_init(cpu_device, nullptr));

  ABSL_ASSIGN_OR_RETURN(const client::ModelSource model, client::OpenGguf(flags.gguf));
  const std::vector<load::Target> targets = load::TargetsOf(model);
  const auto target =
      std::ranges::find_if(targets, [](const load::Target& each) { return each.down && each.routed(); });
  if (target == targets.end()) return absl::NotFoundError(absl::StrFormat("%s has no layer of experts", flags.gguf));
  ABSL_ASSIGN_OR_RETURN(
      const load::Workload workload,
      load::Workload::Create(model.name, *target,
                             {.max_tokens = std::ranges::max(flags.tokens), .checked_tokens = flags.checked_tokens}));
  ABSL_ASSIGN_OR_RETURN(const RpcFfn ffn, RpcFfn::Create(remote.get(), cpu.get(), workload));

  absl::PrintF("%s", load::TableHeader());
  absl::Status verdict;
  for (const uint32_t tokens : flags.tokens) {
    ABSL_ASSIGN_OR_RETURN(load::Measurement run, ffn.Measure(tokens, flags.warmup_seconds, flags.seconds));
    run.transport = absl::StripPrefix(flags.back_end.stem().string(), "lib");
    absl::PrintF("%s", load::TableRow(run));
    verdict.Update(run.Verdict());
  }
  return verdict;
}

int Main(int argc, char** argv) {
  CLI::App app("ggml's side of the call benchmark.", "quern-ggml-calls");
  app.require_subcommand(1)->option_defaults()->always_capture_default();
  FfnFlags flags;
  uint32_t shrink = 1;

  CLI::App* write = app.add_subcommand("write-model", "Write a Llama-3-8B layer and a Qwen3-30B-A3B expert layer");
  write->add_option("FILE", flags.gguf)->required();
  write->add_option("--shrink", shrink, "Divide the shapes by this, for a trial")->check(CLI::Range(1, 64));

  CLI::App* ffn = app.add_subcommand("ffn", "Time a file's first expert FFN through ggml's RPC server on loopback");
  ffn->add_option("FILE", flags.gguf)->required();
  ffn->add_option("--back-end", flags.back_end, "The library to serve, such as libggml-cuda.so")
      ->required()
      ->check(CLI::ExistingFile);
  ffn->add_option("--libraries", flags.libraries, "The folder of the RPC and CPU back ends; by default the same");
  ffn->add_option("--tokens", flags.tokens)->delimiter(',')->check(CLI::Range(1, 1 << 16));
  ffn->add_option("--warmup", flags.warmup_seconds, "Seconds before each timing");
  ffn->add_option("--seconds", flags.seconds, "Seconds of each timing");
  ffn->add_option("--check", flags.checked_tokens, "Tokens of each timing to check")->check(CLI::Range(1, 1 << 16));
  CLI11_PARSE(app, argc, argv);

  const absl::Status status = write->parsed() ? WriteLayerModel(flags.gguf, shrink) : TimeFfn(flags);
  if (!status.ok()) absl::FPrintF(stderr, "quern-ggml-calls: %s\n", status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace quern::bench

int main(int argc, char** argv) { return quern::bench::Main(argc, argv); }
