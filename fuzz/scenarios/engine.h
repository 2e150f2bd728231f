// Plays a scheduler's steps on kernels that share one state pool, as a serving engine does.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "fuzz/scenarios/forms.h"
#include "verify/check/suite/extent.h"

namespace fla_verify::scenarios {

struct PassedCalls {
  // By the kind of step, and then by what the call had: "padding", "state_indices".
  std::map<Step::Kind, std::map<std::string, int64_t>> counts;
  Extent extent;
};
inline constexpr const char* kAnyCall = "";

// The servers are those of prefill, decode and draft. It stops at the first call that fails or that no form
// serves. The report is that of that call, or else of the one that came closest to its limits.
CaseReport play(const Steps& steps, const Operator& op, const std::vector<Server>& servers,
                const Space& space, uint64_t seed, PassedCalls& passed);

}  // namespace fla_verify::scenarios
