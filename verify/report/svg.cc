#include "verify/report/svg.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "reference/tensor/chunk.h"
#include "verify/text/wording.h"

namespace fla_verify::svg {
namespace {

constexpr double kWidth = 960, kLeft = 64, kRight = 944;
constexpr double kAxisHeight = 38;
constexpr double kClosestEdges = 9, kThinnestFailure = 3;  // pixels
constexpr int64_t kMostRows = 64;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A cell's level is the first of these bounds that its ratio does not exceed; past them it is not finite.
constexpr std::array<double, 6> kLevels = {0.1, 0.3, 1, 3, 30, std::numeric_limits<float>::max()};
constexpr std::array<const char*, 7> kLevelNames = {"under 0.1", "to 0.3",  "to 1, the limit", "to 3",
                                                    "to 30",     "over 30", "not finite"};

std::size_t level_of(double ratio) {
  return std::ranges::find_if(kLevels, [&](double bound) { return ratio <= bound; }) - kLevels.begin();
}

// Maps values to pixels, and picks round ones to label.
class Scale {
 public:
  Scale(double least, double largest, double from, double to, bool logarithmic = false)
      : logarithmic_(logarithmic), least_(warp(least)), largest_(warp(largest)), from_(from), to_(to) {
    if (logarithmic) least_ = std::floor(least_), largest_ = std::ceil(largest_);
    if (!(largest_ > least_)) largest_ = least_ + std::max(1.0, logarithmic ? 0 : std::abs(least_));
  }

  double operator()(double value) const {
    return from_ + (to_ - from_) * std::clamp((warp(value) - least_) / (largest_ - least_), 0.0, 1.0);
  }

  std::vector<double> ticks(int most, double finest = 0) const {
    const double rough = std::max({(largest_ - least_) / most, finest, logarithmic_ ? 1.0 : 0.0});
    const double decade = std::pow(10, std::floor(std::log10(rough)));
    const double step = decade * (rough <= decade       ? 1
                                  : rough <= 2 * decade ? 2
                                  : rough <= 5 * decade ? 5
                                                        : 10);
    std::vector<double> values;
    for (int i = 0; i <= most; ++i) {
      const double at = (std::ceil(least_ / step) + i) * step;
      if (at <= largest_ + step * 1e-6) values.push_back(logarithmic_ ? std::pow(10, at) : at + 0.0);
    }
    return values;
  }

 private:
  double warp(double value) const { return logarithmic_ ? std::log10(std::max(value, 1e-300)) : value; }

  bool logarithmic_;
  double least_, largest_, from_, to_;
};

std::string framed(double width, double height, std::string_view label, std::string_view body) {
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">{}</svg>)", width, height,
                     escape_markup(label), body);
}

std::string text(double x, double y, std::string_view anchor, std::string_view words) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     escape_markup(words));
}

std::string path(std::string_view style, std::string_view steps) {
  return steps.empty() ? "" : fmt::format(R"(<path class="{}" d="{}"/>)", style, steps);
}

std::string box(double left, double top, double right, double bottom) {
  return fmt::format("M{:.1f} {:.1f}H{:.1f}V{:.1f}H{:.1f}z", left, top, right, bottom, left);
}

std::string upright(double x, double top, double bottom) {
  return fmt::format("M{:.1f} {:.1f}V{:.1f}", x, top, bottom);
}

std::string position_axis(const Scale& x, double y, int ticks, double middle, std::string_view name) {
  std::string body = text(middle, y + 33, "middle", name);
  for (const double at : x.ticks(ticks, 1)) {
    body +=
        path("tick", upright(x(at), y, y + 4)) + text(x(at), y + 17, "middle", with_commas(std::llround(at)));
  }
  return body;
}

std::string value_axis(const Scale& y, double right, double finest = 0) {
  std::string body;
  for (const double at : y.ticks(5, finest)) {
    body += path("grid", fmt::format("M{} {:.1f}H{}", kLeft, y(at), right));
    body += text(kLeft - 8, y(at) + 4, "end", fmt::format("{:.4g}", at));
  }
  return body;
}

// A staircase over the finite values, and a band along the top where they are not.
std::string curve(std::span<const float> values, double step, const Scale& x, const Scale& y, double top,
                  std::string_view style) {
  std::string line, broken;
  bool drawing = false;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double left = x(static_cast<double>(i) * step), right = x(static_cast<double>(i + 1) * step);
    if (!std::isfinite(values[i])) {
      broken += box(left, top, right, top + 5);
    } else {
      line +=
          drawing ? fmt::format("V{:.1f}", y(values[i])) : fmt::format("M{:.1f} {:.1f}", left, y(values[i]));
      line += fmt::format("H{:.1f}", right);
    }
    drawing = std::isfinite(values[i]);
  }
  return path(style, line) + path("level6", broken);
}

