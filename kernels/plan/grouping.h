// Sorts a product's slots by the matrix that they use. The host has the ids anyway, so no kernel looks at one.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/formats/operation.h"

namespace quern {

// A row of x, and the row of y that its product goes to.
struct Route {
  uint32_t input = 0;
  uint32_t output = 0;
};

// Consecutive routes that use one matrix.
struct Group {
  uint32_t matrix = 0;
  uint32_t first = 0;
  uint32_t count = 0;
};

struct Grouping {
  uint32_t inputs = 0;
  uint32_t outputs = 0;       // Padding included.
  uint32_t routed = 0;        // Padding left out.
  std::vector<Group> groups;  // None is empty.
  std::vector<Route> routes;  // Empty if the product is dense: one group, in which input i gives output i.
};

// All that planning needs of a grouping: how many groups there are of each size.
struct Census {
  struct Entry {
    uint32_t count = 0;
    uint32_t groups = 0;

    bool operator==(const Entry&) const = default;
  };

  Census() = default;
  explicit Census(const Grouping& grouping);
  bool operator==(const Census&) const = default;

  uint32_t groups = 0;
  uint32_t routed = 0;
  uint32_t largest = 0;
  absl::InlinedVector<Entry, 8> entries;
};

// Inputs and outputs are numbered through all routings in turn.
Grouping GroupByMatrix(std::span<const Routing> routings, uint32_t matrices);

}  // namespace quern
