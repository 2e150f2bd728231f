// A result seen as rows: one token of one head, or one row of a state or of a weight's gradient.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "reference/core/call.h"
#include "verify/findings/verdict.h"

namespace fla_verify::tolerance {

using Values = std::span<const double>;

// The rows [begin, end) that one sequence and head own. Rows in no segment are not judged.
struct Segment {
  int64_t sequence = -1, head = 0;
  int64_t begin = 0, end = 0;
  int64_t token = -1;  // after which a serving call stores this state
};

// Rows are numbered head * positions + position, with positions as in ErrorMap.
class Rows {
 public:
  Rows(const Call& call, const Field& field);

  bool per_token() const { return per_token_; }
  int64_t heads() const { return heads_; }
  int64_t positions() const { return positions_; }
  int64_t count() const { return heads_ * positions_; }
  int64_t width() const { return width_; }

  // By sequence, then by head.
  const std::vector<Segment>& segments() const { return segments_; }

  int64_t first_element(int64_t row) const;
  Location locate(const Segment& segment, int64_t row) const;

  // Visits each judged row of two tensors of this field.
  void for_each(const Tensor& a, const Tensor& b,
                const std::function<void(int64_t row, Values a, Values b)>& visit) const;

 private:
  bool per_token_, has_tokens_, per_sequence_;
  int64_t heads_, positions_, width_;
  int64_t run_ = 1;  // rows of one head that follow each other in memory
  std::vector<Segment> segments_;
};

// All that the rule needs to know of an error e against the true values x, for each row.
struct Moments {
  Moments() = default;
  explicit Moments(std::size_t count) : square(count), product(count) {}
  void set(int64_t row, Values error, Values truth);

  std::vector<double> square;   // mean of e^2
  std::vector<double> product;  // mean of e x
};

// Of `values - truth`.
Moments error_moments(const Rows& rows, const Tensor& values, const Tensor& truth);

struct Signal {
  std::vector<double> power;  // mean of x^2, for each row
  double peak = 0;            // the largest |x|; infinite if any is not finite
};

Signal signal_of(const Rows& rows, const Tensor& truth);

}  // namespace fla_verify::tolerance
