// Chooses kernel, tiles and K split for a product: a pure function of its shape and the device's facts.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/plan/cost_model.h"
#include "kernels/plan/grouping.h"

namespace quern {

struct Demand {
  Census census;
  Precision precision = Precision::kDefault;
  bool reproducible = false;  // Then the order in which a token's products are added does not depend on the census.

  bool operator==(const Demand&) const = default;
};

class Planner {
 public:
  Planner(const DeviceFacts& facts, const WeightSpec& spec, std::optional<Kernel> forced);

  std::span<const Variant> menu() const { return menu_; }

  // It has no launches if nothing is routed.
  Plan Choose(const Demand& demand) const;

  // Every plan of one launch that Choose weighs up, and some that it need not.
  std::vector<Plan> Candidates(const Demand& demand) const;

  // For `routed` slots spread evenly over the matrices. Cheap enough to ask for every request.
  double RoughSeconds(uint64_t routed, Precision precision) const;

 private:
  // All that decides a token's bits.
  struct Order {
    Shader shader = Shader::kVector;
    uint32_t teams_k = 1;
  };
  struct Rules {
    Precision precision;
    std::optional<Order> order;
  };

  bool Serves(Shader shader, Precision precision) const;
  bool Allows(const Rules& rules, const Variant& variant) const;
  void ForEachLaunch(const Rules& rules, const Census& census, uint32_t width, uint32_t runs,
                     absl::FunctionRef<void(const Launch&, double seconds)> visit) const;
  Plan Assemble(const Rules& rules, const Census& census, std::span<const uint32_t> widths) const;
  Plan Search(const Rules& rules, const Census& census) const;
  Order BestFixedOrder(Precision precision) const;

  CostModel model_;
  uint32_t matrices_;
  uint64_t most_partial_rows_;
  bool forced_;
  std::vector<Variant> menu_;    // Narrowest first.
  std::array<Order, 3> orders_;  // For each precision, where it is to be reproducible.
};

}  // namespace quern
