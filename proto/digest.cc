#include "proto/digest.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace quern {
namespace {

uint64_t Hash(const auto& values) { return XXH3_64bits(values.data(), values.size() * sizeof(values[0])); }
uint64_t HashPair(uint64_t first, uint64_t second) { return Hash(std::array{first, second}); }

// The API keeps 0 for "no digest".
uint64_t NonZero(uint64_t digest) { return std::max<uint64_t>(digest, 1); }

}  // namespace

WeightDigest::WeightDigest(const WeightSpec& spec, std::span<const uint64_t> shape)
    : row_bytes_(spec.RowBytes()),
      description_(Hash(std::array<uint64_t, 4>{static_cast<uint64_t>(spec.type), Hash(shape), Hash(spec.scales),
                                                Hash(spec.bias)})) {}

void WeightDigest::AddRows(uint64_t offset, std::span<const std::byte> rows) {
  uint64_t sum = 0;
  for (uint64_t at = 0, index = offset / row_bytes_; at < rows.size(); at += row_bytes_, ++index) {
    sum += HashPair(index, Hash(rows.subspan(at, row_bytes_)));
  }
  row_sum_ += sum;
}

uint64_t WeightDigest::Finish() const { return NonZero(HashPair(description_, row_sum_)); }

ModelDigest::ModelDigest(std::string_view architecture) : architecture_(Hash(architecture)) {}

void ModelDigest::AddWeight(std::string_view name, uint64_t digest) { weight_sum_ += HashPair(Hash(name), digest); }

uint64_t ModelDigest::Finish() const { return NonZero(HashPair(architecture_, weight_sum_)); }

std::string DigestText(uint64_t digest) { return absl::StrFormat("%016x", digest); }

}  // namespace quern
