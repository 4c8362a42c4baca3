// The GPU as the rest of Quern sees it: resident weights, memory that both processors reach, and submissions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/formats/element.h"
#include "kernels/formats/operation.h"

namespace quern {

// The largest matrices, rows and columns of a WeightSpec, and the most slots of a Routing.
inline constexpr uint32_t kMaxMatrices = 1 << 16;
inline constexpr uint32_t kMaxRows = 1 << 22;
inline constexpr uint32_t kMaxColumns = 1 << 20;
inline constexpr uint32_t kMaxSlots = 1 << 10;

struct DeviceDescription {
  uint32_t index = 0;
  std::string name;
  std::string driver;
  bool software = false;  // Runs on the CPU, as lavapipe does.
  uint64_t memory_bytes = 0;
  uint32_t subgroup_size = 0;
  std::vector<std::string> kernels;  // Those it can run, by their --kernel names.
  std::string unusable_because;      // Empty if Quern runs on it.
};

struct MemoryUse {
  uint64_t weight_bytes = 0;  // Resident weights, those still loading included.
  uint64_t free_bytes = 0;    // The driver's estimate.
};

// A weight in GPU memory, which is freed with the last reference.
class Weight {
 public:
  virtual ~Weight() = default;
  virtual const WeightSpec& spec() const = 0;
};

// A run of whole rows of a weight's file bytes.
struct WeightPiece {
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

// Repacks one weight into GPU memory that is already reserved. Destroying it unfinished frees that memory.
class WeightLoader {
 public:
  virtual ~WeightLoader() = default;

  // Consecutive and covering the weight. Each is about 1 MiB, or 16 rows where those are more.
  virtual std::span<const WeightPiece> pieces() const = 0;

  // Takes each piece once, in any order and from any number of threads; the repacking runs on the caller's.
  virtual absl::Status Write(size_t piece, std::span<const std::byte> bytes) = 0;

  // Follows the last Write. Returns once the weight and all pipelines that it can need are ready.
  virtual absl::StatusOr<std::shared_ptr<const Weight>> Finish() = 0;
};

// Memory that the CPU and the GPU both reach.
class HostBuffer {
 public:
  virtual ~HostBuffer() = default;
  virtual std::span<std::byte> bytes() const = 0;
};

// The CPU only writes inputs, which may be uncached, and only reads outputs.
enum class HostUse : uint8_t { kInput, kOutput };

// Where a dense, row-major tensor starts. The offset is a multiple of the element size; multiples of 16 are faster.
struct HostTensor {
  const HostBuffer* buffer = nullptr;
  uint64_t offset = 0;
  ElementType type = ElementType::kF32;
};

// What to compute. Requests whose operations compare equal may share a Product.
struct Operation {
  std::shared_ptr<const Weight> weight;  // The only weight of a plain product; an FFN's up, or merged gate and up.
  std::shared_ptr<const Weight> gate;    // FFN only, and null where `weight` is merged.
  std::shared_ptr<const Weight> down;    // Set exactly for an FFN.
  Activation activation = Activation::kSwiglu;
  bool add_biases = true;  // FFN only.
  Precision precision = Precision::kDefault;
  bool reproducible = false;

  bool operator==(const Operation&) const = default;
  uint32_t result_columns() const { return (down ? down : weight)->spec().rows; }
};

// One caller's tokens. The engine trusts them: shapes, ids and buffer sizes have been validated.
struct Share {
  Routing routing;
  HostTensor input;   // [T, R, K]
  HostTensor output;  // [T, U, M], or [T, D] for an FFN. Every element is written, and nothing else.
};

// The shares of one product go through the weights together.
struct Product {
  Operation operation;
  std::vector<Share> shares;
};

// Work that the GPU has accepted. Its weights and buffers must live until it is done.
class Submission {
 public:
  virtual ~Submission() = default;

  // True once the outputs can be read. A zero timeout polls. An error means that the device is lost for good.
  virtual absl::StatusOr<bool> Wait(absl::Duration timeout) = 0;

  // Both are known once Wait has returned true.
  virtual absl::Duration gpu_time() const = 0;
  virtual uint32_t dispatches() const = 0;
};

// Outlives everything that it returns. Submit and the Submissions belong to one thread at a time; all else is
// thread-safe. Lack of memory is RESOURCE_EXHAUSTED and changes nothing; a lost device is UNAVAILABLE.
class Engine {
 public:
  // How many Submissions may exist at once. Their copies and products overlap where the device allows.
  static constexpr size_t kMaxSubmissions = 3;

  virtual ~Engine() = default;

  virtual const DeviceDescription& device() const = 0;
  virtual MemoryUse memory() const = 0;

  // INVALID_ARGUMENT names what is wrong with the spec.
  virtual absl::StatusOr<std::unique_ptr<WeightLoader>> BeginWeight(WeightSpec spec) = 0;

  // Cheap enough to call for each request. The contents are whatever an earlier user left.
  virtual absl::StatusOr<std::unique_ptr<HostBuffer>> Allocate(uint64_t bytes, HostUse use) = 0;

  // Lets the GPU reach the caller's mapping, which is aligned to 64 KiB at both ends and outlives the buffer.
  // UNIMPLEMENTED where the device cannot.
  virtual absl::StatusOr<std::unique_ptr<HostBuffer>> Import(std::span<std::byte> mapping) = 0;

  // A rough forecast of the GPU time of `tokens` tokens of `slots` slots, for cutting work into bounded submissions.
  virtual absl::Duration Estimate(const Operation& operation, uint64_t tokens, uint32_t slots) const = 0;

  // Starts products of any size and returns at once. Ids and router weights are read during the call only.
  virtual absl::StatusOr<std::unique_ptr<Submission>> Submit(std::span<const Product> products) = 0;
};

struct EngineOptions {
  std::string device = "gpu";   // "gpu" for the best real one, "cpu" for lavapipe, or an index.
  std::string kernel = "auto";  // Or one of the device's kernels.
  std::string pipeline_cache;   // A disposable file, or empty for none.
};

// Refuses an impossible spec by naming the field, as BeginWeight does.
absl::Status ValidateWeightSpec(const WeightSpec& spec);

// The GPU memory that a valid weight takes, on any device.
uint64_t ResidentBytes(const WeightSpec& spec);

absl::StatusOr<std::vector<DeviceDescription>> ListDevices();

// Where no device fits, the error lists those seen and the likely cause.
absl::StatusOr<std::unique_ptr<Engine>> OpenEngine(const EngineOptions& options);

}  // namespace quern
