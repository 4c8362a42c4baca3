// Random requests for one operation on one model's weights, and the check of their results on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/call.h"
#include "client/models.h"
#include "kernels/formats/reference.h"

namespace quern::load {

inline constexpr std::string_view kMulMat = "mulmat";
inline constexpr std::string_view kMulMatId = "mulmat-id";
inline constexpr std::string_view kFfn = "ffn";

// Something that a model can compute.
struct Target {
  std::string_view operation;
  std::string name;                              // A weight's, or an FFN's layer.
  const client::WeightSource* weight = nullptr;  // An FFN's up, or merged gate and up.
  const client::WeightSource* gate = nullptr;
  const client::WeightSource* down = nullptr;  // Set exactly for an FFN.

  bool routed() const { return weight->shape.size() == 3; }
};

// A product for each weight of two or three dimensions, then each gated FFN that llama.cpp's names reveal.
std::vector<Target> TargetsOf(const client::ModelSource& model);

struct WorkloadOptions {
  uint32_t max_tokens = 1;
  uint32_t slots = 8;  // Fewer where there are fewer experts.
  double skew = 0;     // As RandomIds takes it.
  Precision precision = Precision::kDefault;
  uint32_t checked_tokens = 64;
};

// Each number stands for one, and neighbouring numbers share neither tokens nor routing.
struct Request {
  uint64_t number = 0;
  uint32_t tokens = 1;
};

struct Answer {
  Request request;
  std::vector<float> result;
};

// Thread-safe.
class Workload {
 public:
  // Reads the target's weights into memory.
  static absl::StatusOr<Workload> Create(std::string model, Target target, const WorkloadOptions& options);

  const Target& target() const { return target_; }
  WeightView View(const client::WeightSource& weight) const;
  size_t ResultSize(uint32_t tokens) const;
  double error_bound() const;

  std::span<const float> Input(Request request) const;
  Routing RoutingOf(Request request) const;
  client::Call CallFor(Request request, std::span<float> result) const;

  // The worst error among `checked_tokens` tokens, spread over the answers from the first to the last. Uses every core.
  double Error(std::span<const Answer> answers) const;

 private:
  double TokenError(const Answer& answer, uint32_t token) const;

  std::string model_;
  Target target_;
  WorkloadOptions options_;
  std::vector<std::byte> weight_bytes_;
  std::vector<std::byte> gate_bytes_;
  std::vector<std::byte> down_bytes_;
  // A request is a window on each of these.
  std::vector<float> inputs_;
  std::vector<int32_t> ids_;
  std::vector<float> router_weights_;
};

}  // namespace quern::load
