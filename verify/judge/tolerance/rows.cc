#include "verify/judge/tolerance/rows.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "reference/core/serving.h"

namespace fla_verify::tolerance {

Rows::Rows(const Call& call, const Field& field)
    : per_token_(field.per_token() && !field.holds_states()),
      has_tokens_(per_token_ && field.axis("T") >= 0),
      per_sequence_(field.per_sequence() || field.holds_states()),
      heads_(field.heads()),
      positions_(field.positions()),
      width_(element_count(field.sizes())) {
  if (!per_token_ && field.sizes().size() > 1) {
    run_ = width_ / field.shape.back();
    width_ = field.shape.back();
    positions_ *= run_;
  }
  if (call.serving() && field.holds_states()) {
    for (const StateStore& store : state_stores(call, field)) {
      for (int64_t head = 0; head < heads_; ++head) {
        const int64_t begin = head * positions_ + store.position * run_;
        segments_.push_back({store.sequence, head, begin, begin + run_, store.token});
      }
    }
    return;
  }
  const auto add = [&](int64_t index, const Sequence& sequence) {
    const auto [first, count] = field.positions_of(sequence);
    for (int64_t head = 0; head < heads_ && count > 0 && sequence.state >= 0; ++head) {
      const int64_t begin = head * positions_ + first * run_;
      segments_.push_back({index, head, begin, begin + count * run_});
    }
  };
  if (field.is_shared()) add(-1, {});
  for (int64_t n = 0; n < std::ssize(call.sequences()) && !field.is_shared(); ++n)
    add(n, call.sequences()[n]);
}

int64_t Rows::first_element(int64_t row) const {
  const int64_t head = row / positions_, position = row % positions_;
  return ((position / run_ * heads_ + head) * run_ + position % run_) * width_;
}

Location Rows::locate(const Segment& segment, int64_t row) const {
  Location location{.sequence = segment.sequence, .head = segment.head, .token = segment.token};
  if (has_tokens_) location.token = row - segment.begin;
  if (per_sequence_ || run_ > 1) location.row = row - segment.begin;
  return location;
}

// A row is copied only if it is not stored as doubles.
void Rows::for_each(const Tensor& a, const Tensor& b,
                    const std::function<void(int64_t, Values, Values)>& visit) const {
  std::vector<double> copy_of_a(width_), copy_of_b(width_);
  const auto read = [](const Tensor& tensor, int64_t first, std::span<double> copy) -> Values {
    if (tensor.dtype() == DType::fp64)
      return {reinterpret_cast<const double*>(tensor.bytes().data()) + first, copy.size()};
    tensor.read(first, copy);
    return copy;
  };
  const bool shared = a.bytes().data() == b.bytes().data();
  for (const Segment& segment : segments_) {
    for (int64_t row = segment.begin; row < segment.end; ++row) {
      const int64_t first = first_element(row);
      const Values of_a = read(a, first, copy_of_a);
      visit(row, of_a, shared ? of_a : read(b, first, copy_of_b));
    }
  }
}

void Moments::set(int64_t row, Values error, Values truth) {
  const auto width = static_cast<double>(error.size());
  square[row] = std::transform_reduce(error.begin(), error.end(), error.begin(), 0.0) / width;
  product[row] = std::transform_reduce(error.begin(), error.end(), truth.begin(), 0.0) / width;
}

Moments error_moments(const Rows& rows, const Tensor& values, const Tensor& truth) {
  Moments moments(rows.count());
  std::vector<double> error(rows.width());
  rows.for_each(values, truth, [&](int64_t row, Values got, Values want) {
    std::ranges::transform(got, want, error.begin(), std::minus());
    moments.set(row, error, want);
  });
  return moments;
}

Signal signal_of(const Rows& rows, const Tensor& truth) {
  Signal signal{std::vector<double>(rows.count())};
  rows.for_each(truth, truth, [&](int64_t row, Values x, Values) {
    double square = 0, peak = 0;
#pragma omp simd reduction(+ : square) reduction(max : peak)
    for (int64_t i = 0; i < rows.width(); ++i) {
      square += x[i] * x[i];
      peak = std::abs(x[i]) > peak ? std::abs(x[i]) : peak;
    }
    signal.peak = std::max(signal.peak, peak);
    signal.power[row] = square / rows.width();
    if (!std::isfinite(square)) signal.peak = std::numeric_limits<double>::infinity();
  });
  return signal;
}

}  // namespace fla_verify::tolerance
