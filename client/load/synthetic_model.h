// One layer of random experts, and a dense weight beside it, under llama.cpp's names.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/models.h"

namespace quern::load {

struct LayerShape {
  uint32_t width = 0;   // D
  uint32_t hidden = 0;  // F
  uint32_t experts = 0;
  uint32_t slots = 0;
};

inline constexpr LayerShape kQwen30bLayer = {2048, 768, 128, 8};
inline constexpr LayerShape kSmallLayer = {256, 256, 8, 2};  // Quick even on lavapipe.

// The source owns its bytes.
absl::StatusOr<client::ModelSource> SyntheticModel(std::string name, const LayerShape& shape, WeightType type);

}  // namespace quern::load
