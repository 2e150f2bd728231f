// What the tests of the rule share: the noisy runs, and the errors that no noisy run need show.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "verify/judge/tolerance/views.h"

namespace fla_verify::tolerance {

// Noisy run r belongs to family r % kFamilies.
inline constexpr int kFamilies = 4;

inline constexpr double kSigmas = 7;     // the limit of one error
inline constexpr double kBorrowCap = 3;  // a sigma borrows from others up to this multiple of itself
inline constexpr double kNegligible = 0x1p-100;

// Runs in which a chunk begins or ends at this token of each sequence. They speak for the rows beside it.
struct EdgeRuns {
  int64_t token = 0;
  std::vector<Errors> runs;
};

// What is measured of one result, whoever the candidate is.
struct Evidence {
  const Views& views;
  std::span<const Errors> runs;  // the same number from each family
  int64_t longest = 0;           // of the sequences
  bool fp16_range = false;       // of the kernel's intermediates
  std::span<const EdgeRuns> edges = {};
};

struct Floors {
  Floors(const Evidence& evidence, Precision precision, DType stored);

  double of_own;     // a roundoff, relative to the RMS of the row or channel
  double of_others;  // a sigma, relative to the RMS of those around it
  double absolute, slope;

  // The variance that a row or channel of this power gets, among others of that mean power.
  double variance(double power, double mean_power) const;
};

// How many roundings' worth of error a sum may gather when every addition rounds, and a state is carried
// through this many tokens one by one.
double accumulation(int64_t tokens);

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
