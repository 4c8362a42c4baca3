#include "bench/calls/layer_model.h"

#include <ggml.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/formats/gguf_weights.h"
#include "kernels/formats/gguf_writer.h"
#include "kernels/formats/synthetic.h"

namespace quern::bench {
namespace {

struct Tensor {
  const char* name;
  WeightType type;
  std::vector<uint64_t> shape;
};

std::vector<std::byte> QuantizeRandomValues(const WeightSpec& spec, uint64_t seed) {
  constexpr uint64_t kRowsAtOnce = 64;
  const uint64_t rows = uint64_t{spec.matrices} * spec.rows;
  const float typical = 1 / std::sqrt(static_cast<float>(spec.columns));
  std::vector<std::byte> bytes(spec.FileBytes());
  std::atomic<uint64_t> next = 0;
  const auto work = [&] {
    for (uint64_t row = 0; (row = next.fetch_add(kRowsAtOnce)) < rows;) {
      const uint64_t count = std::min(kRowsAtOnce, rows - row);
      std::vector<float> values = RandomActivations(count * spec.columns, seed << 32 | row);
      for (float& value : values) value *= typical;
      ggml_quantize_chunk(static_cast<ggml_type>(spec.type), values.data(), &bytes[row * spec.RowBytes()], 0, count,
                          spec.columns, nullptr);
    }
  };
  std::vector<std::jthread> threads(std::thread::hardware_concurrency());
  for (std::jthread& thread : threads) thread = std::jthread(work);
  threads.clear();
  return bytes;
}

}  // namespace

absl::Status WriteLayerModel(const std::string& path, uint32_t shrink) {
  const auto blocks = [&](uint64_t extent) { return (extent / shrink + 255) / 256 * 256; };
  const uint64_t width = blocks(4096), keys = blocks(1024), hidden = blocks(14336);
  const uint64_t experts = std::max(128 / shrink, 8U), moe_width = blocks(2048), moe_hidden = blocks(768);
  using enum WeightType;
  const std::vector<Tensor> weights = {
      {"blk.0.attn_q.weight", kQ4_K, {width, width}},
      {"blk.0.attn_k.weight", kQ4_K, {keys, width}},
      {"blk.0.attn_v.weight", kQ6_K, {keys, width}},
      {"blk.0.attn_output.weight", kQ4_K, {width, width}},
      {"blk.0.ffn_gate.weight", kQ4_K, {hidden, width}},
      {"blk.0.ffn_up.weight", kQ4_K, {hidden, width}},
      {"blk.0.ffn_down.weight", kQ6_K, {width, hidden}},
      {"blk.1.ffn_gate_inp.weight", kF32, {experts, moe_width}},
      {"blk.1.ffn_gate_exps.weight", kQ4_K, {experts, moe_hidden, moe_width}},
      {"blk.1.ffn_up_exps.weight", kQ4_K, {experts, moe_hidden, moe_width}},
      {"blk.1.ffn_down_exps.weight", kQ6_K, {experts, moe_width, moe_hidden}},
  };

  GgufWriter writer;
  writer.AddString("general.architecture", "qwen3moe");
  for (const char* name : {"blk.0.attn_norm.weight", "blk.0.ffn_norm.weight"}) {
    writer.AddFloats(name, {width}, std::vector<float>(width, 1));
  }
  uint64_t seed = 0;
  for (const Tensor& weight : weights) {
    ABSL_ASSIGN_OR_RETURN(const WeightSpec spec, SpecOfShape(weight.type, weight.shape));
    writer.AddTensor(weight.name, weight.type, weight.shape, QuantizeRandomValues(spec, ++seed));
  }
  return writer.Write(path);
}

}  // namespace quern::bench
