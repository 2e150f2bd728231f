// The test of each channel of a head, over all its rows. With e the candidate's error against the true
// values x, RMS(e) must be within 8 sigmas, and the part of e along x within 7 of its own. The second sees a
// wrong factor that is too small for the first.
#pragma once

#include <vector>

#include "verify/judge/tolerance/evidence.h"

namespace fla_verify::tolerance {

struct ChannelScore {
  double ratio = 0;  // the head's worst error over its limit

  // If `confined`, the channels first to last fail, and stand well clear of the others. Otherwise both
  // name the worst.
  int64_t first = -1, last = -1;
  bool confined = false;
};

// One for each head.
std::vector<ChannelScore> score_channels(const Evidence& evidence, const Floors& floors, const Errors& error);

}  // namespace fla_verify::tolerance
