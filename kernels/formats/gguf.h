// Reads GGUF files, whole or split. Only the directory of tensors is held in memory. Data is read with pread, so a file
// that shrinks under the reader gives an error where a mapping would give a signal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/formats/weight_type.h"

namespace quern {

// Of a whole model. Real ones have a few thousand tensors, tens of keys and names under 64 bytes.
inline constexpr uint64_t kMaxGgufTensors = 1 << 18;
inline constexpr uint64_t kMaxGgufKeys = 1 << 16;
inline constexpr uint64_t kMaxGgufNameBytes = 1024;

// GGUF's type id for 32-bit integers, which are not weights.
inline constexpr uint32_t kGgufInt32 = 26;

struct GgufTensor {
  std::string name;
  uint32_t type_id = 0;
  std::vector<uint64_t> shape;  // Row-major: the reverse of the file's order.
  uint64_t bytes = 0;
  size_t part = 0;      // Which file of a split model holds it,
  uint64_t offset = 0;  // and where, from that file's start.

  // No value for the integer types and others that Quern does not multiply.
  std::optional<WeightType> type() const { return TypeFromId(type_id); }
};

class GgufPart;

// Thread-safe. Every error names the file and the cause.
class GgufModel {
 public:
  using PathCheck = std::function<absl::Status(const std::filesystem::path&)>;

  // `path` is a whole model or any part of a split one. `check`, if set, may refuse each file before it is opened.
  static absl::StatusOr<GgufModel> Open(const std::filesystem::path& path, const PathCheck& check = {});

  // The file's stem, without a split model's "-00001-of-00003".
  const std::string& name() const { return name_; }
  // general.architecture, or empty.
  const std::string& architecture() const { return architecture_; }
  // In the files' order. They keep their addresses when the model is moved.
  std::span<const GgufTensor> tensors() const { return tensors_; }
  // Null if there is none.
  const GgufTensor* Find(std::string_view name) const;
  const std::filesystem::path& PathOf(const GgufTensor& tensor) const;

  // Fills `bytes` from `offset` bytes into the tensor.
  absl::Status Read(const GgufTensor& tensor, uint64_t offset, std::span<std::byte> bytes) const;
  absl::StatusOr<std::vector<std::byte>> ReadAll(const GgufTensor& tensor) const;
  // For F32, F16 and BF16 tensors.
  absl::StatusOr<std::vector<float>> ReadFloats(const GgufTensor& tensor) const;

 private:
  std::string name_;
  std::string architecture_;
  std::vector<std::shared_ptr<const GgufPart>> parts_;
  std::vector<GgufTensor> tensors_;
  std::map<std::string, size_t, std::less<>> index_by_name_;
};

// A name from a file or a request, fit for a one-line message: quoted, with control characters escaped, and cut short.
std::string Quoted(std::string_view text);

// Such as "[8, 256, 512]".
std::string ShapeText(std::span<const uint64_t> shape);

}  // namespace quern
