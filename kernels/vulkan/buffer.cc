#include <bit>

#include "kernels/vulkan/context.h"

namespace quern::gpu {
namespace {

using Property = vk::MemoryPropertyFlagBits;
constexpr vk::BufferUsageFlags kUsage = vk::BufferUsageFlagBits::eShaderDeviceAddress |
                                        vk::BufferUsageFlagBits::eStorageBuffer |
                                        vk::BufferUsageFlagBits::eTransferSrc | vk::BufferUsageFlagBits::eTransferDst;
constexpr vk::MemoryPropertyFlags kMappable = Property::eHostVisible | Property::eHostCoherent;
constexpr uint64_t kAlignment = 256;

class BoundBuffer : public VulkanBuffer {
 public:
  Address address() const override { return address_; }
  uint64_t size() const override { return size_; }
  std::byte* mapped() const override { return mapped_; }

 protected:
  void Describe(const Context& context, vk::Buffer buffer, uint64_t size, void* mapped) {
    handle = buffer;
    address_ = context.device->getBufferAddress({.buffer = buffer});
    size_ = size;
    mapped_ = static_cast<std::byte*>(mapped);
  }

 private:
  Address address_ = 0;
  uint64_t size_ = 0;
  std::byte* mapped_ = nullptr;
};

class AllocatedBuffer : public BoundBuffer {
 public:
  AllocatedBuffer(const Context& context, uint64_t bytes, Placement placement) : allocator_(context.allocator.get()) {
    const bool mapped = placement != Placement::kDevice;
    // Without the budget, some drivers would quietly page weights out to host memory.
    const VmaAllocationCreateInfo wanted{
        .flags = mapped ? VMA_ALLOCATION_CREATE_MAPPED_BIT : VMA_ALLOCATION_CREATE_WITHIN_BUDGET_BIT,
        .requiredFlags = static_cast<VkMemoryPropertyFlags>(mapped ? kMappable : Property::eDeviceLocal),
        .preferredFlags = static_cast<VkMemoryPropertyFlags>(placement == Placement::kHost ? Property::eHostCached
                                                                                           : Property::eDeviceLocal)};
    const VkBufferCreateInfo description = vk::BufferCreateInfo{.size = bytes, .usage = kUsage};
    VkBuffer buffer = nullptr;
    VmaAllocationInfo result;
    Check(vmaCreateBufferWithAlignment(allocator_, &description, &wanted, kAlignment, &buffer, &allocation_, &result),
          "vmaCreateBuffer");
    Describe(context, buffer, bytes, mapped ? result.pMappedData : nullptr);
  }
  ~AllocatedBuffer() override { vmaDestroyBuffer(allocator_, handle, allocation_); }

 private:
  VmaAllocator allocator_;
  VmaAllocation allocation_ = nullptr;
};

class ImportedBuffer : public BoundBuffer {
 public:
  ImportedBuffer(const Context& context, std::span<std::byte> mapping) {
    constexpr auto kKind = vk::ExternalMemoryHandleTypeFlagBits::eHostAllocationEXT;
    const vk::Device device = *context.device;
    const vk::ExternalMemoryBufferCreateInfo external{.handleTypes = kKind};
    buffer_ = device.createBufferUnique({.pNext = &external, .size = mapping.size(), .usage = kUsage});

    uint32_t types =
        device.getBufferMemoryRequirements(*buffer_).memoryTypeBits &
        device.getMemoryHostPointerPropertiesEXT(kKind, mapping.data(), context.instance->extensions()).memoryTypeBits;
    const vk::PhysicalDeviceMemoryProperties memory = context.physical.handle.getMemoryProperties();
    while (types != 0 && (memory.memoryTypes[std::countr_zero(types)].propertyFlags & kMappable) != kMappable) {
      types &= types - 1;
    }
    if (types == 0) throw vk::InvalidExternalHandleError("no coherent memory type takes the mapping");

    const vk::MemoryAllocateFlagsInfo flags{.flags = vk::MemoryAllocateFlagBits::eDeviceAddress};
    const vk::ImportMemoryHostPointerInfoEXT import{
        .pNext = &flags, .handleType = kKind, .pHostPointer = mapping.data()};
    memory_ = device.allocateMemoryUnique({.pNext = &import,
                                           .allocationSize = mapping.size(),
                                           .memoryTypeIndex = static_cast<uint32_t>(std::countr_zero(types))});
    device.bindBufferMemory(*buffer_, *memory_, 0);
    Describe(context, *buffer_, mapping.size(), mapping.data());
  }

 private:
  vk::UniqueDeviceMemory memory_;
  vk::UniqueBuffer buffer_;
};

}  // namespace

std::unique_ptr<Buffer> MakeBuffer(const Context& context, uint64_t bytes, Placement placement) {
  return std::make_unique<AllocatedBuffer>(context, bytes, placement);
}

std::unique_ptr<Buffer> ImportBuffer(const Context& context, std::span<std::byte> mapping) {
  return std::make_unique<ImportedBuffer>(context, mapping);
}

}  // namespace quern::gpu
