#pragma once

#include <string>

#include "absl/status/status.h"

namespace quern::bench {

// Writes a GGUF whose blk.0 is a layer of Llama-3-8B and whose blk.1 has the experts of a layer of Qwen3-30B-A3B:
// random values, quantized by ggml to the types of a Q4_K_M file. `shrink` divides the widths and the experts.
absl::Status WriteLayerModel(const std::string& path, uint32_t shrink);

}  // namespace quern::bench
