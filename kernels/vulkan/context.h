// The Vulkan objects behind a Device, and its products as the files of this folder see each other's.
#pragma once

#include <vma/vk_mem_alloc.h>

#include <deque>
#include <memory>
#include <mutex>

#include "kernels/vulkan/physical_device.h"

namespace quern::gpu {

struct Queue {
  vk::Queue handle;
  std::mutex mutex;  // Vulkan leaves the locking of a queue to us.
};

struct Context {
  std::unique_ptr<Instance> instance;
  PhysicalDevice physical;
  vk::UniqueDevice device;
  std::unique_ptr<VmaAllocator_T, decltype(&vmaDestroyAllocator)> allocator{nullptr, vmaDestroyAllocator};
  vk::UniquePipelineLayout pipeline_layout;  // Push constants and nothing else, for all pipelines.
  vk::UniquePipelineCache pipeline_cache;
  std::deque<Queue> queues;
};

struct VulkanBuffer : Buffer {
  vk::Buffer handle;
};

struct VulkanPipeline : Pipeline {
  vk::UniquePipeline handle;
};

// These throw as Vulkan-Hpp does.
std::unique_ptr<Buffer> MakeBuffer(const Context& context, uint64_t bytes, Placement placement);
std::unique_ptr<Buffer> ImportBuffer(const Context& context, std::span<std::byte> mapping);
std::unique_ptr<Commands> MakeCommands(const Context& context, Queue& queue);

}  // namespace quern::gpu
