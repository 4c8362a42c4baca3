// Copies bytes into device memory through staging buffers that it keeps for the next caller.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/vulkan/gpu.h"

namespace quern {

// Thread-safe, and each concurrent caller has a staging buffer of its own.
class Uploader {
 public:
  struct Region {
    uint64_t offset = 0;
    uint64_t bytes = 0;
  };

  Uploader(gpu::Device& device, uint32_t lane) : device_(device), lane_(lane) {}

  // `fill` writes the regions' bytes back to back. They are in `target` when this returns.
  absl::Status Upload(const gpu::Buffer& target, std::span<const Region> regions,
                      absl::FunctionRef<absl::Status(std::span<std::byte>)> fill);

 private:
  struct Stage {
    std::unique_ptr<gpu::Buffer> buffer;
    std::unique_ptr<gpu::Commands> commands;
  };

  absl::StatusOr<Stage> TakeStage(uint64_t bytes);

  gpu::Device& device_;
  uint32_t lane_;
  std::mutex mutex_;
  std::vector<Stage> idle_;
};

}  // namespace quern
