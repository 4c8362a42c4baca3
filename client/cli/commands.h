// The subcommands of `quern`, apart from their flags. Results go to standard output, and progress to standard error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/client.h"
#include "client/load/synthetic_model.h"

namespace quern::cli {

struct ModelFlags {
  std::string file;
  std::string name;
  bool replace = false;
};

struct ComputeFlags {
  std::string model;
  std::string weight;  // For a product,
  std::string layer;   // or for an FFN.
  // Paths of .npy files.
  std::string input;
  std::string ids;
  std::string router_weights;
  std::string output;
  std::optional<Activation> activation;
  bool omit_biases = false;
  Precision precision = Precision::kDefault;
  bool reproducible = false;
};

struct BenchFlags {
  std::string gguf;
  std::string model;
  load::LayerShape shape = load::kQwen30bLayer;
  WeightType type = WeightType::kQ4_K;
  std::vector<std::string> operations;  // Empty for all.
  std::string only;
  std::vector<uint32_t> tokens = {1};
  std::vector<uint32_t> concurrency;
  double rate = 0;
  uint32_t beside_tokens = 0;
  double skew = 0;
  Precision precision = Precision::kDefault;
  double warmup_seconds = 1;
  double seconds = 2;
  uint32_t checked_tokens = 64;
  uint32_t threads = 0;  // 0 chooses by the number of cores.
  uint32_t connections = 64;
  bool json = false;
};

absl::Status List(const client::Options& options, bool json);
absl::Status Upload(const client::Options& options, const ModelFlags& flags);
absl::Status Load(const client::Options& options, const ModelFlags& flags);
absl::Status Unload(const client::Options& options, const std::string& model);
absl::Status Health(const client::Options& options);
absl::Status MulMat(const client::Options& options, const ComputeFlags& flags);
absl::Status Ffn(const client::Options& options, const ComputeFlags& flags);
absl::Status Bench(const client::Options& options, const BenchFlags& flags);

}  // namespace quern::cli
