// Writes GGUF files for the demo, benchmarks and tests. It checks nothing, so that tests can write wrong ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "kernels/formats/weight_type.h"

namespace quern {

class GgufWriter {
 public:
  void AddString(std::string_view key, std::string_view value);
  void AddU32(std::string_view key, uint32_t value);

  // Shapes are row-major.
  void AddTensor(std::string_view name, WeightType type, const std::vector<uint64_t>& shape,
                 std::vector<std::byte> bytes);
  void AddFloats(std::string_view name, const std::vector<uint64_t>& shape, std::span<const float> values);

  absl::Status Write(const std::filesystem::path& path) const;

 private:
  uint64_t key_count_ = 0;
  std::string keys_;
  std::string directory_;
  uint64_t data_bytes_ = 0;
  std::vector<std::vector<std::byte>> data_;
};

}  // namespace quern
