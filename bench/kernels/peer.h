// Times the same cells on back ends of ggml.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/kernels/workload.h"

namespace quern::bench {

// A measurement for each library and cell. It forks, so call it before anything starts a thread or opens the GPU.
absl::StatusOr<std::vector<std::vector<Measurement>>> MeasurePeers(std::span<const std::string> libraries,
                                                                   std::span<const Cell> cells);

}  // namespace quern::bench
