#include "verify/check/checker/case_laws.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/chunk.h"
#include "verify/cases/distinct.h"
#include "verify/cases/edits.h"
#include "verify/execute/outcome.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

// Whether a law is left to the oracle in a case of real size, unless it is asked for by name.
bool is_spared(const Law& law, const CheckSettings& settings) {
  return law.costly && settings.oracle && !settings.laws;
}

// Together the laws take some twenty runs, so a large case keeps them on its first sequences and tokens.
// Returns whether the kernel took that case.
bool check_laws_in_short(Implementation& implementation, const Case& c, CheckSettings settings,
                         CaseReport& report) {
  constexpr int64_t kTokens = 2 * kUsualChunk + 2, kSequences = 2;
  std::vector<int64_t> lengths = capped_lengths(c, kTokens).lengths();
  lengths.resize(std::min(std::ssize(lengths), kSequences));
  Case shorter = c;
  set_sequences(shorter, lengths);
  if (!shorter.valid() || elements_of(shorter) >= kManyElements) return false;

  settings.laws = filtered(settings.laws.value_or(law_names()), [&](const std::string& name) {
    const Law* law = find_in(laws(), name, &Law::name);
    return law != nullptr && !law->regroups && !is_spared(*law, settings);
  });
  if (settings.laws->empty()) return true;
  settings.oracle = settings.causes = false;
  settings.variant = report.variant;
  const CaseReport found = check_case(implementation, with_copies(shorter), settings).front();
  const std::string where = fmt::format(" (in '{}')", found.name);
  for (const std::string& law : found.checks) add_new(report.checks, law);
  for (const Finding& finding : found.findings)
    add_finding(report, {finding.check, finding.tensor, finding.message + where});
  if (is_failure(found.status) && found.status != Status::fail) {
    report.status = found.status;
    report.message = found.message + where;
  }
  return found.status != Status::skipped;
}

}  // namespace

void check_laws(Implementation& implementation, const Case& c, const CheckSettings& settings,
                Answered answered, CaseReport& report) {
  answered.judged = settings.oracle;
  const auto wanted = [&](std::string_view law) { return !settings.laws || contains(*settings.laws, law); };
  const bool regroup = wanted(kBatchInvariance) || (answered.run.batch_invariant && wanted(kRepeatability));
  const bool large = elements_of(c) >= kManyElements && c.size("copies") == 1;
  if (!answered.judged) check_furthest(answered, "copies", "it has the inputs of another", report);

  // A wrong result is rerun too: whether it follows its surroundings tells much about it.
  if (wanted(kRepeatability)) check_repeatability(answered, Fill::huge, report);
  if (!settings.laws && !large && !is_failure(report.status))
    check_repeatability(answered, Fill::zero, report);
  const size_t reruns = report.checks.size();

  // Laws that are asked for by name, or in place of the oracle, run at full size too.
  const bool short_only = large && !is_failure(report.status) &&
                          check_laws_in_short(implementation, c, settings, report) && !settings.laws &&
                          settings.oracle;
  for (const Law& law : laws()) {
    const bool left_out = short_only || (c.gives(kDistinct) && is_spared(law, settings));
    const bool due = (wanted(law.name) && !left_out) || (law.regroups && regroup);
    if (due && !is_failure(report.status)) check_law(answered, law, RandomKey(c.seed()).at(law.name), report);
  }
  if (c.size("copies") > 1 && !is_failure(report.status)) {
    const Run run = check_copies(answered, c.size("copies"), report);
    if (run.outcome == Run::Outcome::unsupported)
      report.refusals.push_back(refusal_of(run, c.line(), Case(c).set("copies", "").line()));
  }

  const bool abandoned = report.status == Status::skipped && !report.message.empty();
  if (settings.oracle || is_failure(report.status) || abandoned) return;
  report.status = report.checks.size() > reruns ? Status::pass : Status::inconclusive;
  if (report.status != Status::pass) report.message = "no law applies to this case";
}

}  // namespace fla_verify
