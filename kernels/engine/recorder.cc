#include "kernels/engine/recorder.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/formats/rounding.h"

namespace quern {
namespace {

constexpr uint64_t kAlignment = 256;
constexpr uint64_t kTableBytes = 8 << 20;  // About 200,000 routed tokens.

}  // namespace

absl::StatusOr<Arena::Piece> Arena::Take(uint64_t bytes) {
  bytes = RoundUp(bytes, kAlignment);
  if (bytes > capacity() - used_) {
    if (overflow_used_ == overflow_.size() || overflow_[overflow_used_]->size() < bytes) {
      ABSL_ASSIGN_OR_RETURN(auto buffer, device_.Allocate(bytes, placement_));
      overflow_.insert(overflow_.begin() + static_cast<ptrdiff_t>(overflow_used_), std::move(buffer));
    }
    const gpu::Buffer& own = *overflow_[overflow_used_++];
    return Piece{own.address(), own.mapped()};
  }
  const uint64_t offset = std::exchange(used_, used_ + bytes);
  return Piece{buffer_->address() + offset, buffer_->mapped() ? buffer_->mapped() + offset : nullptr};
}

absl::StatusOr<std::unique_ptr<Recorder>> Recorder::Create(gpu::Device& device, uint32_t lane, uint64_t scratch_bytes) {
  using enum gpu::Placement;
  ABSL_ASSIGN_OR_RETURN(auto commands, device.NewCommands(lane));
  ABSL_ASSIGN_OR_RETURN(auto scratch, device.Allocate(scratch_bytes, kDevice));
  ABSL_ASSIGN_OR_RETURN(auto tables, device.Allocate(kTableBytes, kDeviceMapped));
  return std::unique_ptr<Recorder>(new Recorder(std::move(commands), Arena(device, kDevice, std::move(scratch)),
                                                Arena(device, kDeviceMapped, std::move(tables))));
}

absl::Status Recorder::Begin() {
  scratch_.Reset();
  tables_.Reset();
  for (std::vector<Pending>& phase : phases_) phase.clear();
  dispatches_ = 0;
  return commands_->Begin();
}

absl::Status Recorder::End() {
  Flush();
  return commands_->End();
}

absl::StatusOr<gpu::Address> Recorder::Scratch(uint64_t bytes) {
  ABSL_ASSIGN_OR_RETURN(const Arena::Piece piece, scratch_.Take(bytes));
  return piece.address;
}

absl::StatusOr<gpu::Address> Recorder::CopyTable(std::span<const std::byte> bytes) {
  if (bytes.empty()) return 0;
  ABSL_ASSIGN_OR_RETURN(const Arena::Piece piece, tables_.Take(bytes.size()));
  std::memcpy(piece.mapped, bytes.data(), bytes.size());
  return piece.address;
}

void Recorder::Flush() {
  for (std::vector<Pending>& phase : phases_) {
    if (!phase.empty() && dispatches_ > 0) commands_->Barrier();
    for (const Pending& pending : phase) {
      commands_->Dispatch(*pending.pipeline, std::span(pending.job).first(pending.job_bytes), pending.grid);
    }
    dispatches_ += phase.size();
    phase.clear();
  }
  scratch_.Rewind();
}

}  // namespace quern
