#include "verify/execute/outcome.h"

#include <algorithm>

#include "verify/execute/deadline.h"

namespace fla_verify {

void add_finding(CaseReport& report, Finding finding) {
  if (!is_failure(report.status)) report.status = Status::fail;
  const bool seen = std::ranges::any_of(report.findings, [&](const Finding& f) {
    return f.check == finding.check && f.tensor == finding.tensor;
  });
  if (!seen) report.findings.push_back(std::move(finding));
}

bool record_outcome(const Call& call, const Run& run, CaseReport& report, const std::string& context) {
  const std::string suffix = context.empty() ? "" : " (when " + context + ")";
  if (report.printed.empty()) report.printed = run.printed;
  switch (run.outcome) {
    case Run::Outcome::unsupported:
      if (context.empty()) report.message = run.message;
      return false;
    case Run::Outcome::error:
      add_finding(report, {"error", "", run.message + suffix});
      return false;
    case Run::Outcome::crash:
    case Run::Outcome::timeout:
      report.status = run.outcome == Run::Outcome::crash ? Status::crash : Status::timeout;
      report.message = run.message + suffix;
      report.printed = run.printed;
      if (report.status == Status::timeout) report.fix = timeout_fix(call);
      return false;
    case Run::Outcome::abandoned:
    case Run::Outcome::not_run:
      if (is_failure(report.status)) return false;
      report.status = Status::skipped;
      report.message = run.message + (run.outcome == Run::Outcome::not_run ? suffix : "");
      report.not_run |= run.outcome == Run::Outcome::not_run;
      return false;
    case Run::Outcome::ok:
      break;
  }
  for (const MemoryFault& fault : run.memory_faults) {
    add_finding(report, {"memory", fault.tensor, fault.problem + suffix});
  }
  if (report.unused_results.empty()) report.unused_results = run.unused_results;
  for (const Field& field : call.results()) {
    if (run.results.contains(field.name) || std::ranges::count(run.omitted, field.name) > 0) continue;
    if (std::ranges::count(run.missing, field.name) == 0) {
      add_finding(report, {"missing", field.name, "it was not returned, nor declared as omitted" + suffix});
    } else if (std::ranges::count(report.missing, field.name) == 0) {
      report.missing.push_back(field.name);
    }
  }
  return true;
}

}  // namespace fla_verify
