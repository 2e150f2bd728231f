// The answers to a stored call: those in its file, and the one that an implementation gives now.
#pragma once

#include <string>
#include <vector>

#include "verify/execute/outcome.h"
#include "verify/formats/files/case_file.h"

namespace fla_verify {

// Judges the results that a case file holds, and says where and why they fail. Those that it lacks are
// skipped. The inputs must lie in the operator's domain.
CaseReport compare_results(const CaseFile& file, const std::string& name);

// The results without which the file cannot pass. Unless it `needs_all`, a dump of the forward or of the
// backward alone will do: the main output, or the gradients of the required inputs. A cotangent asks for some
// gradient.
std::vector<std::string> missing_results(const CaseFile& file, bool needs_all);

// A report of a call on which nothing has been judged yet.
CaseReport blank_report(const Call& call, const std::string& name);

// A stored call, as an implementation answers it now.
struct Rerun {
  CaseReport report;  // of a refusal, a crash or a stray write; no value has been judged
  Run run;
  bool answered = false;
};

// Uses the first of the implementation's kernels that supports the call, or else its forward alone.
Rerun rerun(Implementation& implementation, const Call& call, const std::string& name);

}  // namespace fla_verify
