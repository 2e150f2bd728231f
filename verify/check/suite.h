#pragma once

#include <vector>

#include "verify/cases/case.h"

namespace fla_verify {

// The fixed suite of `check` and `export`: small cases, each aimed at a kind of fault that kernels have
// shipped with. With `extreme` it includes the regimes that other people's kernels opt into.
std::vector<Case> suite(const Operator& op, bool extreme = false);

}  // namespace fla_verify
