// The buffers that requests and replies pass through. Allocating one takes a lock and no call to the driver.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "kernels/engine/engine.h"
#include "kernels/vulkan/gpu.h"

namespace quern {

class AddressedBuffer : public HostBuffer {
 public:
  static gpu::Address AddressOf(const HostTensor& tensor) {
    return static_cast<const AddressedBuffer*>(tensor.buffer)->address_ + tensor.offset;
  }

  std::span<std::byte> bytes() const override { return bytes_; }

 protected:
  AddressedBuffer(const gpu::Buffer& buffer, uint64_t offset, uint64_t bytes)
      : bytes_(buffer.mapped() + offset, bytes), address_(buffer.address() + offset) {}

 private:
  std::span<std::byte> bytes_;
  gpu::Address address_;
};

std::unique_ptr<HostBuffer> OwnWholeBuffer(std::unique_ptr<gpu::Buffer> buffer);

// Thread-safe. It starts with one block in the given placement, and grows by blocks of host memory.
class HostPool {
 public:
  static absl::StatusOr<std::unique_ptr<HostPool>> Create(gpu::Device& device, gpu::Placement placement);

  absl::StatusOr<std::unique_ptr<HostBuffer>> Allocate(uint64_t bytes);

 private:
  class Slice;
  struct Block {
    std::unique_ptr<gpu::Buffer> buffer;
    std::map<uint64_t, uint64_t> gaps;  // From offset to size.
    uint32_t slices = 0;
  };

  explicit HostPool(gpu::Device& device) : device_(device) {}
  absl::StatusOr<std::list<Block>> NewBlock(uint64_t bytes, gpu::Placement placement);
  std::unique_ptr<HostBuffer> Carve(Block& block, uint64_t bytes);
  void Release(Block& block, uint64_t offset, uint64_t bytes);

  gpu::Device& device_;
  std::mutex mutex_;
  std::list<Block> blocks_;
};

}  // namespace quern
