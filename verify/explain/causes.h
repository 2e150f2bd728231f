#pragma once

#include <string>
#include <vector>

#include "verify/judge/tolerance/envelope.h"

namespace fla_verify {

// Tries a wrong answer against the known mistakes. A mistake is named only if the failing results pass as
// answers to the call with that mistake made on purpose. Empty if none fits, or if nothing fails.
std::string find_cause(const Call& call, const Candidate& candidate,
                       const std::vector<TensorVerdict>& verdicts);

}  // namespace fla_verify
