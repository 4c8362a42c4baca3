// The operations in float64 on the CPU, and the error measures of the numerical contract. Plain rather than fast.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "kernels/formats/operation.h"

namespace quern {

// A weight as its file holds it.
struct WeightView {
  WeightSpec spec;
  std::span<const std::byte> bytes;
};

// Decodes whole blocks; `values` has room for exactly their elements.
void DecodeBlocks(WeightType type, std::span<const std::byte> blocks, std::span<float> values);

// Some columns of a product's result, each value with the unit that its error is measured in.
struct ExpectedProduct {
  uint32_t weight_rows = 0;       // M
  std::vector<uint32_t> sampled;  // The weight rows that were computed.
  std::vector<double> values;     // [T * U, sampled]
  std::vector<double> units;      // Likewise: |token| |weight row| / sqrt(K).
};

// Computes at most `max_rows` weight rows, spread evenly from the first to the last. `input` is [T, R, K].
ExpectedProduct ReferenceProduct(const WeightView& weight, const Routing& routing, std::span<const float> input,
                                 uint32_t max_rows = UINT32_MAX);

// The worst root mean square error, in units, of any token or weight row of `result`, which is [T, U, M]. Tokens or
// rows with fewer than 64 results are pooled with their neighbours. Infinite if anything is wrongly NaN or non-zero.
double ProductError(const ExpectedProduct& expected, std::span<const float> result);

struct FfnView {
  std::optional<WeightView> gate;  // Absent when `up` is merged: its first half of rows is the gate.
  WeightView up;
  WeightView down;
  Activation activation = Activation::kSwiglu;
};

// `input` is [T, D], and so is the result. Biases are added where the weights have them.
std::vector<double> ReferenceFfn(const FfnView& ffn, const Routing& routing, std::span<const float> input);

// The worst relative L2 distance of any token.
double FfnError(std::span<const double> expected, std::span<const float> result, uint32_t width);

}  // namespace quern
