#pragma once

#include <functional>

#include "verify/cases/case.h"

namespace fla_verify {

// The simplest case that can be reached from `failing` by steps that all still fail. Sequences and lengths go
// first, and head counts and sizes last; with `few_shapes` those move only within a small pool.
Case shrink(const Case& failing, const std::function<bool(const Case&)>& fails, bool few_shapes = false);

}  // namespace fla_verify
