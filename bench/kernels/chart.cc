#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "bench/kernels/report.h"

namespace quern::bench {
namespace {

constexpr double kLeft = 64, kRight = 590, kTop = 50, kBottom = 350;

struct Series {
  std::string name;
  std::string style;
  std::function<double(const Result&)> seconds;
};

void Text(std::ostream& out, double x, double y, std::string_view anchor, std::string_view text) {
  out << absl::StreamFormat("<text x='%.0f' y='%.0f' text-anchor='%s'>%s</text>\n", x, y, anchor,
                            absl::StrReplaceAll(text, {{"&", "&amp;"}, {"<", "&lt;"}}));
}

void Line(std::ostream& out, std::string_view points, std::string_view style) {
  out << absl::StreamFormat("<polyline points='%s' fill='none' %s/>\n", points, style);
}

}  // namespace

void WriteChart(std::span<const Result> results, std::span<const std::string> peers, const std::string& device,
                std::ostream& out) {
  const Cell& first = results.front().cell;
  results = {results.begin(),
             std::ranges::find_if(results, [&](const Result& r) { return !r.cell.SameWeight(first); })};

  std::vector<Series> all = {
      {"Quern", "stroke='#d55e00' stroke-width='3'", [](const Result& r) { return r.quern.seconds; }}};
  for (size_t i = 0; i < peers.size(); ++i) {
    all.push_back(
        {peers[i],
         absl::StrFormat("stroke='%s' stroke-width='2'", std::array{"#0072b2", "#009e73", "#cc79a7"}.at(i % 3)),
         [i](const Result& r) { return r.peers[i].seconds; }});
  }
  all.push_back({"H100 floor", "stroke='#666' stroke-dasharray='5 4'", &Result::floor_seconds});

  double longest = 0;
  for (const Series& series : all) longest = std::max(longest, 1e6 * series.seconds(results.back()));
  const double lowest = std::pow(10, std::floor(std::log10(1e6 * results.front().floor_seconds))),
               highest = 1.5 * longest;
  const auto x_of = [&](double tokens) {
    return kLeft + (kRight - kLeft) * std::log(tokens) / std::log(std::max(2U, results.back().cell.tokens));
  };
  const auto y_of = [&](double us) {
    return kBottom - (kBottom - kTop) * std::log(us / lowest) / std::log(highest / lowest);
  };

  out << "<svg xmlns='http://www.w3.org/2000/svg' width='740' height='400' font-family='sans-serif' font-size='13'>\n"
      << "<rect width='740' height='400' fill='white'/>\n";
  Text(out, kLeft, 28, "start",
       absl::StrFormat("Microseconds for %s %dx%d on %s", Info(first.spec.type).name, first.spec.rows,
                       first.spec.columns, device));
  for (int tick = 0;; ++tick) {
    const double us = lowest * std::pow(10, std::div(tick, 3).quot) * std::array{1, 2, 5}.at(tick % 3);
    if (us > highest) break;
    Line(out, absl::StrFormat("%.0f,%.0f %.0f,%.0f", kLeft, y_of(us), kRight, y_of(us)), "stroke='#e4e4e4'");
    Text(out, kLeft - 8, y_of(us) + 4, "end", absl::StrFormat("%g", us));
  }
  for (const Result& result : results)
    Text(out, x_of(result.cell.tokens), kBottom + 20, "middle", std::to_string(result.cell.tokens));
  Text(out, (kLeft + kRight) / 2, kBottom + 40, "middle", "tokens (N)");

  for (double legend = kTop + 10; const Series& series : all) {
    std::string points;
    for (const Result& result : results) {
      const double us = 1e6 * series.seconds(result);
      if (us > 0) absl::StrAppendFormat(&points, "%.1f,%.1f ", x_of(result.cell.tokens), y_of(us));
    }
    Line(out, points, series.style);
    Line(out, absl::StrFormat("%.0f,%.0f %.0f,%.0f", kRight + 16, legend, kRight + 40, legend), series.style);
    Text(out, kRight + 46, legend + 4, "start", series.name);
    legend += 22;
  }
  out << "</svg>\n";
}

}  // namespace quern::bench
