// After a mismatch: would the kernel have passed in another convention?
#pragma once

#include <optional>
#include <string>

#include "verify/cases/case.h"
#include "verify/execute/implementation.h"
#include "verify/formats/conventions/convention.h"
#include "verify/judge/tolerance/envelope.h"

namespace fla_verify {

// Each of these tries other l2 norms, the conventions that differ from `tried` in one setting, and then the
// presets. They look at the outputs alone.

// Runs the kernel again in each.
std::optional<Convention> fitting_convention(Implementation& kernel, const std::string& variant,
                                             const Case& c, const Convention& tried,
                                             std::optional<Precision> precision);

// Reads the stored tensors again in each. The call and the answer are what reading them in `tried` gave.
std::optional<Convention> fitting_convention(const Call& read, const Candidate& answer,
                                             const Convention& tried);

// Adds the convention to a cause that may be empty: "it matches with the state transposed, in and out; its
// outputs pass with --convention state=vk".
std::string with_convention(const std::string& cause, const Convention& fitting, const Convention& tried);

}  // namespace fla_verify
