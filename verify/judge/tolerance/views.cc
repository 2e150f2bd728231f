#include "verify/judge/tolerance/views.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>
#include <numeric>

namespace fla_verify::tolerance {
namespace {

// Balancing caps a channel's power at this multiple of the head's lower quartile. It is worth a view of its
// own only if it shrinks some channel's power by as much again.
constexpr double kSpread = 16;

// The part of `value - truth` that rounding to `format` cannot explain. NaN stays NaN.
double beyond_storage(double value, double truth, const Format& format) {
  const double error = value - truth;
  if (!std::isfinite(error)) return error;
  constexpr uint64_t kExponent = uint64_t{0x7ff} << 52;
  const auto bits = std::bit_cast<uint64_t>(std::max(std::abs(value), format.smallest_normal));
  const double half_step = format.unit_roundoff * std::bit_cast<double>(bits & kExponent);
  return error - std::clamp(error, -half_step, half_step);
}

double weighted_mean_square(Values values, const double* weights) {
  const double sum = std::transform_reduce(values.begin(), values.end(), weights, 0.0, std::plus(),
                                           [](double x, double weight) { return weight * x * x; });
  return sum / static_cast<double>(values.size());
}

void add_products(double* sums, Values a, Values b) {
#pragma omp simd
  for (std::size_t c = 0; c < a.size(); ++c) sums[c] += a[c] * b[c];
}

// Every head has the same number of rows.
void divide_by_rows(const Rows& rows, std::vector<double>& sums) {
  int64_t count = 0;
  for (const Segment& segment : rows.segments()) count += segment.end - segment.begin;
  for (double& sum : sums) sum /= static_cast<double>(std::max<int64_t>(count / rows.heads(), 1));
}

}  // namespace

Views::Views(const Call& call, const Field& field, const Tensor& truth)
    : rows_(call, field),
      is_gradient_(field.kind == Field::Kind::gradient),
      signal_(signal_of(rows_, truth)) {
  const int64_t width = rows_.width();
  if (width < 2) return;
  channel_power_.resize(rows_.heads() * width);
  rows_.for_each(truth, truth, [&](int64_t row, Values x, Values) {
    add_products(&channel_power_[first_channel(row)], x, x);
  });
  divide_by_rows(rows_, channel_power_);

  choose_weights();
  if (weights_.empty()) return;
  balanced_power_.resize(rows_.count());
  rows_.for_each(truth, truth, [&](int64_t row, Values x, Values) {
    balanced_power_[row] = weighted_mean_square(x, &weights_[first_channel(row)]);
  });
}

void Views::choose_weights() {
  const int64_t width = rows_.width();
  weights_.assign(channel_power_.size(), 1);
  for (int64_t first = 0; first < std::ssize(channel_power_); first += width) {
    const std::span power(&channel_power_[first], width);
    std::vector<double> live;
    std::ranges::copy_if(power, std::back_inserter(live), [](double p) { return p > 0; });
    if (live.empty()) continue;
    const auto quartile = live.begin() + std::ssize(live) / 4;
    std::ranges::nth_element(live, quartile);
    for (int64_t c = 0; c < width; ++c) weights_[first + c] = std::min(1.0, kSpread * *quartile / power[c]);
  }
  if (std::ranges::none_of(weights_, [](double weight) { return weight < 1 / kSpread; })) weights_.clear();
}

Errors Views::errors(const Tensor& values, const Tensor& truth, bool forgive_storage) const {
  Errors errors{Moments(rows_.count()), Moments(), Moments(channel_power_.size())};
  errors.balanced.square.resize(balanced_power_.size());
  const Format stored = format_of(precision_of(values.dtype()));
  std::vector<double> error(rows_.width());
  rows_.for_each(values, truth, [&](int64_t row, Values got, Values want) {
    if (forgive_storage) {
      for (std::size_t i = 0; i < error.size(); ++i) error[i] = beyond_storage(got[i], want[i], stored);
    } else {
#pragma omp simd
      for (std::size_t i = 0; i < error.size(); ++i) error[i] = got[i] - want[i];
    }
    errors.rows.set(row, error, want);
    if (channel_power_.empty()) return;
    const int64_t first = first_channel(row);
    add_products(&errors.channels.square[first], error, error);
    add_products(&errors.channels.product[first], error, want);
    if (!weights_.empty()) errors.balanced.square[row] = weighted_mean_square(error, &weights_[first]);
  });
  divide_by_rows(rows_, errors.channels.square);
  divide_by_rows(rows_, errors.channels.product);
  return errors;
}

}  // namespace fla_verify::tolerance
