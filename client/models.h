// What a server holds, and what a client gives it to hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/call.h"
#include "kernels/formats/operation.h"

namespace quern::client {

struct WeightInfo {
  std::string name;
  std::string type;  // Such as "Q4_K".
  Shape shape;
  uint64_t digest = 0;
  uint64_t file_bytes = 0;
  uint64_t resident_bytes = 0;
  bool has_scales = false;
  bool has_bias = false;
};

struct ModelInfo {
  std::string name;
  std::string architecture;
  uint64_t digest = 0;
  std::vector<WeightInfo> weights;  // Sorted by name.
};

struct ServerInfo {
  std::string version;
  std::string device;
  std::string driver;
  bool software = false;  // The device is a CPU, as lavapipe's is.
  std::vector<std::string> kernels;
  uint64_t memory_bytes = 0;
  uint64_t weight_bytes = 0;
  uint64_t free_bytes = 0;
  uint64_t max_request_bytes = 0;
  uint64_t max_reply_bytes = 0;
  uint64_t max_queued_bytes = 0;
  uint32_t max_slots = 0;
};

struct WeightSource {
  std::string name;
  Shape shape;  // Agrees with `spec`.
  WeightSpec spec;
  // Fills `bytes` from `offset` on, with blocks as a GGUF file holds them. Several threads call it at once.
  std::function<absl::Status(uint64_t offset, std::span<std::byte> bytes)> read;
};

struct ModelSource {
  std::string name;
  std::string architecture;  // GGUF's general.architecture.
  std::vector<WeightSource> weights;
  uint64_t skipped_tensors = 0;  // Those of a file that are not weights.
};

// Reads only the file's header. The model is named after the file; any part of a split model stands for all of it.
absl::StatusOr<ModelSource> OpenGguf(const std::string& path);

// A weight in the caller's memory, which must outlive the source.
WeightSource WeightInMemory(std::string name, Shape shape, WeightSpec spec, std::span<const std::byte> bytes);

struct UploadProgress {
  // Every weight is hashed first, so that the server can verify it, and skip those that it already holds.
  enum class Stage : uint8_t { kHashing, kSending };

  Stage stage = Stage::kHashing;
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;
};

struct UploadOptions {
  bool replace = false;                                 // Whether other content under the same name gives way.
  std::function<void(const UploadProgress&)> progress;  // Called on the uploading thread.
};

}  // namespace quern::client
