// How a case gets simpler, as a RapidCheck shrink tree. It follows from the case alone, so a case that was
// typed or taken from the suite shrinks as a generated one does.
#pragma once

#include <rapidcheck/Shrinkable.h>

#include <functional>

#include "verify/cases/case.h"

namespace fla_verify {

// Sequences and lengths go first, and head counts and sizes last; with `few_shapes` those move only within a
// small pool.
rc::Shrinkable<Case> shrink_tree(const Case& c, bool few_shapes);

// The simplest case that can be reached from `failing` by steps that all still fail.
Case shrink(const Case& failing, const std::function<bool(const Case&)>& fails, bool few_shapes = false);

}  // namespace fla_verify
