#include "kernels/plan/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace quern {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// Rounding grows with the length of a chain of F32 additions. At 32,768 columns it is still within `exact`.
constexpr uint32_t kMostStepsPerPart = 256;

// What the widest launch leaves over goes to launches of these widths.
constexpr std::array<uint32_t, 4> kNarrowerWidths = {8, 16, 32, 64};

using Widths = absl::InlinedVector<uint32_t, 5>;

// The runs of each width, as Plan describes them.
Widths CountRuns(const Census& census, std::span<const uint32_t> widths) {
  Widths runs(widths.size());
  for (const auto& [count, groups] : census.entries) {
    runs.back() += count / widths.back() * groups;
    if (const uint32_t rest = count % widths.back(); rest > 0) {
      runs[std::ranges::lower_bound(widths, rest) - widths.begin()] += groups;
    }
  }
  return runs;
}

}  // namespace

Planner::Planner(const DeviceFacts& facts, const WeightSpec& spec, std::optional<Kernel> forced)
    : model_(facts, spec),
      matrices_(spec.matrices),
      // Each of an FFN's three products may take a third of the quarter that a round leaves free.
      most_partial_rows_(facts.ScratchBytes() / 12 / (RoundUp(spec.rows, kTileRows) * sizeof(float))),
      forced_(forced.has_value()),
      menu_(Menu(facts, LayoutOf(spec.type), forced)) {
  std::ranges::stable_sort(menu_, {}, &Variant::tokens);
  for (const Precision precision : {Precision::kDefault, Precision::kExact, Precision::kInt8}) {
    orders_.at(static_cast<size_t>(precision)) = BestFixedOrder(precision);
  }
}

// Any shader that is precise enough may compete. With a kernel forced, the least precise of those is the one meant.
bool Planner::Serves(Shader shader, Precision precision) const {
  const auto looseness = [](Shader s) {
    return s == Shader::kVector || s == Shader::kTiled ? 0 : s == Shader::kCoopmatInt8 ? 2 : 1;
  };
  const int allowed = precision == Precision::kExact ? 0 : precision == Precision::kInt8 ? 2 : 1;
  const auto looser = [&](const Variant& other) {
    return looseness(other.shader) > looseness(shader) && looseness(other.shader) <= allowed;
  };
  return looseness(shader) <= allowed && !(forced_ && std::ranges::any_of(menu_, looser));
}

bool Planner::Allows(const Rules& rules, const Variant& variant) const {
  if (!rules.order) return Serves(variant.shader, rules.precision);
  return variant.shader == rules.order->shader && rules.order->teams_k <= variant.most_teams_k();
}

void Planner::ForEachLaunch(const Rules& rules, const Census& census, uint32_t width, uint32_t runs,
                            absl::FunctionRef<void(const Launch&, double)> visit) const {
  const uint32_t steps = model_.steps(), least_splits = CeilDiv(steps, kMostStepsPerPart);
  const uint32_t matrices = std::min(runs, census.groups),
                 routed = std::min<uint64_t>(uint64_t{runs} * width, census.routed);
  for (const Variant& variant : std::ranges::equal_range(menu_, width, {}, &Variant::tokens)) {
    if (!Allows(rules, variant)) continue;
    for (uint32_t teams_k = 1; teams_k <= variant.most_teams_k(); teams_k *= 2) {
      if (rules.order && teams_k != rules.order->teams_k) continue;
      for (const uint32_t more : {1, 2, 3, 4, 6, 8, 16}) {
        const Launch launch{variant, teams_k, CeilDiv(steps, CeilDiv(steps, least_splits * more))};
        // Splitting is only for filling the device.
        if (more > 1 && (rules.order || least_splits * more * teams_k > steps || model_.Fill(launch, runs) > 1.3 ||
                         uint64_t{launch.splits} * census.routed > most_partial_rows_)) {
          break;
        }
        visit(launch, model_.Seconds(model_.Of(launch, runs), matrices, routed));
      }
    }
  }
}

