// The tests of the rule, for one result of one head group. With sigma the RMS error that honest
// rounding gives a row, and e the candidate's error against the true values x:
//
//   row       RMS(e) <= 7 sigma                                for each row, plain and balanced
//   rms       RMS(e / sigma) <= 1.5 + the noisy runs' spread   for each sequence and head
//   slope     |sum(e x / sigma^2) / sum(x^2 / sigma^2)| <= a floor + the noisy runs' spread
//   channel   RMS(e) <= 8 sigma, and the part of e along x within 7 of its own sigma, for each channel of a
//   head
//             over all its rows. The second sees a wrong factor that is too small for the first.
#pragma once

#include <string_view>
#include <vector>

#include "verify/judge/tolerance/noise.h"

namespace fla_verify::tolerance {

struct Ratio {
  double value = 0;  // error over limit; infinite for a non-finite error
  std::string_view test = "row";
};

struct ChannelScore {
  double ratio = 0;  // the head's worst error over its limit

  // If `confined`, the channels first to last fail, and stand well clear of the others. Otherwise both
  // name the worst.
  int64_t first = -1, last = -1;
  bool confined = false;
};

struct Score {
  std::vector<float> rows;             // each row's ratio under the row test
  std::vector<Ratio> segments;         // each segment's worst ratio under any test
  std::vector<ChannelScore> channels;  // for each head; `first` is -1 unless it tells where a failure lies
  Ratio worst;
  double noise_energy = 0;   // the sum of the rows' sigma^2
  double overall = 0;        // RMS error over RMS sigma, across all rows
  int64_t live_rows = 0;     // whose true value is not zero
  int64_t blind_rows = 0;    // of those, the ones that zeros would pass for
  bool noise_finite = true;  // if not, the ratios mean nothing
};

Score score(const Evidence& evidence, const Errors& error, Precision precision, DType stored);

// Whether noise moves some head by more than a quarter of its size, so that right and wrong look alike.
bool drowned(const Evidence& evidence);

}  // namespace fla_verify::tolerance
