// A snapshot of each physical device, and the choice among them.
#pragma once

#include <string>
#include <vector>

#include "kernels/vulkan/gpu.h"
#include "kernels/vulkan/instance.h"

namespace quern::gpu {

struct PhysicalDevice {
  vk::PhysicalDevice handle;
  DeviceInfo info;
  bool discrete = false;

  uint32_t queue_family = 0;
  uint32_t queue_count = 0;
  uint32_t timestamp_bits = 0;
  double timestamp_nanoseconds = 0;
  bool subgroup_size_selectable = false;
  std::vector<const char*> extensions;  // Those that Quern can use and the device has.

  bool Has(std::string_view extension) const;
};

std::vector<PhysicalDevice> SurveyDevices(const Instance& instance);

absl::StatusOr<PhysicalDevice> ChooseDevice(const std::vector<PhysicalDevice>& devices, const std::string& choice);

// With the features that the device's facts promise, and `queues` queues.
vk::UniqueDevice CreateDevice(const PhysicalDevice& physical, uint32_t queues);

}  // namespace quern::gpu
