#include "kernels/vulkan/context.h"

namespace quern::gpu {
namespace {

using Stage = vk::PipelineStageFlagBits2;
using Access = vk::AccessFlagBits2;

class VulkanCommands : public Commands {
 public:
  VulkanCommands(const Context& context, Queue& queue)
      : context_(context),
        device_(*context.device),
        queue_(queue),
        pool_(device_.createCommandPoolUnique({.queueFamilyIndex = context.physical.queue_family})),
        list_(device_.allocateCommandBuffers({.commandPool = *pool_, .commandBufferCount = 1}).front()),
        fence_(device_.createFenceUnique({})),
        timestamps_(device_.createQueryPoolUnique({.queryType = vk::QueryType::eTimestamp, .queryCount = 2})) {}

  absl::Status Begin() override {
    return Guarded("record commands", [&] {
      device_.resetCommandPool(*pool_);
      list_.begin(vk::CommandBufferBeginInfo{});
      bound_ = nullptr;
      // No barrier: an earlier list's fence made its writes available, and submitting makes them visible.
      if (timed()) list_.writeTimestamp2(Stage::eNone, *timestamps_, 0);
      return absl::OkStatus();
    });
  }

  void Dispatch(const Pipeline& pipeline, std::span<const std::byte> push_constants, Grid grid) override {
    if (std::exchange(bound_, &pipeline) != &pipeline) {
      list_.bindPipeline(vk::PipelineBindPoint::eCompute, *static_cast<const VulkanPipeline&>(pipeline).handle);
    }
    list_.pushConstants(*context_.pipeline_layout, vk::ShaderStageFlagBits::eCompute, 0, push_constants.size(),
                        push_constants.data());
    list_.dispatch(grid[0], grid[1], grid[2]);
  }

  void Copy(const Buffer& from, uint64_t from_offset, const Buffer& to, uint64_t to_offset, uint64_t bytes) override {
    list_.copyBuffer(static_cast<const VulkanBuffer&>(from).handle, static_cast<const VulkanBuffer&>(to).handle,
                     vk::BufferCopy{from_offset, to_offset, bytes});
  }

  void Barrier() override { Order(Stage::eComputeShader, Stage::eComputeShader); }

  absl::Status End() override {
    return Guarded("record commands", [&] {
      // A fence alone does not make results visible to the host.
      Order(Stage::eComputeShader | Stage::eCopy, Stage::eHost);
      if (timed()) list_.writeTimestamp2(Stage::eAllCommands, *timestamps_, 1);
      list_.end();
      return absl::OkStatus();
    });
  }

  absl::Status Submit() override {
    return Guarded("submit work to the GPU", [&] {
      device_.resetFences(*fence_);
      device_.resetQueryPool(*timestamps_, 0, 2);
      const std::scoped_lock lock(queue_.mutex);
      queue_.handle.submit(vk::SubmitInfo{.commandBufferCount = 1, .pCommandBuffers = &list_}, *fence_);
      return absl::OkStatus();
    });
  }

  absl::StatusOr<bool> Wait(absl::Duration timeout) override {
    return Guarded("wait for the GPU", [&]() -> absl::StatusOr<bool> {
      const vk::Result result = timeout <= absl::ZeroDuration()
                                    ? device_.getFenceStatus(*fence_)
                                    : device_.waitForFences(*fence_, true, absl::ToInt64Nanoseconds(timeout));
      return result == vk::Result::eSuccess;
    });
  }

  absl::Duration Elapsed() const override {
    std::array<uint64_t, 2> ticks{};
    if (!timed() || device_.getQueryPoolResults(*timestamps_, 0, 2, sizeof ticks, ticks.data(), sizeof ticks[0],
                                                vk::QueryResultFlagBits::e64) != vk::Result::eSuccess) {
      return absl::ZeroDuration();
    }
    const uint64_t passed = (ticks[1] - ticks[0]) & ~uint64_t{0} >> (64 - context_.physical.timestamp_bits);
    return absl::Nanoseconds(static_cast<double>(passed) * context_.physical.timestamp_nanoseconds);
  }

 private:
  bool timed() const { return context_.physical.timestamp_bits > 0; }

  // Every barrier is placed here, and all are global: shaders reach memory by address, which names no buffer. The
  // accesses are no wider than needed, since on NVIDIA "any memory" makes each barrier 3 us slower.
  void Order(vk::PipelineStageFlags2 before, vk::PipelineStageFlags2 after) {
    const auto accesses = [](vk::PipelineStageFlags2 stages) {
      vk::AccessFlags2 all;
      if (stages & Stage::eComputeShader) all |= Access::eShaderStorageRead | Access::eShaderStorageWrite;
      if (stages & Stage::eCopy) all |= Access::eTransferRead | Access::eTransferWrite;
      if (stages & Stage::eHost) all |= Access::eHostRead;
      return all;
    };
    const vk::MemoryBarrier2 barrier{
        .srcStageMask = before,
        .srcAccessMask = accesses(before) & (Access::eShaderStorageWrite | Access::eTransferWrite),
        .dstStageMask = after,
        .dstAccessMask = accesses(after)};
    list_.pipelineBarrier2({.memoryBarrierCount = 1, .pMemoryBarriers = &barrier});
  }

  const Context& context_;
  vk::Device device_;
  Queue& queue_;
  vk::UniqueCommandPool pool_;
  vk::CommandBuffer list_;
  vk::UniqueFence fence_;
  vk::UniqueQueryPool timestamps_;
  const Pipeline* bound_ = nullptr;
};

}  // namespace

std::unique_ptr<Commands> MakeCommands(const Context& context, Queue& queue) {
  return std::make_unique<VulkanCommands>(context, queue);
}

}  // namespace quern::gpu
