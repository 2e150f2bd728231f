// Computes a serving call from plain calls of the same operator, each on some tokens of one sequence.
#pragma once

#include "reference/core/evaluate.h"

namespace fla_verify {

// With the definition if `rounding` is null, and else with the noise model.
Tensors evaluate_serving(const Call& call, const Rounding* rounding, double* peak = nullptr);

// Whether this run of the noise model stands for a kernel that rounds its state to the stored type after each
// token. Other runs of the same call stand for one that does not, since that is allowed too.
bool rounds_each_token(const Call& call, const Rounding& rounding);

}  // namespace fla_verify
