// The little of Vulkan that Quern uses: buffers with addresses, compute pipelines and command lists. This header keeps
// Vulkan's own out of the rest of the project.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/plan/device_facts.h"

namespace quern::gpu {

using Address = uint64_t;
using Grid = std::array<uint32_t, 3>;

enum class Placement : uint8_t {
  kDevice,
  kDeviceMapped,  // Written by the CPU and read fast by the GPU; host memory where the device maps none.
  kHost,          // Cached, so that the CPU may read it.
};

// Mapped buffers are coherent, and all are aligned to 256 bytes.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual Address address() const = 0;
  virtual uint64_t size() const = 0;
  virtual std::byte* mapped() const = 0;  // Null for kDevice.
};

class Pipeline {
 public:
  virtual ~Pipeline() = default;
  // What the driver says of the compiled code, such as its register count.
  virtual std::string Statistics() const = 0;
};

// A reusable command list on one queue, for one thread at a time. It sees the results of all lists that were waited for
// before it was submitted, and the host sees its own once Wait returns true.
class Commands {
 public:
  virtual ~Commands() = default;

  virtual absl::Status Begin() = 0;
  virtual void Dispatch(const Pipeline& pipeline, std::span<const std::byte> push_constants, Grid grid) = 0;
  virtual void Copy(const Buffer& from, uint64_t from_offset, const Buffer& to, uint64_t to_offset, uint64_t bytes) = 0;
  // Orders all earlier dispatches before all later ones.
  virtual void Barrier() = 0;
  virtual absl::Status End() = 0;

  // May be repeated once the last submission is done.
  virtual absl::Status Submit() = 0;
  virtual absl::StatusOr<bool> Wait(absl::Duration timeout) = 0;
  // Of the last finished submission; zero on a device without timestamps.
  virtual absl::Duration Elapsed() const = 0;

  absl::Status Run() {
    const absl::Status submitted = Submit();
    return submitted.ok() ? Wait(absl::InfiniteDuration()).status() : submitted;
  }
};

struct DeviceInfo {
  uint32_t index = 0;
  std::string name;
  std::string driver;
  std::string unusable_because;
  DeviceFacts facts;
};

// Thread-safe, and outlives all that it makes.
class Device {
 public:
  static constexpr uint32_t kMaxPushConstantBytes = 128;

  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual uint64_t FreeBytes() const = 0;

  virtual absl::StatusOr<std::unique_ptr<Buffer>> Allocate(uint64_t bytes, Placement placement) = 0;
  virtual absl::StatusOr<std::unique_ptr<Buffer>> Import(std::span<std::byte> mapping) = 0;

  // constants[i] is the value of specialization constant i.
  virtual absl::StatusOr<std::unique_ptr<Pipeline>> Compile(std::span<const uint32_t> spirv,
                                                            std::span<const uint32_t> constants) = 0;
  virtual absl::Status SavePipelineCache() = 0;

  // Lists with different lanes run side by side if the device has enough queues.
  virtual absl::StatusOr<std::unique_ptr<Commands>> NewCommands(uint32_t lane) = 0;
};

absl::StatusOr<std::vector<DeviceInfo>> ListDevices();

// `choice` is "gpu", "cpu" or an index. `pipeline_cache` is a file, or empty.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& choice, const std::string& pipeline_cache);

}  // namespace quern::gpu
