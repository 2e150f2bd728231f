// The gradient report. For each input, with each output's cotangent driven alone and then all together:
//
//   the oracle's gradient          against complex-step derivatives of the oracle's forward
//   the implementation's gradient  against the oracle's, under the noise envelope
//   the same, in float64           against differences of the implementation's own forward
#pragma once

#include <span>
#include <string>
#include <vector>

#include "verify/check/checker/checker.h"

namespace fla_verify {

// A few small cases that between them have every differentiable input and output of the operator.
std::vector<Case> gradient_cases(const Operator& op);

// Throws InputError for a case that has no gradients.
void require_backward(const Case& c);

struct GradientReport {
  std::vector<CaseReport> cases;      // for each case, choice of cotangents and kernel
  Table table;                        // the worst figures for each input
  std::vector<std::string> unjudged;  // why, for each case whose main output's backward was not judged
};

// Checks cases of one operator. Each must have a backward.
GradientReport gradcheck(Implementation& implementation, const Operator& op, std::span<const Case> cases,
                         const CheckSettings& settings = {});

}  // namespace fla_verify
