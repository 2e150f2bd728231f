#include "verify/explain/diagnose/rerun.h"

#include "verify/execute/outcome.h"
#include "verify/explain/diagnose/compare.h"

namespace fla_verify {

Rerun rerun(Implementation& implementation, const Call& call, const std::string& name) {
  Rerun result = {blank_report(call, name), implementation.run(call, {})};
  const bool forward_only = result.run.outcome == Run::Outcome::unsupported && call.backward();
  if (forward_only) result.run = implementation.run(call.forward_only(), {});
  result.report.variant = result.run.variant;
  result.answered = record_outcome(forward_only ? call.forward_only() : call, result.run, result.report);
  return result;
}

void describe_implementation(Implementation& implementation, Report& report) {
  const ImplementationInfo& info = implementation.info();
  report.implementation = info.name;
  report.environment["device"] = info.device;
  if (!info.versions.empty()) report.environment["versions"] = info.versions;
}

}  // namespace fla_verify
