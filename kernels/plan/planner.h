// Chooses kernel, tiles and K split for a product, from its shape and the device's facts alone.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/plan/grouping.h"
#include "kernels/plan/variant.h"

namespace quern {

// One dispatch. Its variant's teams divide rows, tokens and K; workgroups divide K further into `splits` parts.
struct Launch {
  Variant variant;
  uint32_t teams_n = 1;
  uint32_t teams_k = 1;
  uint32_t splits = 1;

  uint32_t teams_m() const { return variant.teams / (teams_n * teams_k); }
  // What one workgroup covers.
  uint32_t row_tiles() const { return teams_m() * variant.row_tiles; }
  uint32_t width() const { return teams_n * variant.tokens; }
};

// Launches that run side by side, narrowest first. Each group is cut into runs for the widest, and what is left over
// goes to the narrowest that holds it.
struct Plan {
  absl::InlinedVector<Launch, 4> launches;

  // At most one form besides the floats, which always exist.
  Form form() const;
  std::string Describe() const;
};

class Planner {
 public:
  Planner(const DeviceFacts& facts, const WeightSpec& spec, std::optional<Kernel> forced);

  std::span<const Variant> menu() const { return menu_; }

  // With `reproducible`, the order in which a token's products are added does not depend on `groups`.
  Plan Choose(std::span<const Group> groups, Precision precision, bool reproducible) const;

  double Seconds(const Plan& plan, std::span<const Group> groups) const;

 private:
  DeviceFacts facts_;
  Layout layout_;
  uint32_t row_tiles_;
  uint32_t steps_;
  std::optional<Kernel> forced_;
  std::vector<Variant> menu_;
};

}  // namespace quern
