#include "client/load/synthetic_model.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/formats/gguf_weights.h"
#include "kernels/formats/synthetic.h"

namespace quern::load {

absl::StatusOr<client::ModelSource> SyntheticModel(std::string name, const LayerShape& shape, WeightType type) {
  const std::pair<const char*, client::Shape> weights[] = {
      {"blk.0.attn_q.weight", {2 * uint64_t{shape.width}, shape.width}},
      {"blk.0.ffn_gate_exps.weight", {shape.experts, shape.hidden, shape.width}},
      {"blk.0.ffn_up_exps.weight", {shape.experts, shape.hidden, shape.width}},
      {"blk.0.ffn_down_exps.weight", {shape.experts, shape.width, shape.hidden}},
  };
  client::ModelSource model{.name = std::move(name), .architecture = "qwen3moe"};
  for (const auto& [weight_name, extents] : weights) {
    ABSL_ASSIGN_OR_RETURN(const WeightSpec spec, SpecOfShape(type, extents));
    const auto bytes = std::make_shared<std::vector<std::byte>>(RandomWeightBytes(spec, model.weights.size()));
    model.weights.push_back({weight_name, extents, spec, [bytes](uint64_t offset, std::span<std::byte> chunk) {
                               std::copy_n(bytes->data() + offset, chunk.size(), chunk.data());
                               return absl::OkStatus();
                             }});
  }
  return model;
}

}  // namespace quern::load
