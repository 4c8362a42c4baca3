// The `quern` command's flags.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <functional>
#include <map>

#include "absl/log/globals.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/cli/commands.h"
#include "client/load/workload.h"
#include "proto/tuning.h"

namespace quern::cli {
namespace {

const std::map<std::string, Precision> kPrecisions = {
    {"default", Precision::kDefault}, {"exact", Precision::kExact}, {"int8", Precision::kInt8}};

const std::map<std::string, Activation> kActivations = {
    {"swiglu", Activation::kSwiglu},          {"geglu", Activation::kGeglu}, {"geglu_erf", Activation::kGegluErf},
    {"geglu_quick", Activation::kGegluQuick}, {"reglu", Activation::kReglu}, {"swiglu_oai", Activation::kSwigluOai}};

const std::map<std::string, load::LayerShape> kPresets = {{"qwen3-30b", load::kQwen30bLayer},
                                                          {"small", load::kSmallLayer}};

std::map<std::string, WeightType> WeightTypes() {
  std::map<std::string, WeightType> types;
  for (const TypeInfo& info : AllTypes()) types.emplace(info.name, info.type);
  return types;
}

template <typename Value, typename Destination>
CLI::Option* AddChoice(CLI::App& command, const std::string& name, Destination& destination,
                       const std::map<std::string, Value>& choices, const std::string& help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& [choice, value] : choices) names.push_back(choice);
  return command
      .add_option_function<std::string>(
          name, [&destination, choices](const std::string& choice) { destination = choices.at(choice); }, help)
      ->check(CLI::IsMember(names));
}

void AddModelFlags(CLI::App& command, ModelFlags& flags, const std::string& file_help) {
  command.add_option("FILE", flags.file, file_help)->required();
  command.add_option("--name,--model", flags.name, "The model's name; by default the file's stem");
  command.add_flag("--replace", flags.replace, "Replace other content that has this name");
}

void AddComputeFlags(CLI::App& command, ComputeFlags& flags) {
  command.add_option("--model", flags.model, "Needed while the server holds several models");
  command.add_option("--input", flags.input, "Activations, as .npy")->required();
  command.add_option("--output", flags.output, "Where to write the float32 result, as .npy")->required();
  AddChoice(command, "--precision", flags.precision, kPrecisions, "The bound on error");
  command.add_flag("--reproducible", flags.reproducible, "Make a token's bits independent of its batch");
}

void AddMulMatFlags(CLI::App& command, ComputeFlags& flags) {
  command.add_option("--weight", flags.weight, "A tensor's name, as `quern list` shows it")->required();
  command.add_option("--ids", flags.ids, "Each token's experts, [T, U] as .npy; makes this a MulMatId");
  AddComputeFlags(command, flags);
}

void AddFfnFlags(CLI::App& command, ComputeFlags& flags) {
  command.add_option("--layer", flags.layer, "Such as blk.0")->required();
  CLI::Option* ids =
      command.add_option("--ids", flags.ids, "Each token's experts, [T, U] as .npy; none for a dense FFN");
  ids->needs(command.add_option("--router-weights", flags.router_weights, "[T, U] as .npy")->needs(ids));
  AddChoice(command, "--activation", flags.activation, kActivations, "By default that of the model's architecture");
  command.add_flag("--omit-biases", flags.omit_biases, "Compute as if no weight had a bias");
  AddComputeFlags(command, flags);
}

void AddBenchFlags(CLI::App& command, BenchFlags& flags, client::Options& options) {
  const auto up_to = [](uint32_t most) { return CLI::Range(1U, most).description(""); };
  const CLI::Validator seconds = CLI::Range(0.0, 86400.0).description("");

  command.option_defaults()->group("Weights (random ones are uploaded, and unloaded at the end)");
  CLI::Option* gguf =
      command.add_option("--gguf", flags.gguf, "Use this file's weights, which the server holds already");
  command.add_option("--model", flags.model, "Their model's name; by default the file's stem")->needs(gguf);
  AddChoice(command, "--preset", flags.shape, kPresets, "The random layer's shape [qwen3-30b]")->excludes(gguf);
  AddChoice(command, "--type", flags.type, WeightTypes(), "Its weight type [Q4_K]")
      ->excludes(gguf)
      ->option_text("TYPE");
  command.add_option("--width", flags.shape.width, "Its model width")->check(up_to(1 << 15))->excludes(gguf);
  command.add_option("--hidden", flags.shape.hidden, "An expert's width")->check(up_to(1 << 15))->excludes(gguf);
  command.add_option("--experts", flags.shape.experts, "Its number of experts")->check(up_to(1024))->excludes(gguf);

  command.option_defaults()->group("Load")->always_capture_default()->delimiter(',');
  command.add_option("--op", flags.operations, "Only these operations")
      ->default_str("")
      ->check(CLI::IsMember(
          std::vector{std::string(load::kMulMat), std::string(load::kMulMatId), std::string(load::kFfn)}));
  command.add_option("--only", flags.only, "Only weights and layers whose name contains this");
  command.add_option("--tokens", flags.tokens, "Tokens in a call; each of a list in turn")->check(up_to(1 << 16));
  command.add_option("--concurrency", flags.concurrency, "Clients; each of a list in turn [1, or 256 with --rate]")
      ->default_str("")
      ->check(up_to(10000));
  command.add_option("--rate", flags.rate, "Calls a second; with 0 each client calls again at once")
      ->check(CLI::Range(0.0, 1e7).description(""));
  command.add_option("--beside", flags.beside_tokens, "Add a client with calls of this many tokens")
      ->check(up_to(1 << 16));
  command.add_option("--slots", flags.shape.slots, "Experts for each token")->check(up_to(1024));
  command.add_option("--skew", flags.skew, "Routing: 0 is uniform and 1 is Zipf's")->check(CLI::Range(0.0, 2.0));
  AddChoice(command, "--precision", flags.precision, kPrecisions, "The bound on error");
  command.add_option("--warmup", flags.warmup_seconds, "Seconds before each timing")->check(seconds);
  command.add_option("--seconds", flags.seconds, "Seconds of each timing")->check(seconds);
  command.add_option("--check", flags.checked_tokens, "Tokens of each timing to check on the CPU")
      ->check(up_to(1 << 20));
  command.add_flag("--json", flags.json, "Print JSON instead of a table");

  command.option_defaults()->group("Transport (--server shm:PATH chooses shared memory)");
  command.add_flag("--unary", options.unary, "Make unary calls instead of using streams");
  command.add_option("--threads", flags.threads, "Threads that carry the calls; 0 chooses by cores")
      ->check(CLI::Range(0, 256));
  command.add_option("--connections", flags.connections, "The most that the streams share")->check(up_to(10000));
  command.add_option("--part-bytes", options.min_part_bytes, "The least that a large call is cut into");
}

int Fail(std::string_view cause, int exit_code) {
  absl::FPrintF(stderr, "quern: %s\n", absl::StrReplaceAll(cause, {{"\n", " "}}));
  return exit_code;
}

int Main(int argc, char** argv) {
  client::Options options;
  ModelFlags model;
  ComputeFlags compute;
  BenchFlags bench;
  bool json = false;
  double timeout = absl::ToDoubleSeconds(options.timeout);

  CLI::App app("The client of a Quern server, which multiplies activations with quantized weights on a GPU.", "quern");
  app.set_version_flag("--version", "quern " QUERN_VERSION);
  app.require_subcommand(0, 1);
  const auto add_server_flags = [&](CLI::App& command) {
    command.add_option("--server", options.address,
                       "HOST:PORT or shm:PATH; by default QUERN_SERVER or 127.0.0.1:50051");
    command.add_option("--timeout", timeout, "Seconds to wait for each call [60]")
        ->check(CLI::Range(1e-6, 1e7).description(""));
  };
  add_server_flags(app);

  std::function<absl::Status()> chosen;
  const auto add = [&](const char* name, const char* help, const std::function<absl::Status()>& run) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help)->callback([&chosen, run] { chosen = run; });
    add_server_flags(command);
    return command;
  };
  add("list", "Show the resident weights", [&] {
    return List(options, json);
  }).add_flag("--json", json, "Print a JSON array with an object for each weight");
  AddModelFlags(add("upload", "Send a GGUF file's weights to the server", [&] { return Upload(options, model); }),
                model, "A GGUF file, or any part of a split one");
  AddModelFlags(add("load", "Have the server read a GGUF file of its own", [&] { return Load(options, model); }), model,
                "A path under the server's --model-dir; .gguf may be left out");
  add("unload", "Free a model's GPU memory", [&] { return Unload(options, model.name); })
      .add_option("NAME", model.name, "The model's name")
      ->required();
  AddMulMatFlags(add("mulmat", "Multiply activations with a weight", [&] { return MulMat(options, compute); }),
                 compute);
  AddFfnFlags(add("ffn", "Put activations through a layer's FFN", [&] { return Ffn(options, compute); }), compute);
  add("health", "Succeed if the server is ready", [&] { return Health(options); });
  AddBenchFlags(add("bench", "Time calls under load and check them", [&] { return Bench(options, bench); }), bench,
                options);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : Fail(error.what(), 2);
  }
  if (!chosen) return Fail("a subcommand is needed; --help lists them", 2);
  options.timeout = absl::Seconds(timeout);
  absl::Status status = chosen();
  if (std::fflush(stdout) != 0) status.Update(absl::ErrnoToStatus(errno, "standard output"));
  return status.ok() ? 0 : Fail(status.ToString(absl::StatusToStringMode::kWithNoExtraData), 1);
}

}  // namespace
}  // namespace quern::cli

int main(int argc, char** argv) {
  quern::KeepGrpcOnPollingThreads();
  quern::KeepFreedPages();
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);  // What gRPC would log reaches the user as a status.
  try {
    return quern::cli::Main(argc, argv);
  } catch (const std::bad_alloc&) {
    return quern::cli::Fail("out of memory", 1);
  }
}
