#include "verify/check/checker/checker.h"

#include <algorithm>
#include <future>

#include "verify/cases/distinct.h"
#include "verify/cases/keys.h"
#include "verify/check/checker/case_laws.h"
#include "verify/check/checker/enlargement.h"
#include "verify/check/checker/limited.h"
#include "verify/check/checker/prepared.h"
#include "verify/execute/outcome.h"
#include "verify/execute/translated.h"
#include "verify/explain/causes.h"
#include "verify/explain/search.h"
#include "verify/explain/where.h"
#include "verify/judge/sample/sample.h"
#include "verify/judge/tolerance/envelope.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using Verdicts = std::vector<std::vector<TensorVerdict>>;

// One variant's way through a case.
struct Attempt {
  Answered answered;
  CaseReport report;
  bool has_results = false;
  std::string no_backward;  // why only the forward ran
  Run refusal;              // the first, if there was one
};

// `outside` is the refusal of a case that the variant's limits do not admit.
Attempt attempt(Implementation& implementation, const Case& c, const Call& call, const RunSettings& how,
                const std::optional<Run>& outside, const CheckSettings& settings) {
  Attempt result{{implementation, call, how}, {.name = c.line(), .op = c.op().name, .variant = how.variant}};
  Answered& answered = result.answered;
  const auto refused = [&] { return answered.run.outcome == Run::Outcome::unsupported; };
  answered.run = outside ? *outside : implementation.run(call, answered.settings);
  if (refused()) result.refusal = answered.run;
  if (refused() && call.backward() && !outside) {
    result.no_backward = answered.run.message;
    answered.call = call.forward_only();
    answered.run = implementation.run(answered.call, answered.settings);
  }
  const auto is_given_gradient = [&](const Field& field) {
    return field.kind == Field::Kind::gradient && !contains(answered.run.omitted, field.name);
  };
  std::vector<Refusal>& refusals = result.report.refusals;
  if (refused()) {
    refusals.push_back(refusal_of(answered.run, c.line()));
    if (result.refusal.unwanted.empty()) result.refusal = answered.run;
  } else if (call.backward() && !answered.call.backward()) {
    refusals.push_back(refusal_of(result.refusal, c.line(), c.line()));
  } else if (call.backward() && std::ranges::none_of(call.results(), is_given_gradient)) {
    refusals.push_back({c.line(), c.line(), "it has no backward", true});
  }
  answered.run.precision = settings.precision.value_or(answered.run.precision);
  result.has_results = record_outcome(answered.call, answered.run, result.report);
  if (result.has_results) result.report.precision = name_of(answered.run.precision);
  for (const Sequence& s : call.sequences())
    result.report.sequence_starts.push_back(s.batch * call.size("T") + s.begin);
  return result;
}

// Most cases have an initial state and a gradient on the final one. A kernel that takes neither would be left
// with hardly any, so a case gives up a usual tensor that every variant refuses.
Case without_unwanted(const Case& c, const std::vector<Attempt>& attempts) {
  for (const std::string& name : attempts.front().refusal.unwanted) {
    const auto refuses = [&](const Attempt& attempt) { return contains(attempt.refusal.unwanted, name); };
    const auto usual = [&](const OptionalTensor& tensor) { return tensor.usual && tensor.name == name; };
    if (!std::ranges::all_of(attempts, refuses) || std::ranges::none_of(optional_tensors(c.op()), usual))
      continue;
    if (Case smaller = Case(c).set_present(name, false); smaller.valid()) return smaller;
  }
  return c;
}

void enter_verdicts(Attempt& attempt, const Call& call, std::vector<TensorVerdict> verdicts, bool causes) {
  const Answered& answered = attempt.answered;
  CaseReport& report = attempt.report;
  for (size_t i = verdicts.size(); i < call.results().size(); ++i)
    verdicts.push_back({.name = call.results()[i].name});
  for (TensorVerdict& verdict : verdicts) {
    if (answered.call.find_field(verdict.name) == nullptr) verdict.note = attempt.no_backward;
    if (contains(answered.run.omitted, verdict.name)) verdict.note = "the kernel does not give it";
    if (contains(answered.run.missing, verdict.name)) verdict.note = "the kernel did not return it";
    if (verdict.status == Status::inconclusive && report.message.empty()) report.message = verdict.note;
  }
  report.tensors = std::move(verdicts);
  if (!is_failure(report.status)) report.status = combined_status(report.tensors);
  report.where = describe_where(call, report.tensors);
  if (causes)
    report.cause = find_cause(answered.call, {answered.run.results, answered.run.precision}, report.tensors);
}

// Those of each attempt that has results: its own, and then its furthest copies.
std::vector<Candidate> candidates_of(const std::vector<Attempt>& attempts) {
  std::vector<Candidate> candidates;
  for (const Attempt& attempt : attempts) {
    const Run& run = attempt.answered.run;
    if (attempt.has_results) candidates.push_back({run.results, run.precision});
    if (attempt.has_results && !run.furthest.empty()) candidates.push_back({run.furthest, run.precision});
  }
  return candidates;
}

// The oracle and the envelope are computed once for all variants.
Verdicts judge_attempts(const std::vector<Attempt>& attempts, const Call& call) {
  const std::vector<Candidate> candidates = candidates_of(attempts);
  const bool backward = std::ranges::any_of(attempts, [](const Attempt& attempt) {
    return attempt.has_results && attempt.answered.call.backward();
  });
  return candidates.empty() ? Verdicts() : judge(backward ? call : call.forward_only(), candidates);
}

