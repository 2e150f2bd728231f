// Judges one head group: decides how many noisy runs each result needs, and what its ratios mean.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "verify/judge/tolerance/envelope.h"
#include "verify/judge/tolerance/rule.h"

namespace fla_verify::tolerance {

// One result of one candidate, in one head group.
struct GroupVerdict {
  Status status = Status::skipped;
  std::string note, cause;
  Score score;
  Precision precision_met = Precision::bf16;   // of a pass
  double error_energy = 0, signal_energy = 0;  // sums over the rows of their mean squares
};

// For each candidate and each of Call::results(), the verdict on Call::group(h).
std::vector<std::vector<GroupVerdict>> judge_group(const Call& call, int64_t h,
                                                   std::span<const Candidate> candidates, int threads);

// The same in two steps, for a call of one group. This one needs no candidate: it runs the oracle, and makes
// the first noisy runs for a kernel of the call's default precision. Call what it returns once.
using FinishJudging = std::function<std::vector<std::vector<GroupVerdict>>(std::span<const Candidate>)>;
FinishJudging begin_judging(const Call& call, int threads);

}  // namespace fla_verify::tolerance
