#pragma once

#include <string>

#include "verify/judge/tolerance/envelope.h"

namespace fla_verify {

// If the wrong outputs are those of an honest kernel that keeps its state in a narrower type than the call
// declares, says so, and how to declare it. Else empty.
std::string narrow_state_cause(const Call& call, const Candidate& candidate);

}  // namespace fla_verify
