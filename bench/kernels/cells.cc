#include "bench/kernels/cells.h"

#include <cmath>
#include <random>

#include "absl/strings/str_format.h"
#include "kernels/formats/rounding.h"

namespace quern::bench {
namespace {

using enum WeightType;

struct Model {
  WeightSpec spec;
  uint32_t slots;
};

const Model kQwen3{{kQ4_K, 128, 768, 2048}, 8};
const Model kGptOss{{kMXFP4, 32, 2880, 2880}, 4};
const Model kDeepSeek{{kQ4_K, 256, 2048, 7168}, 8};

// Sizes are uniform in their logarithm. The draws avoid the standard distributions, which differ between libraries.
Cell DrawCell(std::mt19937_64& random) {
  const auto between = [&](double least, double most) {
    return static_cast<uint32_t>(least * std::pow(most / least, static_cast<double>(random() >> 11) * 0x1p-53));
  };
  for (;;) {
    const TypeInfo& info = AllTypes()[random() % AllTypes().size()];
    Cell cell{"unseen",
              {info.type, 1, between(512, 32768), RoundUp(between(512, 32768), std::max(32U, info.block_elements))}};
    cell.tokens = between(1, 3001);
    if (random() % 2 == 0)
      cell.spec.matrices = between(8, 257), cell.slots = between(2, 9), cell.zipf = random() % 2 == 0;
    if (cell.spec.FileBytes() <= uint64_t{2} << 30 && uint64_t{cell.tokens} * cell.slots * cell.spec.rows <= 1 << 28)
      return cell;
  }
}

}  // namespace

bool Cell::SameWeight(const Cell& other) const {
  const auto key = [](const WeightSpec& spec) { return std::tuple(spec.type, spec.matrices, spec.rows, spec.columns); };
  return key(spec) == key(other.spec);
}

std::string Cell::Name() const {
  const std::string routing =
      routed() ? absl::StrFormat(" %d/%d %s", slots, spec.matrices, zipf ? "zipf" : "uniform") : "";
  return absl::StrFormat("%s %s %dx%d%s N=%d", family, Info(spec.type).name, spec.rows, spec.columns, routing, tokens);
}

std::vector<Cell> AllCells(uint64_t seed) {
  std::vector<Cell> cells;
  for (const WeightType type : {kQ4_K, kQ4_0, kQ6_K, kQ8_0, kIQ2_XS, kMXFP4}) {
    for (const WeightSpec& spec : {WeightSpec{type, 1, 14336, 4096}, WeightSpec{type, 1, 4096, 14336}}) {
      for (const uint32_t tokens : {1, 4, 8, 16, 32, 64, 128, 512, 2048}) cells.push_back({"dense", spec, tokens});
    }
  }
  for (const Model& model : {kQwen3, kGptOss, kDeepSeek}) {
    for (const bool zipf : {false, true}) {
      for (const uint32_t tokens : {1, 8, 32, 128, 512, 2048})
        cells.push_back({"experts", model.spec, tokens, model.slots, zipf});
    }
  }
  for (const TypeInfo& info : AllTypes()) {
    for (const uint32_t tokens : {1, 16, 512}) cells.push_back({"types", {info.type, 1, 14336, 4096}, tokens});
  }
  std::mt19937_64 random(seed);
  for (int i = 0; i < 40; ++i) cells.push_back(DrawCell(random));

  for (uint32_t tokens = 1; tokens <= 272; ++tokens) cells.push_back({"cliff", {kQ4_K, 1, 14336, 4096}, tokens});
  for (const uint32_t tokens : {512, 513, 1024, 1025}) cells.push_back({"cliff", {kQ4_K, 1, 14336, 4096}, tokens});
  for (uint32_t tokens = 1; tokens <= 64; ++tokens) cells.push_back({"cliff", kQwen3.spec, tokens, kQwen3.slots});
  return cells;
}

}  // namespace quern::bench
