#include "kernels/formats/synthetic.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <utility>

#include "kernels/formats/element.h"
#include "kernels/formats/reference.h"

namespace quern {
namespace {

constexpr size_t kDistinctBlocks = 1024;

// Random bits are a valid block of any type, but mostly one with a wild scale. Every type keeps its scales within eight
// bytes of one end, so changing those at random while it helps tames a block without knowing its type.
void DrawBlock(const TypeInfo& info, double typical, std::mt19937_64& random, std::span<std::byte> block) {
  std::vector<float> values(info.block_elements);
  const auto wildness = [&]() -> double {
    DecodeBlocks(info.type, block, values);
    double sum = 0, squares = 0;
    for (const double value : values) sum += value, squares += value * value;
    const double mean = sum / static_cast<double>(values.size()),
                 spread = std::sqrt(squares / static_cast<double>(values.size()) - mean * mean);
    if (!std::isnormal(spread)) return INFINITY;
    return std::max(0.0, std::abs(std::log2(spread / typical)) - 0.7) +
           std::max(0.0, std::log2(std::abs(mean) / typical) + 1);
  };
  // A search can get stuck, where scale and offset cancel, and some types have no block of the wanted size at all.
  for (int attempt = 0;; ++attempt) {
    std::ranges::generate(block, [&] { return std::byte(random()); });
    double best = wildness();
    for (int change = 0; change < 3000; ++change) {
      if (best <= 0.25 * attempt) return;
      std::byte& byte = block[(block.size() - 8 + random() % 16) % block.size()];
      const std::byte before = std::exchange(byte, std::byte(random()));
      if (const double now = wildness(); now <= best) {
        best = now;
      } else {
        byte = before;
      }
    }
  }
}

}  // namespace

std::vector<std::byte> RandomWeightBytes(const WeightSpec& spec, uint64_t seed) {
  const TypeInfo& info = Info(spec.type);
  const double typical = 1 / std::sqrt(spec.columns);
  std::mt19937_64 random(seed);

  // The weight is drawn from a pool of blocks, which makes gigabytes in seconds.
  const size_t stride = info.quantized() ? info.block_bytes : 32;
  std::vector<std::byte> pool(stride * std::min<size_t>(kDistinctBlocks, spec.FileBytes() / stride + 1));
  if (info.quantized()) {
    const size_t drawn = std::min(pool.size(), stride * kDistinctBlocks * 32 / info.block_elements);
    pool.resize(drawn);
    for (size_t at = 0; at < drawn; at += stride) DrawBlock(info, typical, random, std::span(pool).subspan(at, stride));
  } else {
    std::vector<float> values = RandomActivations(pool.size() / info.block_bytes, seed);
    for (float& value : values) value *= static_cast<float>(typical);
    pool = FromFloats(ElementTypeOf(spec.type), values);
  }

  std::vector<std::byte> bytes(spec.FileBytes());
  const uint64_t choices = pool.size() / stride;
  for (size_t at = 0; at < bytes.size(); at += stride) {
    std::memcpy(&bytes[at], &pool[((random() >> 32) * choices >> 32) * stride], std::min(stride, bytes.size() - at));
  }
  return bytes;
}

std::vector<float> RandomActivations(size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<float> values(count);
  // The sum of four uniform numbers is near enough to normal, at a tenth of the cost.
  for (float& value : values) {
    const uint64_t bits = random();
    const uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    value = static_cast<float>((static_cast<double>(sum) - 2 * 65535) * std::sqrt(3.0) / 65536);
  }
  return values;
}

std::vector<int32_t> RandomIds(uint32_t tokens, uint32_t slots, uint32_t experts, double skew, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<double> popularity(experts);
  for (uint32_t expert = 0; expert < experts; ++expert) popularity[expert] = std::pow(expert + 1, -skew);
  std::discrete_distribution<int32_t> draw(popularity.begin(), popularity.end());

  std::vector<int32_t> ids;
  while (ids.size() < size_t{tokens} * slots) {
    const int32_t id = draw(random);
    const auto taken = std::span(ids).last(ids.size() % slots);
    if (taken.size() >= experts || std::ranges::find(taken, id) == taken.end()) ids.push_back(id);
  }
  return ids;
}

}  // namespace quern
