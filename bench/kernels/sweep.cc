#include "bench/kernels/sweep.h"

#include <algorithm>
#include <fstream>
#include <iostream>

#include "absl/log/check.h"
#include "absl/strings/str_format.h"

namespace quern::bench {

bool Sweep(VulkanEngine& engine, std::span<const Cell> cells, std::ostream& csv) {
  QuernRunner runner(engine);
  bool right = true;
  for (size_t index = 0; index < cells.size(); ++index) {
    const Cell& cell = cells[index];
    const Workload workload(cell);
    runner.SetUp(cell, workload);
    const Layout& layout = runner.weight().layout();
    std::vector<Variant> variants;
    std::ifstream list(getenv("QX_VARIANTS"));
    std::string type;
    for (uint32_t shader, teams, rt, tokens, db, feed, experiment; list >> type >> shader >> teams >> rt >> tokens >> db >> feed >> experiment;) {
      const Variant v{Shader(shader), teams, rt, tokens, db != 0, Feed(feed), experiment};
      if ((type == "*" || type == Info(cell.spec.type).name) && v.Fits(engine.facts(), layout) && (layout.quantized() || v.shader != Shader::kCoopmatInt8)) variants.push_back(v);
    }
    const auto t0 = Clock::now();
    CHECK_OK(engine.pipelines().Compile(layout, variants));
    const auto t1 = Clock::now();
    if (index == 0 || cells[index - 1].spec.type != cell.spec.type) {
      std::cerr << cell.Name() << ": " << variants.size() << " variants compiled in " << std::chrono::duration<double>(t1 - t0).count() << " s\n";
      for (const Variant& v : variants) csv << absl::StrFormat("#%s,%d,%d,%d,%d,%d,%d,%d,%s\n", Info(cell.spec.type).name, int(v.shader), v.teams, v.row_tiles, v.tokens, v.double_buffered, int(v.feed), v.experiment, engine.pipelines().Product(layout, v).Statistics());
    }
    uint32_t most = 0, total = 0;
    for (const Group& g : runner.groups()) most = std::max(most, g.count), total += g.count;
    const uint32_t mean = CeilDiv(total, runner.groups().size());
    const uint32_t steps = CeilDiv(cell.spec.columns, kStepColumns);
    for (const Variant& v : variants) {
      const bool slow = v.shader == Shader::kVector || v.shader == Shader::kTiled;
      if (slow && total > 600 * runner.groups().size()) continue;
      if (v.shader == Shader::kVector && mean > 32) continue;
      if (v.tokens > std::max(v.form() == Form::kFloats && v.shader != Shader::kTiled ? 1U : v.shader == Shader::kCoopmat ? 8U : 32U, most * 3 / 2)) continue;
      if (v.tokens * (v.shader == Shader::kVector || v.feed == Feed::kFloats ? 2 : 4) < mean && v.tokens < 32) continue;
      if ((v.experiment & 4) && cell.routed()) continue;
      for (const uint32_t teams_n : {1, 2}) for (const uint32_t teams_k : {1, 2, 4, 8, 16}) for (const uint32_t splits : {1, 2, 3, 4, 6, 8}) {
        const Launch launch{v, teams_n, teams_k, splits};
        if (v.teams % (teams_n * teams_k) != 0 || (teams_n * teams_k > 1 && !v.teams_are_independent())) continue;
        if (teams_n > 1 && v.tokens >= mean) continue;
        uint32_t runs = 0;
        for (const Group& g : runner.groups()) runs += CeilDiv(g.count, launch.width());
        const double teams = 1.0 * CeilDiv(CeilDiv(cell.spec.rows, 16), launch.row_tiles()) * runs * v.teams * splits / engine.facts().multiprocessors;
        const double room = std::min(56.0, 2048.0 / (40 + v.row_tiles * (16 + v.tokens / 2)) * 1.3);
        if (splits * teams_k > steps || (splits > 1 && teams > room * 1.3) || (teams_k > 1 && teams > room * 4 && (teams_k > 4 || v.tokens > 16)) || (teams < room / 4 && teams < 6 && splits < 8)) continue;
        const Measurement m = runner.TimeBriefly({{launch}});
        right &= m.error <= ProductErrorBound(v.form() == Form::kInt8 ? Precision::kInt8 : Precision::kDefault);
        csv << absl::StrFormat("%s,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%.2f,%.1e\n", cell.Name(), int(v.shader), v.teams, v.row_tiles, v.tokens, v.double_buffered, int(v.feed), v.experiment, teams_n, teams_k, splits, runs, m.seconds * 1e6, m.error);
      }
    }
    csv.flush();
  }
  return right;
}

}  // namespace quern::bench
