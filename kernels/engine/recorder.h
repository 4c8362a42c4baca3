// Collects the dispatches of one submission, with the scratch memory and tables that they use.
#pragma once

#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "kernels/vulkan/gpu.h"

namespace quern {

// The steps of an operation. All operations of a submission go through them together, and so share the barriers.
enum class Phase : uint8_t { kInputs, kSecondForm, kProduct, kGlu, kDownProduct, kOutputs };

// Hands out a buffer front to back. What does not fit gets a buffer of its own, which is kept until Reset.
class Arena {
 public:
  struct Piece {
    gpu::Address address = 0;
    std::byte* mapped = nullptr;
  };

  Arena(gpu::Device& device, gpu::Placement placement, std::unique_ptr<gpu::Buffer> buffer)
      : device_(device), placement_(placement), buffer_(std::move(buffer)) {}

  absl::StatusOr<Piece> Take(uint64_t bytes);
  uint64_t capacity() const { return buffer_->size(); }
  uint64_t used() const { return used_; }
  void Rewind() { used_ = overflow_used_ = 0; }
  void Reset() { Rewind(), overflow_.clear(); }

 private:
  gpu::Device& device_;
  gpu::Placement placement_;
  std::unique_ptr<gpu::Buffer> buffer_;
  uint64_t used_ = 0;
  size_t overflow_used_ = 0;
  std::vector<std::unique_ptr<gpu::Buffer>> overflow_;
};

class Recorder {
 public:
  static absl::StatusOr<std::unique_ptr<Recorder>> Create(gpu::Device& device, uint32_t lane, uint64_t scratch_bytes);

  // The last submission must be done.
  absl::Status Begin();
  absl::Status End();
  gpu::Commands& commands() { return *commands_; }
  uint32_t dispatches() const { return dispatches_; }

  uint64_t scratch_capacity() const { return scratch_.capacity(); }
  uint64_t scratch_left() const { return scratch_.capacity() - scratch_.used(); }

  // Device memory with any contents, which lasts until the next Flush.
  absl::StatusOr<gpu::Address> Scratch(uint64_t bytes);

  // A copy of `entries` where the GPU reads it, which lasts for the submission.
  template <typename T>
  absl::StatusOr<gpu::Address> Table(const std::vector<T>& entries) {
    return CopyTable(std::as_bytes(std::span(entries)));
  }

  template <typename Job>
  void Dispatch(Phase phase, const gpu::Pipeline& pipeline, const Job& job, gpu::Grid grid) {
    static_assert(sizeof job <= gpu::Device::kMaxPushConstantBytes);
    Pending& pending = phases_.at(static_cast<size_t>(phase)).emplace_back(&pipeline, grid, sizeof job);
    std::memcpy(pending.job.data(), &job, sizeof job);
  }

  // Records what has been collected. What follows runs after it and reuses its scratch memory.
  void Flush();

 private:
  struct Pending {
    Pending(const gpu::Pipeline* pipeline, gpu::Grid grid, uint32_t job_bytes)
        : pipeline(pipeline), grid(grid), job_bytes(job_bytes) {}

    const gpu::Pipeline* pipeline;
    gpu::Grid grid;
    uint32_t job_bytes;
    std::array<std::byte, gpu::Device::kMaxPushConstantBytes> job;
  };

  Recorder(std::unique_ptr<gpu::Commands> commands, Arena scratch, Arena tables)
      : commands_(std::move(commands)), scratch_(std::move(scratch)), tables_(std::move(tables)) {}
  absl::StatusOr<gpu::Address> CopyTable(std::span<const std::byte> bytes);

  std::unique_ptr<gpu::Commands> commands_;
  Arena scratch_;
  Arena tables_;
  std::array<std::vector<Pending>, static_cast<size_t>(Phase::kOutputs) + 1> phases_;
  uint32_t dispatches_ = 0;
};

}  // namespace quern
