#include "kernels/plan/planner.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace quern {

Form Plan::form() const {
  Form form = Form::kFloats;
  for (const Launch& launch : launches) form = std::max(form, launch.variant.form());
  return form;
}

std::string Plan::Describe() const {
  return absl::StrJoin(launches, " + ", [](std::string* out, const Launch& launch) {
    absl::StrAppendFormat(out, "%s n%d k%d/%d", launch.variant.Describe(), launch.teams_n, launch.teams_k, launch.splits);
  });
}

Planner::Planner(const DeviceFacts& facts, const WeightSpec& spec, std::optional<Kernel> forced)
    : facts_(facts),
      layout_(LayoutOf(spec.type)),
      row_tiles_(CeilDiv(spec.rows, kTileRows)),
      steps_(CeilDiv(spec.columns, kStepColumns)),
      forced_(forced),
      menu_(Menu(facts, layout_, forced)) {}

Plan Planner::Choose(std::span<const Group> groups, Precision precision, bool reproducible) const {
  uint32_t most = 0;
  for (const Group& group : groups) most = std::max(most, group.count);
  if (reproducible) most = 16;
  const Variant* best = nullptr;
  for (const Variant& variant : menu_) {
    const bool floats = variant.shader == Shader::kVector || variant.shader == Shader::kTiled;
    if (precision == Precision::kExact && !floats) continue;
    if (precision != Precision::kInt8 && variant.shader == Shader::kCoopmatInt8) continue;
    if (!best || (variant.shader != best->shader && (forced_ || most > 2)) || (variant.tokens <= most && variant.tokens > best->tokens) || (most <= 4 && variant.feed == Feed::kFloats)) best = &variant;
  }
  Launch launch{*best};
  if (best->teams_are_independent() && steps_ > 2) launch.teams_k = 2;
  launch.splits = std::max(steps_ >= 8 ? 3U : 1U, CeilDiv(steps_, 256));
  return {{launch}};
}

double Planner::Seconds(const Plan&, std::span<const Group> groups) const {
  double tokens = 0;
  for (const Group& group : groups) tokens += group.count + 32;
  return 1e-5 + tokens * row_tiles_ * steps_ * 4096 / (facts_.multiprocessors * (facts_.software ? 1e9 : 2e12));
}

}  // namespace quern
