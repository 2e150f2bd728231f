// The RapidCheck state machine that draws a scheduler's steps, and shrinks them.
#pragma once

#include <rapidcheck/Shrinkable.h>

#include "fuzz/scenarios/steps.h"

namespace fla_verify::scenarios {

// Of steps that call a kernel, it has only those of these kinds.
rc::Shrinkable<Steps> draw_steps(uint64_t seed, const std::vector<Step::Kind>& kinds);

}  // namespace fla_verify::scenarios
