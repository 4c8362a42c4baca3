// The vocabulary of Quern's operations, shared by the engine, the server, the clients and the CPU reference.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/formats/weight_type.h"

namespace quern {

// An upper bound on error; docs/numerics.md defines the measure.
enum class Precision : uint8_t { kDefault, kExact, kInt8 };

constexpr double ProductErrorBound(Precision precision) {
  return precision == Precision::kExact ? 1e-5 : precision == Precision::kInt8 ? 2e-2 : 2e-3;
}
constexpr double FfnErrorBound(Precision precision) {
  return precision == Precision::kExact ? 1e-5 : 2 * ProductErrorBound(precision);
}

// How an FFN combines its gate and up values. kSwigluOai is gpt-oss's, with alpha 1.702 and limit 7.
enum class Activation : uint8_t { kSwiglu, kGeglu, kGegluErf, kGegluQuick, kReglu, kSwigluOai };

// A stack of equal matrices: one for a dense weight, more for experts or a batched weight.
struct WeightSpec {
  WeightType type = WeightType::kF32;
  uint32_t matrices = 1;
  uint32_t rows = 0;          // M
  uint32_t columns = 0;       // K, a whole number of blocks.
  std::vector<float> scales;  // Empty, or a factor per matrix that is always applied.
  std::vector<float> bias;    // Empty, or [matrices, rows]. Only FFNs add it.

  uint64_t RowBytes() const { return Info(type).RowBytes(columns); }
  uint64_t FileBytes() const { return RowBytes() * rows * matrices; }
};

// Which matrix and which input each result belongs to. Slot s of token t multiplies input
// [t, s % inputs_per_token] by matrix ids[t, s]. A batched MulMat is one slot a token, with its batch's matrix as id.
struct Routing {
  static constexpr int32_t kPadding = -1;  // The id whose result is zero.

  uint32_t tokens = 0;                    // T
  uint32_t inputs_per_token = 1;          // R; 1 for an FFN.
  uint32_t slots = 1;                     // U, a multiple of R.
  std::span<const int32_t> ids;           // [T, U], each a matrix or kPadding. Empty means matrix 0 throughout.
  std::span<const float> router_weights;  // [T, U], for an FFN. Empty means ones.

  int32_t Matrix(uint64_t token, uint32_t slot) const { return ids.empty() ? 0 : ids[token * slots + slot]; }
  uint64_t Input(uint64_t token, uint32_t slot) const { return token * inputs_per_token + slot % inputs_per_token; }
  float RouterWeight(uint64_t token, uint32_t slot) const {
    return router_weights.empty() ? 1 : router_weights[token * slots + slot];
  }

  // That of `count` tokens from `first` on.
  Routing Slice(uint64_t first, uint32_t count) const {
    const auto cut = [&](auto all) { return all.empty() ? all : all.subspan(first * slots, uint64_t{count} * slots); };
    return {count, inputs_per_token, slots, cut(ids), cut(router_weights)};
  }
};

}  // namespace quern
