// The digests that identify weights and models. docs/protocol.md defines them for other languages.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "kernels/formats/operation.h"

namespace quern {

// Sums a hash of each row and its index, so rows may come in any order, in any grouping and from any thread.
class WeightDigest {
 public:
  // `shape` is row-major and agrees with `spec`.
  WeightDigest(const WeightSpec& spec, std::span<const uint64_t> shape);

  // Takes whole rows, which start `offset` bytes into the weight.
  void AddRows(uint64_t offset, std::span<const std::byte> rows);

  // Follows one AddRows of every row. Never 0.
  uint64_t Finish() const;

 private:
  uint64_t row_bytes_;
  uint64_t description_;
  std::atomic<uint64_t> row_sum_ = 0;
};

class ModelDigest {
 public:
  explicit ModelDigest(std::string_view architecture);

  // In any order.
  void AddWeight(std::string_view name, uint64_t digest);

  // Never 0.
  uint64_t Finish() const;

 private:
  uint64_t architecture_;
  uint64_t weight_sum_ = 0;
};

// Sixteen hexadecimal digits, as messages and listings show a digest.
std::string DigestText(uint64_t digest);

}  // namespace quern
