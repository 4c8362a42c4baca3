// One GGUF file: its descriptor and its parsed header. GgufModel joins the parts of a split model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/formats/gguf.h"

namespace quern {

inline constexpr std::string_view kGgufMagic = "GGUF";
inline constexpr uint32_t kGgufDefaultAlignment = 32;

enum class GgufValue : uint8_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };

struct GgufHeader {
  std::string architecture;
  uint64_t alignment = kGgufDefaultAlignment;
  uint64_t split_number = 0;  // From 0.
  uint64_t split_count = 0;   // 0 or 1 for a whole model.
  uint64_t split_tensors = 0;
  std::vector<GgufTensor> tensors;  // Each lies inside the file, apart from the others.
};

class GgufPart {
 public:
  static absl::StatusOr<std::unique_ptr<GgufPart>> Open(const std::filesystem::path& path);
  GgufPart(const GgufPart&) = delete;
  GgufPart& operator=(const GgufPart&) = delete;
  ~GgufPart();

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }

  // The errors of these two do not name the file: InFile adds that.
  absl::StatusOr<GgufHeader> ReadHeader() const;
  absl::Status Read(uint64_t offset, std::span<std::byte> bytes) const;

 private:
  GgufPart(std::filesystem::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_;
  uint64_t size_ = 0;
};

// Puts the file's name before an error's message.
absl::Status InFile(const std::filesystem::path& path, const absl::Status& status);

}  // namespace quern
