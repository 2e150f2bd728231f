#pragma once

#include "verify/report/report.h"
#include "verify/worker/implementation.h"

namespace fla_verify {

// Enters in a report all that a run shows without looking at values: a refusal, an error, a crash, a hang,
// stray writes, missing results. `context` says which run it was, if not the case's own. Returns whether
// there are results to judge.
bool record_outcome(const Call& call, const Run& run, CaseReport& report, const std::string& context = "");

// Adds a finding, unless the report has it, and fails the case.
void add_finding(CaseReport& report, Finding finding);

}  // namespace fla_verify
