// The three tests of the rule, for one result of one head group. With sigma the RMS error that honest
// rounding gives a row, and e the candidate's error against the true values x:
//
//   row     RMS(e) <= 7 sigma                                  for each row
//   rms     RMS(e / sigma) <= 1.5 + the noisy runs' spread     for each sequence and head
//   slope   |sum(e x / sigma^2) / sum(x^2 / sigma^2)| <= a floor + the noisy runs' spread
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "verify/tolerance/rows.h"

namespace fla_verify::tolerance {

// Noisy run r belongs to family r % kFamilies.
inline constexpr int kFamilies = 4;

struct Ratio {
  double value = 0;  // error over limit; infinite for a non-finite error
  std::string_view test = "row";
};

struct Score {
  std::vector<float> rows;      // each row's ratio under the row test
  std::vector<Ratio> segments;  // each segment's worst ratio under any test
  Ratio worst;
  double overall = 0;        // RMS error over RMS sigma, across all rows
  int64_t live_rows = 0;     // whose true value is not zero
  int64_t blind_rows = 0;    // of those, the ones that zeros would pass for
  bool noise_finite = true;  // if not, the ratios mean nothing
};

// What is measured of one result, whoever the candidate is.
struct Evidence {
  const Rows& rows;
  const Signal& signal;
  std::span<const Moments> runs;  // the same number from each family
  int64_t longest = 0;            // of the sequences
};

// How many roundings' worth of error a sum may gather when every addition rounds, and a state is carried
// through this many tokens one by one.
double accumulation(int64_t tokens);

Score score(const Evidence& evidence, const Moments& error, Precision precision, DType stored);

// Whether noise moves some head by more than a quarter of its size, so that right and wrong look alike.
bool drowned(const Evidence& evidence);

}  // namespace fla_verify::tolerance
