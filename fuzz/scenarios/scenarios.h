// A whole run of `scenarios`: a scheduler drives the user's prefill, decode and draft kernels together, and
// every request must get what it would get alone.
#pragma once

#include <optional>

#include "fuzz/scenarios/forms.h"
#include "verify/check/run.h"

namespace fla_verify {

struct ScenarioPlan : RunPlan {
  std::vector<scenarios::Server> servers;  // of prefill, decode and draft
  uint64_t seed = 0;                       // of the first scenario; the others count on from it
  int64_t count = 24;
  std::optional<scenarios::Steps> steps;  // to play in place of drawn ones
};

// An operator's scenarios end at the first that fails. Throws InputError if an operator that was named
// carries no state from call to call.
Report run_scenarios(const ScenarioPlan& plan);

}  // namespace fla_verify
