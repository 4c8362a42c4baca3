// Times every launch that the planner could choose, to check and calibrate its cost model.
#pragma once

#include <ostream>
#include <span>

#include "bench/kernels/quern_runner.h"

namespace quern::bench {

// Writes a CSV line for each launch that is forecast within twice the best. False if any gave a wrong result.
bool Sweep(VulkanEngine& engine, std::span<const Cell> cells, Precision precision, std::ostream& csv);

}  // namespace quern::bench
