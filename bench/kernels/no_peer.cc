#include "bench/kernels/peer.h"

namespace quern::bench {

absl::StatusOr<std::vector<std::vector<Measurement>>> MeasurePeers(std::span<const std::string> libraries,
                                                                   std::span<const Cell>) {
  if (libraries.empty()) return std::vector<std::vector<Measurement>>();
  return absl::FailedPreconditionError("--peer needs a build with QUERN_GGML_DIR set to an install of ggml");
}

}  // namespace quern::bench
