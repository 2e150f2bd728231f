#include "verify/execute/outcome.h"

#include <algorithm>

#include "verify/text/lists.h"

namespace fla_verify {
namespace {

// What to do about a call that ran out of time, if the kernel was only slow.
std::string timeout_fix(const Call& call) {
  constexpr size_t kManySequences = 1000;
  if (call.sequences().size() < kManySequences)
    return "if the kernel is slow and not hung, give it longer with --timeout";
  return "a kernel that loops over the sequences is likely just slow on so many: give it longer with "
         "--timeout, or leave such calls out with --set copies=1";
}

}  // namespace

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
  for (const std::string& name : run.configurations) add_new(report.configurations, name);
  for (const std::string& name : run.other_configurations) add_new(report.other_configurations, name);
  if (report.unused_results.empty()) report.unused_results = run.unused_results;
  for (const Field& field : call.results()) {
    if (run.results.contains(field.name) || contains(run.omitted, field.name)) continue;
    if (!contains(run.missing, field.name)) {
      add_finding(report, {"missing", field.name, "it was not returned, nor declared as omitted" + suffix});
    } else {
      add_new(report.missing, field.name);
    }
  }
  return true;
}

void describe_implementation(Implementation& implementation, Report& report) {
  const ImplementationInfo& info = implementation.info();
  report.implementation = info.name;
  report.environment["device"] = info.device;
  if (!info.versions.empty()) report.environment["versions"] = info.versions;
}

}  // namespace fla_verify
