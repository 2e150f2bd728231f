#include "verify/gradcheck/gradcheck.h"

#include <algorithm>

#include "fuzz/run.h"
#include "tools/cli/output.h"
#include "tools/cli/progress.h"
#include "tools/cli/shared_flags.h"
#include "verify/check/checker/limited.h"
#include "verify/check/suite/scope.h"
#include "verify/execute/outcome.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

// The suite passes a kernel that declares that it has no backward. This command must not.
void require_gradients(const std::vector<const Operator*>& checked, Report& report) {
  for (const Operator* op : checked) {
    const auto is_judged_gradient = [&](const TensorVerdict& tensor) {
      return tensor.status != Status::skipped && op->find_output(tensor.name) == nullptr;
    };
    const auto has_one = [&](const CaseReport& c) {
      return c.op == op->name && std::ranges::any_of(c.tensors, is_judged_gradient);
    };
    if (std::ranges::none_of(report.cases, has_one))
      report.unverified.push_back("the kernel gave no gradient of " + op->name +
                                  "; `check` judges a forward alone");
  }
}

std::vector<Case> cases_of(const Operator& op, const std::vector<Case>& cases) {
  return filtered(cases, [&](const Case& c) { return &c.op() == &op; });
}

// A named operator gets the built-in cases unless a --case is for it.
std::vector<Case> asked_cases(const Arguments& arguments) {
  std::vector<Case> cases = given_cases(arguments);
  for (const Operator* op : named_operators(arguments)) {
    if (cases_of(*op, cases).empty()) append(cases, gradient_cases(*op));
  }
  for (const Case& c : cases) require_backward(c);
  return cases;
}

// The built-in cases, moved inside the limits of each variant.
std::vector<Case> fitted(const std::vector<Case>& cases, Implementation& implementation) {
  const Operator& op = cases.front().op();
  const Limited limited(implementation, op, {});
  std::vector<Case> moved;
  for (const Variant& variant : variants_of(implementation, op, {})) {
    for (const Case& c : cases) add_new(moved, inside(c, {}, limited.limits(variant.name)));
  }
  return moved.empty() ? cases : moved;
}

// Runs each case cotangent by cotangent, and adds its operator to the plan.
void take_apart(const Arguments& arguments, Implementation& implementation, const std::vector<Case>& cases,
                RunPlan& plan, Report& report) {
  describe_implementation(implementation, report);
  for (const Operator* op : operators()) {
    const bool implied =
        cases.empty() && op->has_backward && contains(implementation.info().variants, op->name, &Variant::op);
    const std::vector<Case> own = implied ? gradient_cases(*op) : cases_of(*op, cases);
    if (own.empty()) continue;
    plan.operators.push_back(op);
    report.operators.push_back(op->name);
    if (interrupted()) continue;
    GradientReport found =
        gradcheck(implementation, *op, arguments.has(kCase) ? own : fitted(own, implementation), plan.check);
    for (CaseReport& c : found.cases) {
      Words words = arguments.repeat(kKernelFlags, {"fla-verify", "gradcheck"});
      words.insert(words.end(), {"--case", c.name});
      if (is_failure(c.status)) c.replay = shell_command(words);
      report.add(std::move(c));
    }
    report.tables.push_back(std::move(found.table));
    if (!cases_of(*op, given_cases(arguments)).empty()) append(report.unverified, found.unjudged);
  }
}

int run_gradcheck(const Arguments& arguments) {
  const std::vector<Case> cases = asked_cases(arguments);
  WorkerSettings worker = worker_settings(arguments, {});
  for (const Case& c : cases) worker.operators.push_back(c.op().name);
  const Output output(arguments);
  output.check();

  RunPlan plan{.check = {.precision = given_precision(arguments)},
               .triage = {.replay_flags = arguments.repeat(kKernelFlags), .interrupted = interrupted},
               .on_case = std::bind_front(&Progress::judged, std::make_shared<Progress>())};
  Report report = start_report("gradcheck");
  catch_interrupts();
  take_apart(arguments, *open_implementation(arguments.text(kImpl), worker), cases, plan, report);

  // Most faults need a particular shape, layout or regime, which the few cases above lack.
  if (!arguments.has(kCase) && !plan.operators.empty() && !interrupted()) {
    Report suite = run_check(opener_of(arguments.text(kImpl), worker), plan);
    suite.command = report.command;
    suite.tables = std::move(report.tables);
    for (CaseReport& c : report.cases) suite.add(std::move(c));
    report = std::move(suite);
  } else {
    report.selection = kGivenCases;
    state_scope(report);
  }
  if (report.unverified.empty()) require_gradients(plan.operators, report);
  if (interrupted()) report.incomplete = "interrupted";
  report.seconds = arguments.seconds();
  return output.emit(std::move(report));
}

const Command gradcheck_command(
    "gradcheck", 30, "Check gradients, input by input and output by output.",
    {{kOperators.with_help("Operators; by default all that the implementation has and that have a backward."),
      kCase.with_help("A case line to use in place of the built-in ones and the suite.")},
     kKernelFlags,
     output_flags()},
    run_gradcheck);

}  // namespace
}  // namespace fla_verify::cli
