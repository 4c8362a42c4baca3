// What Quern needs to know about a device, queried once. Plans are made from this alone.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace quern {

// A subgroup's product of an m x k and a k x n matrix.
struct MatrixShape {
  uint32_t m = 0, n = 0, k = 0;

  bool operator==(const MatrixShape&) const = default;
};

struct DeviceFacts {
  bool software = false;
  uint32_t multiprocessors = 1;
  uint32_t subgroup_size = 32;  // The one that all pipelines ask for.
  uint32_t shared_bytes = 16384;
  uint32_t max_invocations = 128;
  uint32_t max_grid = 65535;  // Workgroups along any axis.
  uint64_t max_buffer_bytes = 1 << 30;
  uint64_t memory_bytes = 0;

  std::optional<MatrixShape> half_matrices;  // With F32 sums.
  std::optional<MatrixShape> int8_matrices;
  bool known_ownership = false;     // Lanes hold the elements of half_matrices as shaders/coopmat.comp assumes.
  bool workgroup_matrices = false;  // All that shaders/coopmat2.comp uses.

  // Reserved for each submission at start-up, so that a GPU full of weights still computes.
  uint64_t ScratchBytes() const {
    constexpr uint64_t kLeast = 32 << 20, kMost = 512 << 20;
    return std::min(max_buffer_bytes, software ? kLeast : std::clamp(memory_bytes / 128, kLeast, kMost));
  }

  void RemoveMatrices() {
    half_matrices = int8_matrices = std::nullopt;
    known_ownership = workgroup_matrices = false;
  }
};

}  // namespace quern
