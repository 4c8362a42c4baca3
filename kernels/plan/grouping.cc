#include "kernels/plan/grouping.h"

#include <algorithm>
#include <utility>

#include "kernels/formats/rounding.h"

namespace quern {
namespace {

template <typename Visit>
void ForEachRoute(std::span<const Routing> routings, Visit visit) {
  uint32_t first_input = 0, output = 0;
  for (const Routing& routing : routings) {
    for (uint32_t token = 0; token < routing.tokens; ++token, first_input += routing.inputs_per_token) {
      for (uint32_t slot = 0, input = 0; slot < routing.slots; ++slot, ++output) {
        const int32_t matrix = routing.Matrix(token, slot);
        if (matrix != Routing::kPadding) visit(matrix, Route{first_input + input, output});
        if (++input == routing.inputs_per_token) input = 0;
      }
    }
  }
}

}  // namespace

Census::Census(const Grouping& grouping) : groups(grouping.groups.size()), routed(grouping.routed) {
  for (const Group& group : grouping.groups) {
    // No tile ends within an eight, beyond the first.
    const uint32_t count = group.count <= 8 ? group.count : RoundUp(group.count, 8);
    auto* entry = std::ranges::lower_bound(entries, count, {}, &Entry::count);
    if (entry == entries.end() || entry->count != count) entry = entries.insert(entry, {count, 0});
    ++entry->groups;
    largest = std::max(largest, count);
  }
}

Grouping GroupByMatrix(std::span<const Routing> routings, uint32_t matrices) {
  Grouping grouping;
  for (const Routing& routing : routings) {
    grouping.inputs += routing.tokens * routing.inputs_per_token;
    grouping.outputs += routing.tokens * routing.slots;
  }
  if (grouping.inputs == grouping.outputs &&
      std::ranges::all_of(routings, [](const Routing& r) { return r.ids.empty(); })) {
    grouping.routed = grouping.outputs;
    if (grouping.routed > 0) grouping.groups.push_back({.count = grouping.routed});
    return grouping;
  }

  std::vector<uint32_t> next(matrices);
  ForEachRoute(routings, [&](int32_t matrix, Route) { ++next[matrix]; });
  for (uint32_t matrix = 0; matrix < matrices; ++matrix) {
    const uint32_t count = std::exchange(next[matrix], grouping.routed);
    if (count > 0) grouping.groups.push_back({matrix, grouping.routed, count});
    grouping.routed += count;
  }
  grouping.routes.resize(grouping.routed);
  ForEachRoute(routings, [&](int32_t matrix, Route route) { grouping.routes[next[matrix]++] = route; });
  return grouping;
}

}  // namespace quern
