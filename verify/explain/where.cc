#include "verify/explain/where.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "reference/tensor/chunk.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

constexpr int64_t kLookBack = 8;  // cells before the first failing one
constexpr double kJump = 3;       // times the worst of those
constexpr size_t kListedHeads = 6;

std::string span_text(std::string_view noun, int64_t first, int64_t last) {
  return first == last ? fmt::format("{} {}", noun, first) : fmt::format("{}s {}–{}", noun, first, last);
}

std::string trend(const Call& call, const TensorVerdict& verdict) {
  const Location& first = *verdict.first;
  const ErrorMap& map = verdict.map;
  if (map.cells.empty() || first.sequence < 0) return "";
  const Sequence& sequence = call.sequences().at(first.sequence);
  const int64_t start = sequence.batch * call.size("T") + sequence.begin;
  const float* cells = &map.cells.at(first.head * map.columns());
  const int64_t at = (start + first.token) / map.positions_per_cell;
  const int64_t from = std::max(start / map.positions_per_cell, at - kLookBack);
  if (from == at || !std::isfinite(cells[at])) return "";
  const double before = *std::max_element(cells + from, cells + at);
  if (cells[at] > kJump * before) {
    return fmt::format("; it jumps there from {}× to {}× the limit", format_ratio(before),
                       format_ratio(cells[at]));
  }
  return fmt::format("; it grows gradually, and is {}× the limit just before", format_ratio(before));
}

std::string clean_heads(const Call& call, const TensorVerdict& verdict) {
  const Field& field = *call.find_field(verdict.name);
  const int64_t heads = field.heads();
  if (heads == 1) return "";
  std::vector<std::string> clean;
  for (int64_t h = 0; h < heads; ++h) {
    if (!contains(verdict.failing_heads, h)) clean.push_back(std::to_string(h));
  }
  if (clean.empty()) return "; every head fails";
  if (clean.size() > kListedHeads) return fmt::format("; {} of {} heads are clean", clean.size(), heads);
  return clean.size() == 1 ? "; head " + clean[0] + " is clean"
                           : "; heads " + join_words(clean) + " are clean";
}

}  // namespace

std::string describe_where(const Call& call, const std::vector<TensorVerdict>& verdicts) {
  const auto* verdict =
      first_where(verdicts, [](const auto& v) { return v.status == Status::fail && v.first; });
  if (verdict == nullptr) return "";
  const Location first = *verdict->first, last = verdict->last.value_or(first);

  const std::string channels = first.channel < 0 ? "" : span_text("channel", first.channel, last.channel);
  const bool has_heads = call.find_field(verdict->name)->head_axis() >= 0;
  if (verdict->test == "channel" && verdict->failing_rows == 0) {
    return fmt::format("{}: {}{}{}", verdict->name, has_heads ? fmt::format("head {}, ", first.head) : "",
                       channels, clean_heads(call, *verdict));
  }

  std::vector<std::string> parts;
  if (first.sequence >= 0 && call.sequences().size() > 1)
    parts.push_back(fmt::format("sequence {}", first.sequence));
  if (has_heads) parts.push_back(fmt::format("head {}", first.head));
  if (!channels.empty()) parts.push_back(channels);
  if (first.row >= 0) parts.push_back(span_text("row", first.row, last.row));
  if (first.row >= 0 && first.token >= 0)
    return fmt::format("{}: {}, after token {}{}", verdict->name, fmt::join(parts, ", "), first.token,
                       clean_heads(call, *verdict));
  if (first.token >= 0) parts.push_back(span_text("token", first.token, last.token));
  if (first.token > 0)
    parts.push_back(
        fmt::format("from place {} of its {}-token chunk", first.token % kUsualChunk, kUsualChunk));
  if (parts.empty()) return verdict->name;
  return fmt::format("{}: {}{}{}", verdict->name, fmt::join(parts, ", "),
                     first.token > 0 ? trend(call, *verdict) : "", clean_heads(call, *verdict));
}

}  // namespace fla_verify