std::string level_line(const Scale& y, double value, double right) {
  return path("limit", fmt::format("M{} {:.1f}H{}", kLeft, y(value), right));
}

// The worst of some heads, for each column.
std::vector<float> worst_of(const ErrorMap& map, int64_t first_head, int64_t heads) {
  std::vector<float> worst(map.columns(), 0);
  for (int64_t head = first_head; head < std::min(first_head + heads, map.heads); ++head) {
    for (int64_t column = 0; column < map.columns(); ++column) {
      const float cell = map.cells[head * map.columns() + column];
      worst[column] =
          std::isnan(cell) ? std::numeric_limits<float>::infinity() : std::max(worst[column], cell);
    }
  }
  return worst;
}

// One path for each level, with neighbours of equal level joined.
std::string heat_map(const ErrorMap& map, const Scale& x, int64_t heads_per_row, double row_height) {
  std::array<std::string, kLevelNames.size()> boxes;
  std::string labels;
  const auto edge = [&](std::size_t column) {
    return x(static_cast<double>(column * map.positions_per_cell));
  };
  const auto rows_per_label = static_cast<int64_t>(std::ceil(14 / row_height));
  for (int64_t row = 0; row * heads_per_row < map.heads; ++row) {
    const std::vector<float> cells = worst_of(map, row * heads_per_row, heads_per_row);
    const double top = 4 + static_cast<double>(row) * row_height;
    for (std::size_t begin = 0, end = 1; begin < cells.size(); begin = end++) {
      while (end < cells.size() && level_of(cells[end]) == level_of(cells[begin])) ++end;
      const double right =
          cells[begin] <= 1 ? edge(end) : std::max(edge(end), edge(begin) + kThinnestFailure);
      boxes[level_of(cells[begin])] +=
          box(edge(begin), top, right, top + row_height - (row_height > 8 ? 1 : 0));
    }
    if (row % rows_per_label == 0) {
      labels += text(kLeft - 8, top + row_height / 2 + 4, "end", fmt::format("head {}", row * heads_per_row));
    }
  }
  for (std::size_t level = 0; level < boxes.size(); ++level)
    labels += path(fmt::format("level{}", level), boxes[level]);
  return labels;
}

// Chunks restart with each sequence. Where their edges would crowd, only every `spacing` tokens' is drawn.
std::string edges(const std::vector<int64_t>& starts, int64_t positions, int64_t spacing, const Scale& x,
                  double bottom) {
  std::string chunks, sequences;
  double last = -kInfinity;
  for (std::size_t n = 0; n < starts.size(); ++n) {
    const int64_t begin = std::clamp<int64_t>(starts[n], 0, positions);
    const int64_t end = n + 1 < starts.size() ? std::min(starts[n + 1], positions) : positions;
    for (int64_t at = begin + spacing; at < end; at += spacing)
      chunks += upright(x(static_cast<double>(at)), 4, bottom);
    const double at = x(static_cast<double>(begin));
    if (begin == 0 || at - last < kClosestEdges) continue;
    sequences += upright(at, 0, bottom);
    last = at;
  }
  return path("chunk-edge", chunks) + path("sequence-edge", sequences);
}

std::pair<double, double> finite_range(std::span<const float> values, bool positive,
                                       std::pair<double, double> range) {
  for (const double value : values) {
    if (!std::isfinite(value) || (positive && value <= 0)) continue;
    range = {std::min(range.first, value), std::max(range.second, value)};
  }
  return range;
}

}  // namespace

std::string error_figure(const ErrorMap& map, const std::vector<int64_t>& sequence_starts) {
  const int64_t heads_per_row = (map.heads + kMostRows - 1) / kMostRows;
  const double rows = std::ceil(static_cast<double>(map.heads) / static_cast<double>(heads_per_row));
  const double row_height = std::clamp(std::floor(200 / rows), 4.0, 24.0);
  const double top = 4 + rows * row_height + 18, bottom = top + 110;
  const Scale x(0, static_cast<double>(map.positions), kLeft, kRight);
  const std::vector<float> worst = worst_of(map, 0, map.heads);
  const Scale y(0.01, finite_range(worst, true, {1, 2}).second, bottom, top, /*logarithmic=*/true);

  int64_t spacing = kUsualChunk;
  while (spacing < map.positions && x(static_cast<double>(spacing)) - kLeft < 3 * kClosestEdges) spacing *= 2;
  std::string axis = "row of the result";
  if (!sequence_starts.empty()) {
    axis =
        fmt::format("token{}; dotted lines every {} tokens of a sequence{}",
                    sequence_starts.size() > 1 ? ", counted through all sequences" : "", with_commas(spacing),
                    sequence_starts.size() > 1 ? ", solid lines between sequences" : "");
  }
  if (map.positions_per_cell > 1)
    axis += fmt::format("; each cell is the worst of {}", with_commas(map.positions_per_cell));

  return framed(kWidth, bottom + kAxisHeight, "error over limit, by head and position",
                heat_map(map, x, heads_per_row, row_height) + value_axis(y, kRight) +
                    edges(sequence_starts, map.positions, spacing, x, bottom) + level_line(y, 1, kRight) +
                    curve(worst, static_cast<double>(map.positions_per_cell), x, y, top, "line line0") +
                    position_axis(x, bottom, 10, (kLeft + kRight) / 2, axis));
}

