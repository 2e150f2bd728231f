#pragma once

#include "verify/execute/implementation.h"
#include "verify/findings/report.h"

namespace fla_verify {

// Enters in a report all that a run shows without looking at values: a refusal, an error, a crash, a hang,
// stray writes, missing results. `context` says which run it was, if not the case's own. Returns whether
// there are results to judge.
bool record_outcome(const Call& call, const Run& run, CaseReport& report, const std::string& context = "");

// Of the run that declined a case. `taken` is the line of the case that the kernel takes in its place.
inline Refusal refusal_of(const Run& run, std::string declined, std::string taken = "") {
  return {std::move(declined), std::move(taken), run.message, run.declared, run.unimplemented};
}

// Adds a finding, unless the report has it, and fails the case.
void add_finding(CaseReport& report, Finding finding);

// Enters the implementation's name, device and versions.
void describe_implementation(Implementation& implementation, Report& report);

}  // namespace fla_verify
