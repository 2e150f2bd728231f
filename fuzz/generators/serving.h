#pragma once

#include <rapidcheck/Gen.h>

#include <string>
#include <vector>

#include "verify/cases/case.h"

namespace fla_verify {

// The case as an engine might make it, with one or a few of these serving inputs and options.
rc::Gen<Case> serving_cases_of(const Case& c, const std::vector<std::string>& features);

}  // namespace fla_verify
