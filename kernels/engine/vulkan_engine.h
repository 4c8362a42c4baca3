// The Engine on a Vulkan device. Tests and benchmarks reach its parts through this header.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/engine/engine.h"
#include "kernels/engine/host_memory.h"
#include "kernels/engine/pipelines.h"
#include "kernels/engine/recorder.h"
#include "kernels/engine/uploader.h"

namespace quern {

class VulkanEngine : public Engine {
 public:
  // `restrict_facts` may take features away or lower limits, to make the device stand in for a lesser one.
  static absl::StatusOr<std::unique_ptr<VulkanEngine>> Open(
      const EngineOptions& options, const std::function<void(DeviceFacts&)>& restrict_facts = nullptr);

  const DeviceDescription& device() const override { return description_; }
  MemoryUse memory() const override { return {weight_bytes_, device_->FreeBytes()}; }
  absl::StatusOr<std::unique_ptr<WeightLoader>> BeginWeight(WeightSpec spec) override;
  absl::StatusOr<std::unique_ptr<HostBuffer>> Allocate(uint64_t bytes, HostUse use) override;
  absl::StatusOr<std::unique_ptr<HostBuffer>> Import(std::span<std::byte> mapping) override;
  absl::Duration Estimate(const Operation& operation, uint64_t tokens, uint32_t slots) const override;
  absl::StatusOr<std::unique_ptr<Submission>> Submit(std::span<const Product> products) override;

  gpu::Device& gpu() { return *device_; }
  const DeviceFacts& facts() const { return facts_; }
  Pipelines& pipelines() { return *pipelines_; }

 private:
  class Running;

  explicit VulkanEngine(std::unique_ptr<gpu::Device> device)
      : device_(std::move(device)), uploader_(*device_, kMaxSubmissions) {}

  std::unique_ptr<gpu::Device> device_;
  DeviceFacts facts_;
  DeviceDescription description_;
  std::optional<Kernel> forced_;
  std::atomic<uint64_t> weight_bytes_ = 0;
  Uploader uploader_;
  std::unique_ptr<Pipelines> pipelines_;
  std::unique_ptr<HostPool> input_pool_, output_pool_;
  std::vector<std::unique_ptr<Recorder>> idle_recorders_;
};

}  // namespace quern
