// The subcommands that show or change what a server holds.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "kernels/formats/gguf.h"
#include "proto/digest.h"

namespace quern::cli {
namespace {

using client::Client;
using client::ModelInfo;
using client::UploadProgress;
using client::WeightInfo;

std::string SizeText(uint64_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  const int unit = bytes < (1 << 20) ? 1 : bytes < (1 << 30) ? 2 : 3;
  return absl::StrFormat("%.1f %ciB", static_cast<double>(bytes) / (1 << (10 * unit)), " KMG"[unit]);
}

std::string Summary(const ModelInfo& model) {
  uint64_t resident = 0;
  for (const WeightInfo& weight : model.weights) resident += weight.resident_bytes;
  return absl::StrFormat("model %s: %d weights, %s resident, digest %s", Quoted(model.name), model.weights.size(),
                         SizeText(resident), DigestText(model.digest));
}

void PrintTable(const ModelInfo& model) {
  absl::PrintF("%s\n", Summary(model));
  size_t width = 0;
  for (const WeightInfo& weight : model.weights) width = std::max(width, weight.name.size());
  for (const WeightInfo& weight : model.weights) {
    absl::PrintF("  %-*s  %-7s  %-20s %10s\n", width, absl::Utf8SafeCHexEscape(weight.name), weight.type,
                 ShapeText(weight.shape), SizeText(weight.resident_bytes));
  }
}

void PrintJson(const std::vector<ModelInfo>& models) {
  auto weights = nlohmann::ordered_json::array();
  for (const ModelInfo& model : models) {
    for (const WeightInfo& weight : model.weights) {
      weights.push_back({{"model", model.name},
                         {"name", weight.name},
                         {"type", weight.type},
                         {"shape", std::vector<uint64_t>(weight.shape.begin(), weight.shape.end())},
                         {"file_bytes", weight.file_bytes},
                         {"resident_bytes", weight.resident_bytes},
                         {"has_scales", weight.has_scales},
                         {"has_bias", weight.has_bias},
                         {"digest", DigestText(weight.digest)},
                         {"model_digest", DigestText(model.digest)}});
    }
  }
  absl::PrintF("%s\n", weights.dump(2));
}

// Rewrites one line on a terminal, and adds one now and then to a log. A short transfer shows nothing.
class ProgressLine {
 public:
  ~ProgressLine() {
    if (terminal_) std::fputs("\r\33[K", stderr);
  }

  void Show(const UploadProgress& progress) {
    if (absl::Now() - shown_ < (terminal_ ? absl::Milliseconds(200) : absl::Seconds(5))) return;
    shown_ = absl::Now();
    absl::FPrintF(stderr, "%s%s %s of %s%s", terminal_ ? "\r\33[K" : "",
                  progress.stage == UploadProgress::Stage::kHashing ? "hashed" : "sent", SizeText(progress.done_bytes),
                  SizeText(progress.total_bytes), terminal_ ? "" : "\n");
  }

 private:
  const bool terminal_ = isatty(STDERR_FILENO) != 0;
  absl::Time shown_ = absl::Now();
};

absl::StatusOr<ModelInfo> UploadWithProgress(const Client& client, const client::ModelSource& source, bool replace) {
  ProgressLine line;
  return client.Upload(source, {replace, [&](const UploadProgress& progress) { line.Show(progress); }});
}

}  // namespace

absl::Status List(const client::Options& options, bool json) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<ModelInfo> models, Client(options).ListModels());
  if (json) {
    PrintJson(models);
  } else {
    if (models.empty()) std::puts("no models");
    std::ranges::for_each(models, PrintTable);
  }
  return absl::OkStatus();
}

absl::Status Upload(const client::Options& options, const ModelFlags& flags) {
  ABSL_ASSIGN_OR_RETURN(client::ModelSource source, client::OpenGguf(flags.file));
  if (!flags.name.empty()) source.name = flags.name;
  const Client client(options);
  ABSL_RETURN_IF_ERROR(client.Health());  // Hashing a large model takes too long to learn only then of a wrong address.
  ABSL_ASSIGN_OR_RETURN(const ModelInfo model, UploadWithProgress(client, source, flags.replace));
  absl::PrintF("uploaded %s; skipped %d other tensors\n", Summary(model), source.skipped_tensors);
  return absl::OkStatus();
}

absl::Status Load(const client::Options& options, const ModelFlags& flags) {
  ABSL_ASSIGN_OR_RETURN(const ModelInfo model, Client(options).Load(flags.file, flags.name, flags.replace));
  absl::PrintF("loaded %s\n", Summary(model));
  return absl::OkStatus();
}

absl::Status Unload(const client::Options& options, const std::string& model) {
  ABSL_RETURN_IF_ERROR(Client(options).Unload(model));
  absl::PrintF("unloaded model %s\n", Quoted(model));
  return absl::OkStatus();
}

absl::Status Health(const client::Options& options) {
  const Client client(options);
  ABSL_RETURN_IF_ERROR(client.Health());
  ABSL_ASSIGN_OR_RETURN(const client::ServerInfo server, client.Describe());
  absl::PrintF("SERVING: Quern %s on %s, %s of weights, %s free\n", server.version, server.device,
               SizeText(server.weight_bytes), SizeText(server.free_bytes));
  return absl::OkStatus();
}

}  // namespace quern::cli
