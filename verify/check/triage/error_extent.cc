#include "verify/check/triage/error_extent.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "reference/tensor/error.h"
#include "verify/check/checker/law_checks.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kGrowth = 2;        // of the error in an entry's own case, whose tensors never change
constexpr double kMargin = 3;        // on the largest error seen, for other cases
constexpr double kWhollyWrong = 1;   // a fault that can come near this has no size to speak of
constexpr double kAnotherFault = 8;  // times the error of a result that the same fault spoils
constexpr int64_t kTileTokens = 16;
constexpr float kTouched = 0.5;  // of a row's limit: above what honest kernels score

struct Place {
  std::string_view name;
  std::optional<int64_t> ErrorExtent::* first;
};
constexpr Place kPlaces[] = {
    {"token", &ErrorExtent::token}, {"head", &ErrorExtent::head}, {"sequence", &ErrorExtent::sequence}};

std::string percent(double share) {
  return fmt::format("{:g}%", std::strtod(fmt::format("{:.2g}", 100 * share).c_str(), nullptr));
}

// The number between a prefix and a suffix, if the text is just that.
template <class Number>
std::optional<Number> number_in(std::string_view text, std::string_view prefix, std::string_view suffix) {
  if (!text.starts_with(prefix) || !text.ends_with(suffix)) return std::nullopt;
  const auto number =
      parse_number<Number>(text.substr(prefix.size(), text.size() - prefix.size() - suffix.size()));
  return number >= 0 ? number : std::nullopt;
}

bool read_part(std::string_view part, ErrorExtent& extent) {
  for (const auto& [prefix, share] : {std::pair("error=", &extent.error), {"error<=", &extent.largest}}) {
    if (const auto number = number_in<double>(part, prefix, "%")) return (*share = *number / 100).has_value();
  }
  return std::ranges::any_of(kPlaces, [&](const Place& place) {
    const auto first = number_in<int64_t>(part, fmt::format("{}>=", place.name), "");
    if (first) extent.*place.first = first;
    return first.has_value();
  });
}

// A cell of a long case's map holds several tokens, and only the latest is sure not to be too early.
std::optional<int64_t> earliest_token(const TensorVerdict& tensor, const std::vector<int64_t>& starts) {
  const ErrorMap& map = tensor.map;
  std::optional<int64_t> earliest;
  if (!tensor.first || tensor.first->token < 0) return earliest;
  for (int64_t cell = 0; cell < std::ssize(map.cells); ++cell) {
    if (map.cells[cell] <= 1) continue;
    const int64_t begin = cell % map.columns() * map.positions_per_cell;
    int64_t latest = 0;
    for (int64_t position = begin; position < begin + map.positions_per_cell; ++position) {
      const auto next = std::ranges::upper_bound(starts, position);
      latest = std::max(latest, position - (next == starts.begin() ? 0 : next[-1]));
    }
    earliest = std::min(earliest.value_or(latest), latest);
  }
  return earliest;
}

bool is_finite(const TensorVerdict& tensor) { return tensor.test != "finite"; }

// The error within the rows that it touches, which a long right part does not dilute.
double undiluted_error(const TensorVerdict& tensor) {
  if (!is_finite(tensor)) return kInfinity;
  const std::vector<float>& cells = tensor.map.cells;
  const auto touched = std::ranges::count_if(cells, [](float ratio) { return ratio > kTouched; });
  const double dilution = touched == 0 ? 1 : static_cast<double>(cells.size()) / static_cast<double>(touched);
  return tensor.relative_error * std::sqrt(dilution);
}

bool starts_earlier(const ErrorExtent& shown, const ErrorExtent& record) {
  return std::ranges::any_of(kPlaces, [&](const Place& place) {
    return shown.*place.first && *(shown.*place.first) < (record.*place.first).value_or(0);
  });
}

}  // namespace

ErrorExtent ErrorExtent::parse(std::string_view text) {
  std::string packed(text);
  std::erase_if(packed, [](char c) { return c == ' ' || c == '\t'; });
  ErrorExtent extent;
  for (const std::string& part : split(packed, ',')) {
    if (read_part(part, extent)) continue;
    throw InputError(fmt::format("a record has '{}' in its brackets.", part),
                     "they hold error=N%, error<=N%, token>=N, head>=N and sequence>=N.",
                     "write it as in 'o[error=2%,error<=15%,token>=64]'.");
  }
  return extent;
}

