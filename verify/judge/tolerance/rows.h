// A result seen as rows: one token of one head, or one row of a state. A result with neither tokens nor
// sequences, such as dA_log, has one row for each head.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "reference/core/call.h"
#include "verify/findings/verdict.h"

namespace fla_verify::tolerance {

// The rows [begin, end) that one sequence and head own. Rows in no segment are not judged.
struct Segment {
  int64_t sequence = -1, head = 0;
  int64_t begin = 0, end = 0;
};

// Rows are numbered head * positions + position, with positions as in ErrorMap.
class Rows {
 public:
  Rows(const Call& call, const Field& field);

  bool per_token() const { return kind_ == Kind::token; }
  int64_t heads() const { return heads_; }
  int64_t positions() const { return positions_; }
  int64_t count() const { return heads_ * positions_; }
  int64_t width() const { return width_; }

  // By sequence, then by head.
  const std::vector<Segment>& segments() const { return segments_; }

  int64_t first_element(int64_t row) const;
  Location locate(const Segment& segment, int64_t row) const;

 private:
  enum class Kind { token, state, head };

  Kind kind_ = Kind::head;
  int64_t heads_ = 1, positions_ = 1, width_ = 1;
  int64_t run_ = 1;  // rows of one head that follow each other in memory
  std::vector<Segment> segments_;
};

int64_t longest_sequence(const Call& call);

// All that the rule needs to know of an error e against the true values x, for each row.
struct Moments {
  std::vector<double> square;   // mean of e^2
  std::vector<double> product;  // mean of e x
};

// Of `values - truth`.
Moments error_moments(const Rows& rows, const Tensor& values, const Tensor& truth);

// One judged row of `values - truth`.
struct RowError {
  int64_t row, head;
  std::span<const double> error, truth;

  void put_into(Moments& moments) const;
};

// With `forgive_storage`, each error is first shortened by the half step that storing the value in its type
// may have cost.
void for_each_error(const Rows& rows, const Tensor& values, const Tensor& truth, bool forgive_storage,
                    const std::function<void(const RowError&)>& visit);

struct Signal {
  std::vector<double> power;  // mean of x^2, for each row
  double peak = 0;            // the largest |x|; infinite if any is not finite
};

Signal signal_of(const Rows& rows, const Tensor& truth);

}  // namespace fla_verify::tolerance
