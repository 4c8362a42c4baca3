#include "kernels/engine/host_memory.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "kernels/formats/rounding.h"

namespace quern {
namespace {

constexpr uint64_t kAlignment = 256;
constexpr uint64_t kBlockBytes = 32 << 20;
// Pinning host memory takes milliseconds, so this much is kept for the next burst.
constexpr uint64_t kMaxIdleBytes = 256 << 20;

uint64_t Footprint(uint64_t bytes) { return RoundUp(std::max<uint64_t>(bytes, 1), kAlignment); }

class WholeBuffer : public AddressedBuffer {
 public:
  explicit WholeBuffer(std::unique_ptr<gpu::Buffer> buffer)
      : AddressedBuffer(*buffer, 0, buffer->size()), buffer_(std::move(buffer)) {}

 private:
  std::unique_ptr<gpu::Buffer> buffer_;
};

}  // namespace

std::unique_ptr<HostBuffer> OwnWholeBuffer(std::unique_ptr<gpu::Buffer> buffer) {
  return std::make_unique<WholeBuffer>(std::move(buffer));
}

class HostPool::Slice : public AddressedBuffer {
 public:
  Slice(HostPool& pool, Block& block, uint64_t offset, uint64_t bytes)
      : AddressedBuffer(*block.buffer, offset, bytes), pool_(pool), block_(block), offset_(offset) {}
  ~Slice() override { pool_.Release(block_, offset_, Footprint(bytes().size())); }

 private:
  HostPool& pool_;
  Block& block_;
  uint64_t offset_;
};

absl::StatusOr<std::unique_ptr<HostPool>> HostPool::Create(gpu::Device& device, gpu::Placement placement) {
  std::unique_ptr<HostPool> pool(new HostPool(device));
  ABSL_ASSIGN_OR_RETURN(pool->blocks_, pool->NewBlock(kBlockBytes, placement));
  return pool;
}

absl::StatusOr<std::list<HostPool::Block>> HostPool::NewBlock(uint64_t bytes, gpu::Placement placement) {
  std::list<Block> one(1);
  ABSL_ASSIGN_OR_RETURN(one.front().buffer, device_.Allocate(bytes, placement));
  one.front().gaps[0] = bytes;
  return one;
}

absl::StatusOr<std::unique_ptr<HostBuffer>> HostPool::Allocate(uint64_t bytes) {
  {
    const std::scoped_lock lock(mutex_);
    for (Block& block : blocks_) {
      if (auto slice = Carve(block, bytes)) return slice;
    }
  }
  ABSL_ASSIGN_OR_RETURN(std::list<Block> one, NewBlock(RoundUp(Footprint(bytes), kBlockBytes), gpu::Placement::kHost));
  const std::scoped_lock lock(mutex_);
  blocks_.splice(blocks_.end(), one);
  return Carve(blocks_.back(), bytes);
}

// First fit, which keeps reusing the same few pages while they are still cached.
std::unique_ptr<HostBuffer> HostPool::Carve(Block& block, uint64_t bytes) {
  const uint64_t needed = Footprint(bytes);
  const auto gap = std::ranges::find_if(block.gaps, [&](const auto& entry) { return entry.second >= needed; });
  if (gap == block.gaps.end()) return nullptr;
  const uint64_t offset = gap->first;
  auto rest = block.gaps.extract(gap);
  rest.key() += needed, rest.mapped() -= needed;
  if (rest.mapped() > 0) block.gaps.insert(std::move(rest));
  ++block.slices;
  return std::make_unique<Slice>(*this, block, offset, bytes);
}

void HostPool::Release(Block& block, uint64_t offset, uint64_t bytes) {
  std::list<Block> surplus;  // Freed after the lock is released.
  const std::scoped_lock lock(mutex_);
  if (const auto after = block.gaps.extract(offset + bytes)) bytes += after.mapped();
  const auto next = block.gaps.lower_bound(offset);
  if (next != block.gaps.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
    std::prev(next)->second += bytes;
  } else {
    block.gaps.emplace_hint(next, offset, bytes);
  }

  if (--block.slices > 0 || &block == &blocks_.front()) return;
  uint64_t idle = 0;
  for (const Block& other : blocks_) idle += other.slices == 0 ? other.buffer->size() : 0;
  if (idle > kMaxIdleBytes) {
    surplus.splice(surplus.end(), blocks_, std::ranges::find(blocks_, &block, [](Block& other) { return &other; }));
  }
}

}  // namespace quern
