#include "verify/gradcheck/findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "verify/text/wording.h"

namespace fla_verify {
namespace {

// NaN is the worst of all.
void keep_worse(std::optional<double>& worst, double value) {
  if (!worst || std::isnan(value) || value > *worst) worst = value;
}

int severity(Status status) {
  if (is_failure(status)) return 3;
  return status == Status::pass ? 2 : static_cast<int>(status == Status::inconclusive);
}

std::string mismatch_text(const std::optional<double>& mismatch) {
  return mismatch ? fmt::format("{:.0e}", *mismatch) : "-";
}

}  // namespace

void GradientFindings::Row::add_oracle(double mismatch) { keep_worse(oracle, mismatch); }

void GradientFindings::Row::add_own(double mismatch) { keep_worse(own, mismatch); }

void GradientFindings::Row::add_verdict(const CaseReport& report, const std::string& gradient) {
  const auto verdict = std::ranges::find(report.tensors, gradient, &TensorVerdict::name);
  const Status found = verdict == report.tensors.end() ? report.status : verdict->status;
  if (severity(found) > severity(status)) status = found;
  if (verdict == report.tensors.end() || severity(found) < severity(Status::pass)) return;
  keep_worse(ratio, verdict->ratio.value_or(INFINITY));
  blind_share = std::min(blind_share, verdict->blind_share);
}

GradientFindings::Row& GradientFindings::row(const std::string& variant, const std::string& driven,
                                             const std::string& input) {
  const auto found = std::ranges::find_if(
      rows_, [&](const Row& r) { return r.variant == variant && r.driven == driven && r.input == input; });
  return found != rows_.end() ? *found : rows_.emplace_back(Row{variant, driven, input});
}

Table GradientFindings::table(const Operator& op) const {
  Table table{.title = "Gradients of " + op.name,
              .caption =
                  "oracle: mismatch with a complex-step derivative. ratio: the kernel's error against the "
                  "oracle, over its limit. blind: rows that could be zeroed unnoticed. own: in float64, "
                  "mismatch with differences of its own forward.",
              .columns = {"kernel", "cotangent", "gradient", "oracle", "status", "ratio", "blind", "own"}};
  std::vector<Row> rows = rows_;
  std::ranges::stable_sort(rows, {},
                           [&](const Row& r) { return std::pair(r.variant, op.find_input(r.input)); });
  for (const Row& r : rows) {
    table.rows.push_back({r.variant, r.driven, "d" + r.input, mismatch_text(r.oracle),
                          std::string(name_of(r.status)), r.ratio ? format_ratio(*r.ratio) : "-",
                          r.ratio ? format_share(r.blind_share) : "-", mismatch_text(r.own)});
  }
  return table;
}

}  // namespace fla_verify