std::string error_legend() {
  std::string html = R"(<p class="legend">Error over limit:)";
  for (std::size_t level = 0; level < kLevelNames.size(); ++level) {
    html += fmt::format(R"( <span><i class="level{}"></i>{}</span>)", level, kLevelNames[level]);
  }
  return html + "</p>";
}

std::string line_figure(const Plot& plot) {
  constexpr double kHalfWidth = 470, kHalfRight = 450, kTop = 8, kBottom = 128;
  std::pair<double, double> range = {plot.limit.value_or(kInfinity), plot.limit.value_or(-kInfinity)};
  std::size_t points = 1;
  for (const auto& [name, values] : plot.lines) {
    range = finite_range(values, plot.logarithmic, range);
    points = std::max(points, values.size());
  }
  if (range.first > range.second) range = {1, 1};
  if (!plot.logarithmic) range = {std::min(range.first, 0.0), std::max(range.second, 0.0) * 1.05};
  const auto step = static_cast<double>(plot.step);
  const Scale x(0, static_cast<double>(points) * step, kLeft, kHalfRight);
  const Scale y(range.first, range.second, kBottom, kTop, plot.logarithmic);

  std::string body =
      value_axis(y, kHalfRight) + position_axis(x, kBottom, 5, (kLeft + kHalfRight) / 2, "token");
  if (plot.limit) body += level_line(y, *plot.limit, kHalfRight);
  if (plot.mark >= 0) body += path("mark", upright(x(static_cast<double>(plot.mark)), kTop, kBottom));
  std::string legend;
  int index = 0;
  for (const auto& [name, values] : plot.lines) {
    body += curve(values, step, x, y, kTop, fmt::format("line line{}", index % 4));
    legend += fmt::format(R"( <span><i class="line{}"></i>{}</span>)", index++ % 4, escape_markup(name));
  }
  return fmt::format("<figure><figcaption>{}</figcaption>{}{}</figure>", escape_markup(plot.title),
                     framed(kHalfWidth, kBottom + kAxisHeight, plot.title, body),
                     plot.lines.size() > 1 ? fmt::format(R"(<p class="legend">{}</p>)", legend) : "");
}

std::string ratio_histogram(const std::vector<double>& ratios) {
  constexpr int kBins = 50;  // ten for each decade, from 0.001 to 100
  constexpr double kTop = 8, kBottom = 118;
  const auto bound = [](int bin) { return std::pow(10, bin / 10.0 - 3); };
  std::array<double, kBins> counts = {};
  for (const double ratio : ratios) {
    int bin = 0;
    while (bin + 1 < kBins && !(ratio <= bound(bin + 1))) ++bin;
    ++counts[bin];
  }
  const Scale x(0.001, 100, kLeft, kRight, /*logarithmic=*/true);
  const Scale y(0, *std::ranges::max_element(counts), kBottom, kTop);
  std::string body = value_axis(y, kRight, 1);
  for (int bin = 0; bin < kBins; ++bin) {
    if (counts[bin] == 0) continue;
    body +=
        path(bound(bin) < 0.99 ? "level2" : "level4",
             box(x(bound(bin)) + 1, std::min(y(counts[bin]), kBottom - 3), x(bound(bin + 1)) - 1, kBottom));
  }
  for (const double at : x.ticks(5)) body += text(x(at), kBottom + 17, "middle", fmt::format("{:g}", at));
  body += path("limit", upright(x(1), kTop, kBottom));
  body += text((kLeft + kRight) / 2, kBottom + 33, "middle",
               "worst error over limit of a case; the ends hold all beyond them");
  return framed(kWidth, kBottom + kAxisHeight, "cases by their largest error over its limit", body);
}

}  // namespace fla_verify::svg
