// The products that the kernel benchmark times.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/formats/operation.h"

namespace quern::bench {

struct Cell {
  std::string family;
  WeightSpec spec;
  uint32_t tokens = 1;
  uint32_t slots = 1;  // Experts for each token.
  bool zipf = false;

  bool routed() const { return spec.matrices > 1; }
  bool SameWeight(const Cell& other) const;
  // Such as "dense Q4_K 14336x4096 N=16", which is what --filter matches.
  std::string Name() const;
};

// The families dense, experts, types, unseen (drawn from the seed) and cliff. Cells with one weight are adjacent.
std::vector<Cell> AllCells(uint64_t seed);

}  // namespace quern::bench
