// Which laws a case is held to, and at which size.
#pragma once

#include "verify/check/checker/checker.h"
#include "verify/check/checker/law_checks.h"

namespace fla_verify {

// `implementation` is the one that check_case() was given, and `answered` its answer to the case.
void check_laws(Implementation& implementation, const Case& c, const CheckSettings& settings,
                Answered answered, CaseReport& report);

}  // namespace fla_verify