// The best launch for each width that has runs.
Plan Planner::Assemble(const Rules& rules, const Census& census, std::span<const uint32_t> widths) const {
  const Widths runs = CountRuns(census, widths);
  // One matrix in two unequal runs is read twice, where two equal ones of a single launch share the cache.
  if (widths.size() > 1 && census.groups == 1 && runs.back() < 2) return {.seconds = kNever};
  Plan plan;
  Strain strain;
  for (size_t i = 0; i < widths.size(); ++i) {
    if (runs[i] == 0) continue;
    double least = kNever;
    Launch& best = plan.launches.emplace_back();
    ForEachLaunch(rules, census, widths[i], runs[i], [&](const Launch& launch, double seconds) {
      if (seconds < least) least = seconds, best = launch;
    });
    if (least == kNever) return {.seconds = kNever};
    strain += model_.Of(best, runs[i], i + 1 == widths.size());
  }
  plan.seconds = runs.back() == 0 ? kNever : model_.Seconds(strain, census.groups, census.routed);
  return plan;
}

Plan Planner::Search(const Rules& rules, const Census& census) const {
  Plan best{.seconds = kNever};
  const auto consider = [&](std::span<const uint32_t> widths) {
    if (Plan plan = Assemble(rules, census, widths); plan.seconds < best.seconds) best = std::move(plan);
  };
  Widths ladder;
  uint32_t previous = 0;
  for (const Variant& variant : menu_) {
    const uint32_t width = variant.tokens;
    if (width == previous || !Allows(rules, variant)) continue;
    // A width that holds every group leaves wider ones nothing to gain, unless they bring matrix units.
    if (previous >= std::max(census.largest, 16U)) break;
    previous = width;
    consider({&width, 1});
    ladder.push_back(width);
    if (ladder.size() > 1) consider(ladder);
    if (std::ranges::count(kNarrowerWidths, width) == 0) ladder.pop_back();
  }
  return best;
}

// The least bad over batches from small to large, in the geometric mean.
Planner::Order Planner::BestFixedOrder(Precision precision) const {
  Order best;
  double least = kNever;
  for (const Shader shader : {Shader::kVector, Shader::kTiled, Shader::kCoopmat, Shader::kCoopmatStaged,
                              Shader::kCoopmatInt8, Shader::kCoopmat2}) {
    for (uint32_t teams_k = 1; teams_k <= 8 && Serves(shader, precision); teams_k *= 2) {
      double product = 1;
      for (const uint32_t count : {1, 8, 64, 512}) {
        Census census;
        census.groups = std::min(matrices_, 8 * count), census.routed = census.groups * count, census.largest = count;
        census.entries = {{count, census.groups}};
        product *= Search({precision, Order{shader, teams_k}}, census).seconds;
      }
      if (product < least) least = product, best = {shader, teams_k};
    }
  }
  return best;
}

Plan Planner::Choose(const Demand& demand) const {
  if (demand.census.routed == 0) return {};
  const Order& order = orders_.at(static_cast<size_t>(demand.precision));
  return Search({demand.precision, demand.reproducible ? std::optional(order) : std::nullopt}, demand.census);
}

std::vector<Plan> Planner::Candidates(const Demand& demand) const {
  std::vector<Plan> plans;
  uint32_t previous = 0;
  for (const Variant& variant : menu_) {
    const uint32_t width = variant.tokens;
    if (std::exchange(previous, width) == width) continue;
    ForEachLaunch({demand.precision}, demand.census, width, CountRuns(demand.census, {&width, 1})[0],
                  [&](const Launch& launch, double seconds) { plans.push_back({{launch}, seconds}); });
  }
  return plans;
}

double Planner::RoughSeconds(uint64_t routed, Precision precision) const {
  const auto slots = static_cast<double>(routed);
  const double touched = matrices_ == 1 ? 1 : -std::expm1(-slots / matrices_) * matrices_;
  const Shader shader = orders_.at(static_cast<size_t>(precision)).shader;
  return model_.RoughSeconds(touched, slots, shader != Shader::kVector && shader != Shader::kTiled);
}

}  // namespace quern
