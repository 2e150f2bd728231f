#pragma once

#include <string>

#include "verify/execute/implementation.h"
#include "verify/findings/report.h"

namespace fla_verify {

// A stored call, as an implementation answers it now.
struct Rerun {
  CaseReport report;  // of a refusal, a crash or a stray write; no value has been judged
  Run run;
  bool answered = false;
};

// Uses the first of the implementation's kernels that supports the call, or else its forward alone.
Rerun rerun(Implementation& implementation, const Call& call, const std::string& name);

// Enters the implementation's name, device and versions.
void describe_implementation(Implementation& implementation, Report& report);

}  // namespace fla_verify
