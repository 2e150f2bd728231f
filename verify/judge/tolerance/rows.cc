#include "verify/judge/tolerance/rows.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

namespace fla_verify::tolerance {
namespace {

template <class Visit>
void for_each_row(const Rows& rows, Visit visit) {
  for (const Segment& segment : rows.segments()) {
    for (int64_t row = segment.begin; row < segment.end; ++row) visit(row, rows.first_element(row));
  }
}

// A tensor's rows as doubles, which are copied only if they are stored as something else.
class RowReader {
 public:
  RowReader(const Tensor& tensor, int64_t width)
      : tensor_(tensor), copy_(tensor.dtype() == DType::fp64 ? 0 : width) {}

  const double* at(int64_t first) {
    if (copy_.empty()) return reinterpret_cast<const double*>(tensor_.bytes().data()) + first;
    tensor_.read(first, copy_);
    return copy_.data();
  }

 private:
  const Tensor& tensor_;
  std::vector<double> copy_;
};

// The part of `value - truth` that rounding to `format` cannot explain. NaN stays NaN.
double beyond_storage(double value, double truth, const Format& format) {
  const double error = value - truth;
  if (!std::isfinite(error)) return error;
  constexpr uint64_t kExponent = uint64_t{0x7ff} << 52;
  const auto bits = std::bit_cast<uint64_t>(std::max(std::abs(value), format.smallest_normal));
  const double half_step = format.unit_roundoff * std::bit_cast<double>(bits & kExponent);
  return error - std::clamp(error, -half_step, half_step);
}

}  // namespace

Rows::Rows(const Call& call, const Field& field) {
  const int head_axis = field.head_axis();
  heads_ = field.shape[head_axis];
  width_ = element_count(Shape(field.shape.begin() + head_axis + 1, field.shape.end()));

  const auto add = [&](int64_t sequence, int64_t first, int64_t length) {
    for (int64_t head = 0; head < heads_ && length > 0 && width_ > 0; ++head) {
      const int64_t begin = head * positions_ + first;
      segments_.push_back({sequence, head, begin, begin + length});
    }
  };

  if (field.axis("T") >= 0) {
    kind_ = Kind::token;
    positions_ = call.size("B") * call.size("T");
  } else if (field.axis("N") >= 0) {
    kind_ = Kind::state;
    if (std::ssize(field.shape) > head_axis + 2) {  // else a state is a single row
      run_ = element_count(Shape(field.shape.begin() + head_axis + 1, field.shape.end() - 1));
      width_ = field.shape.back();
    }
    positions_ = field.shape[field.axis("N")] * run_;
  } else {
    add(-1, 0, 1);
    return;
  }

  const int64_t tokens = call.size("T");
  int64_t index = 0;
  for (const Sequence& sequence : call.sequences()) {
    if (sequence.state >= 0 && per_token())
      add(index, sequence.batch * tokens + sequence.begin, sequence.length());
    if (sequence.state >= 0 && !per_token()) add(index, sequence.state * run_, run_);
    ++index;
  }
}

int64_t Rows::first_element(int64_t row) const {
  const int64_t head = row / positions_, position = row % positions_;
  return ((position / run_ * heads_ + head) * run_ + position % run_) * width_;
}

Location Rows::locate(const Segment& segment, int64_t row) const {
  Location location{.sequence = segment.sequence, .head = segment.head};
  if (kind_ == Kind::token) location.token = row - segment.begin;
  if (kind_ == Kind::state) location.row = row - segment.begin;
  return location;
}

int64_t longest_sequence(const Call& call) {
  int64_t longest = 0;
  for (const Sequence& sequence : call.sequences()) longest = std::max(longest, sequence.length());
  return longest;
}

void RowError::put_into(Moments& moments) const {
  const auto width = static_cast<double>(error.size());
  moments.square[row] = std::transform_reduce(error.begin(), error.end(), error.begin(), 0.0) / width;
  moments.product[row] = std::transform_reduce(error.begin(), error.end(), truth.begin(), 0.0) / width;
}

void for_each_error(const Rows& rows, const Tensor& values, const Tensor& truth, bool forgive_storage,
                    const std::function<void(const RowError&)>& visit) {
  const Format stored = format_of(precision_of(values.dtype()));
  const int64_t width = rows.width();
  RowReader given(values, width), exact(truth, width);
  std::vector<double> error(width);

  for_each_row(rows, [&](int64_t row, int64_t first) {
    const double *got = given.at(first), *want = exact.at(first);
    if (forgive_storage) {
      for (int64_t i = 0; i < width; ++i) error[i] = beyond_storage(got[i], want[i], stored);
    } else {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) error[i] = got[i] - want[i];
    }
    visit({row, row / rows.positions(), error, std::span(want, width)});
  });
}

Moments error_moments(const Rows& rows, const Tensor& values, const Tensor& truth) {
  Moments moments{std::vector<double>(rows.count()), std::vector<double>(rows.count())};
  for_each_error(rows, values, truth, false, [&](const RowError& e) { e.put_into(moments); });
  return moments;
}

Signal signal_of(const Rows& rows, const Tensor& truth) {
  Signal signal{std::vector<double>(rows.count())};
  RowReader exact(truth, rows.width());

  for_each_row(rows, [&](int64_t row, int64_t first) {
    const double* x = exact.at(first);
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
