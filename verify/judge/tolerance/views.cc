#include "verify/judge/tolerance/views.h"

#include <algorithm>
#include <iterator>
#include <numeric>

namespace fla_verify::tolerance {
namespace {

// Balancing caps a channel's power at this multiple of the head's lower quartile. It is worth a view of its
// own only if it shrinks some channel's power by as much again.
constexpr double kSpread = 16;

Moments zero_moments(std::size_t count) { return {std::vector<double>(count), std::vector<double>(count)}; }

double weighted_mean_square(std::span<const double> values, const double* weights) {
  const double sum = std::transform_reduce(values.begin(), values.end(), weights, 0.0, std::plus(),
                                           [](double x, double weight) { return weight * x * x; });
  return sum / static_cast<double>(values.size());
}

void add_products(double* sums, std::span<const double> a, std::span<const double> b) {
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
  for_each_error(rows_, truth, truth, false,
                 [&](const RowError& x) { add_products(&channel_power_[x.head * width], x.truth, x.truth); });
  divide_by_rows(rows_, channel_power_);

  choose_weights();
  if (weights_.empty()) return;
  balanced_power_.resize(rows_.count());
  for_each_error(rows_, truth, truth, false, [&](const RowError& x) {
    balanced_power_[x.row] = weighted_mean_square(x.truth, &weights_[x.head * width]);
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
  Errors errors{.rows = zero_moments(rows_.count()),
                .balanced = {.square = std::vector<double>(balanced_power_.size())},
                .channels = zero_moments(channel_power_.size())};
  for_each_error(rows_, values, truth, forgive_storage, [&](const RowError& e) {
    e.put_into(errors.rows);
    if (channel_power_.empty()) return;
    const int64_t first = e.head * rows_.width();
    add_products(&errors.channels.square[first], e.error, e.error);
    add_products(&errors.channels.product[first], e.error, e.truth);
    if (!weights_.empty()) errors.balanced.square[e.row] = weighted_mean_square(e.error, &weights_[first]);
  });
  divide_by_rows(rows_, errors.channels.square);
  divide_by_rows(rows_, errors.channels.product);
  return errors;
}

}  // namespace fla_verify::tolerance