void enter_all(std::vector<Attempt>& attempts, const Call& call, Verdicts verdicts, bool causes) {
  auto next = verdicts.begin();
  for (Attempt& attempt : attempts) {
    if (!attempt.has_results) continue;
    const Answered& answered = attempt.answered;
    enter_verdicts(attempt, call, std::move(*next++), causes);
    if (!answered.run.furthest.empty())
      enter_copies(call, answered.settings.enlargement, answered.run, std::move(*next++), attempt.report);
  }
}

// The laws run meanwhile. Their findings are dropped if the result itself is wrong, as that says more.
void judge_sampled(std::vector<Attempt>& attempts, Prepared& prepared, bool causes,
                   const auto& hold_to_laws) {
  std::future<Verdicts> verdicts = prepared.judge(candidates_of(attempts));
  std::ranges::for_each(attempts, hold_to_laws);
  const std::vector<CaseReport> lawful = mapped(attempts, &Attempt::report);
  enter_all(attempts, prepared.call(), verdicts.get(), causes);
  for (size_t i = 0; i < attempts.size(); ++i) {
    CaseReport& report = attempts[i].report;
    if (!attempts[i].has_results) continue;
    report.checks.emplace_back(kSample);
    if (contains(report.tensors, Status::fail, &TensorVerdict::status)) {
      std::erase_if(report.findings, [](const Finding& f) { return contains(laws(), f.check, &Law::name); });
    } else if (lawful[i].status == Status::skipped && !lawful[i].message.empty()) {
      report.status = Status::skipped;  // a law's run was abandoned
    }
  }
}

// A kernel of another convention raises an error or gives wrong outputs.
void look_for_convention(Implementation& kernel, const Case& c, const CheckSettings& settings,
                         CaseReport& report) {
  const bool wrong_output = std::ranges::any_of(report.tensors, [&](const TensorVerdict& verdict) {
    return verdict.status == Status::fail && c.op().find_output(verdict.name) != nullptr;
  });
  const bool blames_norm = report.cause.find("l2 norm") != std::string::npos;  // may show in gradients alone
  if (!wrong_output && !blames_norm &&
      !(report.status == Status::fail && report.tensors.empty() && settings.oracle))
    return;
  if (const auto fitting =
          fitting_convention(kernel, report.variant, c, settings.convention, settings.precision)) {
    report.cause = with_convention(report.cause, *fitting, settings.convention);
  }
}

}  // namespace

std::vector<std::string> law_names() {
  std::vector<std::string> names{kRepeatability};
  for (const Law& law : laws()) names.push_back(law.name);
  names.emplace_back(kBatchInvariance);
  return names;
}

std::vector<Variant> variants_of(Implementation& implementation, const Operator& op,
                                 const CheckSettings& settings) {
  return filtered(implementation.info().variants, [&](const Variant& variant) {
    return variant.op == op.name && (settings.variant.empty() || variant.name == settings.variant);
  });
}

std::vector<CaseReport> check_case(Implementation& implementation, const Case& c,
                                   const CheckSettings& settings) {
  const std::vector<Variant> variants = variants_of(implementation, c.op(), settings);
  if (variants.empty()) {
    return {{.name = c.line(),
             .op = c.op().name,
             .message = "the implementation has no kernel for " + c.op().name}};
  }

  // No machine is asked to hold so many elements, so such a line has never had tensors of its own.
  if (elements_of(c) > kLargestElements && with_copies(c) != c)
    return check_case(implementation, with_copies(c), settings);

  const Delivery delivery = delivery_of(c, implementation.info(), settings.convention);
  std::unique_ptr<Prepared> prepared =
      settings.head_start ? settings.head_start->take(delivery.built) : nullptr;
  if (prepared == nullptr) prepared = std::make_unique<Prepared>(delivery.built, settings);
  const Call call = prepared->call();
  Limited limited(implementation, c.op(), settings.limits, settings.autotune);
  Translated translated(limited, settings.convention);
  std::vector<Attempt> attempts = mapped(variants, [&](const Variant& variant) {
    const RunSettings how{.variant = variant.name, .layout = c.layout(), .enlargement = delivery.enlargement};
    return attempt(translated, c, call, how, limited.refusal(variant.name, traits_of(c)), settings);
  });
  if (const Case smaller = without_unwanted(c, attempts); smaller != c) {
    prepared.reset();
    std::vector<CaseReport> reports = check_case(implementation, smaller, settings);
    reports.front().refusals.push_back(refusal_of(attempts.front().refusal, c.line(), smaller.line()));
    return reports;
  }
  const auto hold_to_laws = [&](Attempt& attempt) {
    if (attempt.has_results) check_laws(implementation, c, settings, attempt.answered, attempt.report);
  };
  if (prepared->sampled()) {
    judge_sampled(attempts, *prepared, settings.causes, hold_to_laws);
  } else {
    if (settings.oracle) enter_all(attempts, call, judge_attempts(attempts, call), settings.causes);
    std::ranges::for_each(attempts, hold_to_laws);
  }

  std::vector<CaseReport> reports;
  for (Attempt& attempt : attempts) {
    if (attempt.report.status == Status::fail && attempt.report.findings.empty())
      attempt.report.message.clear();
    if (settings.causes && delivery.enlargement.empty())
      look_for_convention(limited, c, settings, attempt.report);
    reports.push_back(std::move(attempt.report));
  }
  return reports;
}

}  // namespace fla_verify
