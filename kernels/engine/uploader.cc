#include "kernels/engine/uploader.h"

#include <algorithm>

#include "absl/status/status_macros.h"

namespace quern {
namespace {

// Holds an ordinary piece of a weight, repacked. Larger ones are rare and get a buffer for the occasion.
constexpr uint64_t kStageBytes = 2 << 20;

}  // namespace

absl::StatusOr<Uploader::Stage> Uploader::TakeStage(uint64_t bytes) {
  Stage stage;
  if (const std::scoped_lock lock(mutex_); bytes <= kStageBytes && !idle_.empty()) {
    stage = std::move(idle_.back());
    idle_.pop_back();
    return stage;
  }
  ABSL_ASSIGN_OR_RETURN(stage.buffer, device_.Allocate(std::max(bytes, kStageBytes), gpu::Placement::kHost));
  ABSL_ASSIGN_OR_RETURN(stage.commands, device_.NewCommands(lane_));
  return stage;
}

absl::Status Uploader::Upload(const gpu::Buffer& target, std::span<const Region> regions,
                              absl::FunctionRef<absl::Status(std::span<std::byte>)> fill) {
  uint64_t bytes = 0;
  for (const Region& region : regions) bytes += region.bytes;
  ABSL_ASSIGN_OR_RETURN(Stage stage, TakeStage(bytes));
  ABSL_RETURN_IF_ERROR(fill({stage.buffer->mapped(), bytes}));

  ABSL_RETURN_IF_ERROR(stage.commands->Begin());
  for (uint64_t from = 0; const Region& region : regions) {
    if (region.bytes > 0) stage.commands->Copy(*stage.buffer, from, target, region.offset, region.bytes);
    from += region.bytes;
  }
  ABSL_RETURN_IF_ERROR(stage.commands->End());
  ABSL_RETURN_IF_ERROR(stage.commands->Run());

  if (const std::scoped_lock lock(mutex_); bytes <= kStageBytes) idle_.push_back(std::move(stage));
  return absl::OkStatus();
}

}  // namespace quern
