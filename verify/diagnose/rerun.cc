#include "verify/diagnose/rerun.h"

#include <fmt/format.h>

#include "verify/check/outcome.h"
#include "verify/diagnose/compare.h"

namespace fla_verify {

Rerun rerun(Implementation& implementation, const Call& call, const std::string& name) {
  const ImplementationInfo info = implementation.info();
  Rerun result = {blank_report(call, name)};
  result.run.outcome = Run::Outcome::unsupported;
  result.run.message = fmt::format("{} has no kernel for {}", info.name, call.op().name);
  for (const Variant& variant : info.variants) {
    if (variant.op != call.op().name || result.run.outcome != Run::Outcome::unsupported) continue;
    result.report.variant = variant.name;
    result.run = implementation.run(call, {.variant = variant.name});
  }
  result.answered = record_outcome(call, result.run, result.report);
  return result;
}

void describe_implementation(Implementation& implementation, Report& report) {
  const ImplementationInfo& info = implementation.info();
  report.implementation = info.name;
  report.environment["device"] = info.device;
  if (!info.versions.empty()) report.environment["versions"] = info.versions;
}

}  // namespace fla_verify
