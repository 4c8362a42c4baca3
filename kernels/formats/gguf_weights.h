// Decides which of a GGUF's tensors are weights, and gives each its scales and bias.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/formats/gguf.h"
#include "kernels/formats/operation.h"

namespace quern {

struct GgufWeight {
  const GgufTensor* tensor = nullptr;  // Belongs to the model.
  std::vector<uint64_t> shape;         // [M, K], [E, M, K] or [A3, A2, M, K].
  WeightSpec spec;
};

struct GgufWeights {
  std::vector<GgufWeight> weights;  // In the files' order.
  size_t skipped_tensors = 0;       // Neither weights nor their companions.
};

using NameFilter = std::function<bool(std::string_view name)>;

// A weight is a tensor of a weight type that is not empty, is not named as a companion (.bias, .scale, .input_scale),
// and has two or more dimensions or is quantized: ggml writes a matrix of one row as a vector. X.weight takes X.bias
// where that has a value for each row, and X.scale where it is NVFP4. `filter`, if set, sees the names of weights only.
absl::StatusOr<GgufWeights> SelectWeights(const GgufModel& model, const NameFilter& filter = {});

// The spec, without scales or bias, of a row-major shape. INVALID_ARGUMENT where no weight can have that shape.
absl::StatusOr<WeightSpec> SpecOfShape(WeightType type, std::span<const uint64_t> shape);

}  // namespace quern
