#include "verify/judge/laws/agreement.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "verify/judge/tolerance/rows.h"

namespace fla_verify {
namespace {

using tolerance::Rows;
using tolerance::Segment;

// Two honest runs differ by about 2 unit roundoffs of a row's size. The oracle settles anything above this.
constexpr double kSuspectRoundoffs = 8;

// A row's size counts as at least this share of its head's, since small rows come from cancellation.
constexpr double kHeadShare = 0.25;

bool same_rows(const Rows& rows, const Tensor& first, const Tensor& second) {
  const auto alike = [](double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); };
  bool same = true;
  rows.for_each(first, second, [&](int64_t, auto a, auto b) { same &= std::ranges::equal(a, b, alike); });
  return same;
}

// The largest squared distance over its limit among a segment's rows.
double distance(const Segment& segment, const std::vector<double>& error, const std::vector<double>& power,
                double roundoff, bool must_be_nonzero) {
  const double mean = std::accumulate(&power[segment.begin], &power[segment.end - 1] + 1, 0.0) /
                      static_cast<double>(segment.end - segment.begin);
  double worst = mean == 0 && must_be_nonzero ? 2 : 0;
  for (int64_t row = segment.begin; row < segment.end; ++row) {
    if (!std::isfinite(error[row] + power[row])) return std::numeric_limits<double>::infinity();
    const double limit =
        std::pow(kSuspectRoundoffs * roundoff, 2) * (power[row] + kHeadShare * kHeadShare * mean);
    if (error[row] > 0) worst = std::max(worst, error[row] / limit);
  }
  return worst;
}

}  // namespace

std::vector<std::string> differing_results(const Call& call, const Tensors& first, const Tensors& second) {
  std::vector<std::string> names;
  for (const Field& field : call.results()) {
    const auto a = first.find(field.name), b = second.find(field.name);
    if (a == first.end() && b == second.end()) continue;
    if (a == first.end() || b == second.end() ||
        !(a->second.identical(b->second) || same_rows(Rows(call, field), a->second, b->second))) {
      names.push_back(field.name);
    }
  }
  return names;
}

std::vector<int64_t> suspect_groups(const Call& call, const Tensors& first, const Tensors& second,
                                    Precision precision) {
  std::vector<double> worst(call.groups());
  for (const Field& field : call.results()) {
    const auto a = first.find(field.name), b = second.find(field.name);
    if (a == first.end() || b == second.end()) continue;
    const Rows rows(call, field);
    const std::vector<double> error = a->second.identical(b->second)
                                          ? std::vector<double>(rows.count())
                                          : tolerance::error_moments(rows, b->second, a->second).square;
    const std::vector<double> power = tolerance::signal_of(rows, a->second).power;
    const double roundoff = format_of(std::max(precision, precision_of(a->second.dtype()))).unit_roundoff;
    for (const Segment& segment : rows.segments()) {
      double& group = worst[segment.head * std::ssize(worst) / rows.heads()];
      group = std::max(group, distance(segment, error, power, roundoff, &field == &call.results().front()));
    }
  }
  std::vector<int64_t> groups(worst.size());
  std::iota(groups.begin(), groups.end(), 0);
  std::erase_if(groups, [&](int64_t h) { return worst[h] <= 1; });
  std::ranges::stable_sort(groups, std::greater<>(), [&](int64_t h) { return worst[h]; });
  return groups;
}

}  // namespace fla_verify
