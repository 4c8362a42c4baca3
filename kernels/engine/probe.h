// Asks the device what Vulkan leaves to the implementation.
#pragma once

#include "kernels/vulkan/gpu.h"

namespace quern {

// The device's facts with known_ownership filled in, and without cooperative matrices if they multiply wrongly.
// Refuses a device that flushes subnormal half floats.
absl::StatusOr<DeviceFacts> ProbeDevice(gpu::Device& device);

}  // namespace quern
