#pragma once

#include <vector>

#include "verify/cases/space.h"

namespace fla_verify {

// The suite of `check` and `export`: a small case for each obligation, built inside the space and the limits.
// Each is aimed at a kind of fault that kernels have shipped with.
std::vector<Case> suite(const Operator& op, const Space& space, const Limits& limits = {});

// For a kernel without limits. With `extreme` it includes the regimes that other people's kernels opt into.
inline std::vector<Case> suite(const Operator& op, bool extreme = false) {
  return suite(op, Space{.extreme = extreme});
}

}  // namespace fla_verify
