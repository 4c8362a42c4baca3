// Seeded random weights and activations for demos, benchmarks and tests.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/formats/operation.h"

namespace quern {

// Valid blocks with random codes and scales, whose values are of the order of 1 / sqrt(columns) as a trained layer's.
std::vector<std::byte> RandomWeightBytes(const WeightSpec& spec, uint64_t seed);

// Zero mean and unit variance.
std::vector<float> RandomActivations(size_t count, uint64_t seed);

// [tokens, slots] ids, distinct within a token while there are enough experts. Expert e is drawn in proportion to
// 1 / (e + 1)^skew: 0 is uniform routing and 1 is Zipf's.
std::vector<int32_t> RandomIds(uint32_t tokens, uint32_t slots, uint32_t experts, double skew, uint64_t seed);

}  // namespace quern
