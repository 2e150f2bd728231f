// Measures how far honest rounding moves each result, by running the noise model with random rounding.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <optional>
#include <vector>

#include "reference/core/evaluate.h"
#include "verify/judge/tolerance/views.h"

namespace fla_verify::tolerance {

// Noisy run r belongs to family r % kFamilies.
inline constexpr int kFamilies = 4;

// The rows' variances where a chunk begins or ends at this token of each sequence. They speak for the rows
// beside it.
struct Edge {
  int64_t token = 0;
  Errors variance;  // in `square`
};

// What is measured of one result, whoever the candidate is.
struct Evidence {
  const Views& views;
  std::span<const Errors> runs;  // the same number from each family
  int64_t longest = 0;           // of the sequences
  bool fp16_range = false;       // whether the rounded values underflow and overflow as fp16's do
  std::vector<const Edge*> edges = {};
};

// Noisy runs of one call at one precision, made on demand. Run r is the same whenever it is made.
class NoisyRuns {
 public:
  // `views` follows Call::results(), and `clean` is the noise model without rounding. All must outlive this.
  NoisyRuns(const Call& call, const std::vector<Views>& views, const Tensors& clean, Precision precision,
            int threads)
      : call_(call),
        views_(views),
        clean_(clean),
        precision_(precision),
        threads_(threads),
        errors_(views.size()) {}

  // Of runs [first, last). It is valid until more runs are made.
  Evidence evidence(std::size_t result, int first, int last);

  const Edge& edge_at(std::size_t result, int64_t token);

  // The largest value that the first run of any family has to round. It costs those runs again.
  double peak();

 private:
  using Table = std::vector<std::vector<Errors>>;  // [result][run]

  Rounding rounding_of(int run) const;
  void measure(const std::vector<Rounding>& runs, Table& table) const;

  const Call& call_;
  const std::vector<Views>& views_;
  const Tensors& clean_;
  Precision precision_;
  int threads_;
  Table errors_;
  std::map<int64_t, std::vector<Edge>> edges_;  // by token, then by result
  std::optional<double> peak_;
};

// How many roundings' worth of error a sum may gather when every addition rounds, and a state is carried
// through this many tokens one by one.
inline double accumulation(int64_t tokens) { return 4 * std::sqrt(1 + static_cast<double>(tokens) / 16); }

inline double squared(double x) { return x * x; }

// A NaN must never look like a small ratio.
inline double ratio_of(double error, double limit) {
  const double ratio = error / limit;
  return std::isnan(ratio) ? std::numeric_limits<double>::infinity() : ratio;
}

// For each i < count, the mean of square(run, i) in its worst family.
template <class Square>
std::vector<double> worst_family(std::span<const Errors> runs, std::size_t count, Square square) {
  const double repeats = static_cast<double>(runs.size()) / kFamilies;
  std::vector<double> variance(count);
  for (std::size_t family = 0; family < kFamilies; ++family) {
    for (std::size_t i = 0; i < count; ++i) {
      double sum = 0;
      for (std::size_t run = family; run < runs.size(); run += kFamilies) sum += square(runs[run], i);
      variance[i] = std::max(variance[i], ratio_of(sum, repeats));
    }
  }
  return variance;
}

// The variance of each row or channel of a view.
std::vector<double> measured_variance(std::span<const Errors> runs, Moments Errors::* view);

}  // namespace fla_verify::tolerance
