// Plays a scheduler's steps on kernels that share one state pool, as a serving engine does.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "fuzz/scenarios/forms.h"

namespace fla_verify::scenarios {

// How many calls were judged, by the kind of step and then by what the call had: "padding", "state_indices".
using CallCounts = std::map<Step::Kind, std::map<std::string, int64_t>>;
inline constexpr const char* kAnyCall = "";

// The servers are those of prefill, decode and draft. It stops at the first call that fails or that no form
// serves. The report is that of that call, or else of the one that came closest to its limits.
CaseReport play(const Steps& steps, const Operator& op, const std::vector<Server>& servers,
                const Space& space, uint64_t seed, CallCounts& counts);

}  // namespace fla_verify::scenarios
