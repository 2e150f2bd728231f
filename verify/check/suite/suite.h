#pragma once

#include <vector>

#include "verify/cases/space.h"

namespace fla_verify {

// The suite of `check` and `export`: a small case for each obligation, built inside the space and the limits.
// Each is aimed at a kind of fault that kernels have shipped with.
std::vector<Case> suite(const Operator& op, const Space& space = {}, const Limits& limits = {});

}  // namespace fla_verify
