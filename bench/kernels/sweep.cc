#include "bench/kernels/sweep.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace quern::bench {

bool Sweep(VulkanEngine& engine, std::span<const Cell> cells, Precision precision, std::ostream& csv) {
  QuernRunner runner(engine);
  bool right = true;
  csv << "cell,chosen,plan,forecast_us,us,error,pipeline\n";
  for (const Cell& cell : cells) {
    const Workload workload(cell);
    runner.SetUp(cell, workload);
    const ResidentWeight& weight = runner.weight();
    const Demand demand{runner.census(), precision};
    const Plan chosen = weight.PlanFor(demand);
    const auto time = [&](const Plan& plan) {
      const Measurement measured = runner.TimeBriefly(plan);
      right &= measured.error <= ProductErrorBound(precision);
      csv << absl::StrFormat("%s,%d,%s,%.2f,%.2f,%.1e,\"%s\"\n", cell.Name(), &plan == &chosen, plan.Describe(),
                             plan.seconds * 1e6, measured.seconds * 1e6, measured.error,
                             engine.pipelines().Product(weight.layout(), plan.launches.back().variant).Statistics());
    };
    time(chosen);
    for (const Plan& plan : weight.planner().Candidates(demand)) {
      if (plan.seconds < 2 * chosen.seconds) time(plan);
    }
  }
  return right;
}

}  // namespace quern::bench