std::string ErrorExtent::text() const {
  std::vector<std::string> parts;
  if (error) parts.push_back("error=" + percent(*error));
  if (largest) parts.push_back("error<=" + percent(*largest));
  for (const auto& [name, first] : kPlaces) {
    if ((this->*first).value_or(0) > 0) parts.push_back(fmt::format("{}>={}", name, *(this->*first)));
  }
  return joined(parts, ",");
}

ErrorExtents extents_of(const CaseReport& report) {
  ErrorExtents extents;
  if (contains(report.findings, kRepeatability, &Finding::check)) return extents;
  for (const TensorVerdict& tensor : report.tensors) {
    if (tensor.status != Status::fail) continue;
    ErrorExtent& extent = extents[tensor.name];
    extent.error = is_finite(tensor) ? tensor.relative_error : kInfinity;
    if (is_finite(tensor)) extent.largest = tensor.relative_error;
    extent.token = earliest_token(tensor, report.sequence_starts);
    if (!tensor.failing_heads.empty()) extent.head = std::ranges::min(tensor.failing_heads);
    if (tensor.first && tensor.first->sequence >= 0) extent.sequence = tensor.first->sequence;
  }
  return extents;
}

void cover(ErrorExtents& seen, const ErrorExtents& more) {
  for (const auto& [name, other] : more) {
    ErrorExtent& extent = seen[name];
    extent.largest = std::max(extent.largest, other.largest);
    for (const Place& place : kPlaces) {
      std::optional<int64_t>& first = extent.*place.first;
      if (const std::optional<int64_t> given = other.*place.first)
        first = std::min(first.value_or(*given), *given);
    }
  }
}

ErrorExtents with_margins(const ErrorExtents& seen, const Symptom& tensors) {
  ErrorExtents record;
  for (const auto& [name, extent] : seen) {
    if (!tensors.marks.contains(name)) continue;
    ErrorExtent& wider = record[name];
    wider.error = extent.error;
    if (extent.largest && kMargin * *extent.largest < kWhollyWrong) wider.largest = kMargin * *extent.largest;
    wider.token = extent.token.value_or(0) / kTileTokens * kTileTokens;
    wider.head = std::min<int64_t>(extent.head.value_or(0), 1);
    wider.sequence = std::min<int64_t>(extent.sequence.value_or(0), 1);
  }
  return record;
}

Symptom beyond(const ErrorExtents& record, const ErrorExtents& shown, const CaseReport& honest) {
  Symptom outside;
  for (const auto& [name, extent] : shown) {
    const auto allowed = record.find(name);
    if (allowed == record.end()) continue;
    const TensorVerdict* right = find_in(honest.tensors, name, &TensorVerdict::name);
    const double rounding = right != nullptr && right->status == Status::pass ? right->relative_error : 0;
    const double limit = allowed->second.largest.value_or(kInfinity) + kMargin * rounding;
    if (extent.largest.value_or(0) > limit || starts_earlier(extent, allowed->second))
      outside.marks.insert(name);
  }
  return outside;
}

Symptom grown(const ErrorExtents& record, const ErrorExtents& shown) {
  Symptom outside = beyond(record, shown);
  for (const auto& [name, allowed] : record) {
    const auto now = shown.find(name);
    if (now != shown.end() && now->second.largest.value_or(0) > kGrowth * allowed.error.value_or(kInfinity))
      outside.marks.insert(name);
  }
  return outside;
}

Symptom one_fault_in(const CaseReport& report, const Symptom& own) {
  const auto is_own = [&](const TensorVerdict& t) {
    return t.status == Status::fail && own.marks.contains(t.name);
  };
  const TensorVerdict* first = first_where(report.tensors, is_own);
  if (first == nullptr) first = find_in(report.tensors, Status::fail, &TensorVerdict::status);
  if (first == nullptr) return Symptom::of(report);

  const double limit = kAnotherFault * undiluted_error(*first);
  CaseReport part = report;
  std::erase_if(part.tensors, [&](const TensorVerdict& tensor) { return undiluted_error(tensor) > limit; });
  return Symptom::of(part);
}

}  // namespace fla_verify
