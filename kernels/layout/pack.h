// Rearranges a weight's file bytes into its resident layout, losing nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "kernels/formats/operation.h"

namespace quern {

// `rows` holds whole rows of one matrix, the first being row `first_row` of the weight counted through all matrices.
// Fills `sections`, whose size is that of Sections for their row tiles. Refuses a scale that is infinite or NaN.
absl::Status PackRows(const WeightSpec& spec, uint64_t first_row, std::span<const std::byte> rows,
                      std::span<std::byte> sections);

}  // namespace quern
