// The last line of a report: why it has its verdict, and what that verdict covers.
#include <fmt/format.h>

#include <algorithm>

#include "verify/findings/summary.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kReasonsInVerdict = 3, kGapsShown = 12;

Names at_most(Names names, size_t most) {
  if (names.size() <= most + 1) return names;
  names[most] = fmt::format("{} more, which --json lists", names.size() - most);
  names.resize(most + 1);
  return names;
}

std::string why_not_verified(const Report& report) {
  if (!report.incomplete.empty()) return "the run is incomplete: " + report.incomplete;
  if (!report.unverified.empty()) return joined(at_most(report.unverified, kReasonsInVerdict), "; also, ");
  const Names unproven = filtered(report.operators, [&](const std::string& op) {
    return std::ranges::none_of(report.cases,
                                [&](const CaseReport& c) { return c.op == op && c.status == Status::pass; });
  });
  return unproven.empty() ? "no case passed" : fmt::format("no case of {} passed", join_words(unproven));
}

struct Counts {
  int64_t all = 0, passed = 0, failed = 0, known = 0;

  explicit Counts(const Report& report) {
    for (const std::span<const CaseReport> variants : by_case(report.cases)) {
      const auto any = [&](auto holds) { return std::ranges::any_of(variants, holds); };
      if (any([](const CaseReport& c) { return is_failure(c.status) && !c.known; })) {
        ++failed;
      } else if (any([](const CaseReport& c) { return is_failure(c.status); })) {
        ++known;
      } else {
        passed += any([](const CaseReport& c) { return c.status == Status::pass; });
      }
      // The scope tells what a kernel declined; the case that stood in for it is the one that counts.
      all += report.selection.empty() ||
             any([](const CaseReport& c) { return c.status != Status::skipped || c.refusals.empty(); });
    }
  }
};

// Of stored results, which have no case lines.
std::string results_judged(const Report& report) {
  Names judged, others, precisions;
  for (const CaseReport& c : report.cases) {
    if (!c.precision.empty()) add_new(precisions, c.precision);
    for (const TensorVerdict& t : c.tensors) add_new(is_conclusive(t.status) ? judged : others, t.name);
  }
  if (judged.empty()) return "";
  std::erase_if(others, [&](const std::string& name) { return contains(judged, name); });
  return fmt::format("Judged {}{}.{}", join_words(judged),
                     precisions.empty() ? "" : ", allowing the rounding of " + join_words(precisions),
                     others.empty() ? "" : " Never judged: " + join_words(others) + ".");
}

// Gaps with one cause stand together.
std::string never_judged(const Report& report, const std::string& op) {
  const bool failed = report.verdict() == Verdict::fail;  // such a run may have stopped early
  Names causes, clauses;
  std::map<std::string, Names> gaps;  // by cause
  for (const Gap& gap : report.gaps) {
    if (gap.implied || (!op.empty() && gap.op != op) || (failed && gap.cause == "unreached")) continue;
    add_new(causes, gap.why);
    add_new(gaps[gap.why], gap.what);
  }
  for (const std::string& why : causes)
    clauses.push_back(fmt::format("{} ({})", join_words(at_most(gaps[why], kGapsShown)), why));
  if (clauses.empty()) return "";
  return fmt::format(" Never judged{}: {}.",
                     op.empty() && report.operators.size() > 1 ? " for some operators" : "",
                     fmt::join(clauses, "; "));
}

}  // namespace

std::string verdict_reason(const Report& report) {
  if (!report.headline.empty()) return report.headline;
  const Verdict verdict = report.verdict();
  if (verdict == Verdict::inconclusive) return why_not_verified(report);

  const Counts counts(report);
  const int64_t distinct =
      std::ranges::count_if(faults_of(report), [](const Fault& fault) { return !fault.first->known; });
  const int64_t shown = verdict == Verdict::fail ? counts.failed : counts.passed;
  std::string text = (shown == counts.all ? "" : with_commas(shown) + " of ") + counted(counts.all, "case");
  text += verdict == Verdict::fail ? " failed" : " passed";
  if (distinct < counts.failed) text += ", with " + counted(distinct, "distinct fault");
  if (counts.known > 0) text += "; " + counted(counts.known, "known failure");
  if (!report.incomplete.empty()) text += "; the run is incomplete: " + report.incomplete;
  return text;
}

std::string verdict_scope(const Report& report, const std::string& op) {
  if (!report.headline.empty()) return "";
  if (report.scope.empty()) return results_judged(report);
  const auto covered = report.scope.find(op.empty() ? "all" : op);
  if (covered == report.scope.end()) return "";
  std::string subject = covered->first;
  if (op.empty() && report.scope.size() > 2) subject = counted(std::ssize(report.scope) - 1, "operator");
  for (const auto& [name, extent] : report.scope) {
    if (op.empty() && subject == "all") subject = name;
  }
  return fmt::format("Judged {}{}: {}.{}", subject,
                     report.selection == "given" ? " on the given cases only" : "", covered->second,
                     never_judged(report, op));
}

std::string conclusion(const Report& report) {
  std::string reason = verdict_reason(report);
  const std::string scope = verdict_scope(report);
  return scope.empty() ? reason : fmt::format("{}{} {}", reason, reason.ends_with('.') ? "" : ".", scope);
}

}  // namespace fla_verify
