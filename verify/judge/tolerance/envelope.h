// The pass/fail rule: a result may stray from the oracle as far as honest rounding moves it on this very
// case. docs/what-a-pass-means.md gives the rule and the measurements behind it.
#pragma once

#include <span>
#include <vector>

#include "reference/core/call.h"
#include "verify/findings/verdict.h"

namespace fla_verify {

// One implementation's answer to a call.
struct Candidate {
  Tensors results;  // any of Call::results(), with their shapes, in any floating type
  Precision precision = Precision::bf16;
};

// For each candidate, a verdict for each of Call::results(), in that order; one that the candidate lacks is
// skipped. The oracle runs once for all. The work is done one head group at a time, so memory stays small,
// and the verdicts do not depend on the number of threads.
std::vector<std::vector<TensorVerdict>> judge(const Call& call, std::span<const Candidate> candidates);

std::vector<TensorVerdict> judge(const Call& call, const Candidate& candidate);

namespace tolerance {
struct GroupVerdict;
using GroupVerdicts = std::vector<std::vector<GroupVerdict>>;  // [candidate][result]
}  // namespace tolerance

// As judge(), given an entry for each head group, which is empty unless its verdicts are known.
std::vector<std::vector<TensorVerdict>> judge_the_rest(const Call& call,
                                                       std::span<const Candidate> candidates,
                                                       std::vector<tolerance::GroupVerdicts> found);

}  // namespace fla_verify
