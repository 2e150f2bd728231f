#include "verify/gradcheck/gradcheck.h"

#include <algorithm>
#include <chrono>

#include "fuzz/run.h"
#include "tools/cli/command.h"
#include "tools/cli/kernel_flags.h"
#include "tools/cli/output.h"
#include "tools/cli/progress.h"
#include "verify/check/checker/limited.h"
#include "verify/check/suite/scope.h"
#include "verify/explain/diagnose/rerun.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

class Gradcheck : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("OP", operators_,
              "Operators; by default all that the implementation has and that have a backward.");
    kernel_.declare(flags);
    flags.add("--case", lines_, "A case line to use in place of the built-in ones and the suite.");
    output_.declare(flags);
  }

  int run() override {
    const auto start = std::chrono::steady_clock::now();
    const std::vector<Case> cases = asked_cases();
    WorkerSettings worker = kernel_.worker();
    for (const Case& c : cases) worker.operators.push_back(c.op().name);
    output_.check({.implementations = {kernel_.implementation()}});

    RunPlan plan{.check = {.precision = kernel_.precision()},
                 .triage = {.replay_flags = kernel_.arguments(), .interrupted = interrupted},
                 .on_case = Progress()};
    Report report = start_report("gradcheck");
    catch_interrupts();
    take_apart(*open_implementation(kernel_.implementation(), worker), cases, plan, report);

    // Most faults need a particular shape, layout or regime, which the few cases above lack.
    if (lines_.empty() && !plan.operators.empty() && !interrupted()) {
      Report suite = run_check(opener_of(kernel_.implementation(), worker), plan);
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
    report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return output_.emit(std::move(report));
  }

 private:
  // The suite passes a kernel that declares that it has no backward. This command must not.
  static void require_gradients(const std::vector<const Operator*>& checked, Report& report) {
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

  bool is_given(const Operator& op) const {
    return std::ranges::any_of(lines_,
                               [&](const std::string& line) { return &Case::parse(line).op() == &op; });
  }

  // A named operator gets the built-in cases unless a --case is for it.
  std::vector<Case> asked_cases() const {
    std::vector<Case> cases;
    cases.reserve(lines_.size());
    for (const std::string& line : lines_) cases.push_back(Case::parse(line));
    for (const std::string& name : operators_) {
      const Operator& op = find_operator(name);
      if (std::ranges::any_of(cases, [&](const Case& c) { return &c.op() == &op; })) continue;
      std::ranges::copy(gradient_cases(op), std::back_inserter(cases));
    }
    for (const Case& c : cases) require_backward(c);
    return cases;
  }

  static std::vector<Case> supported_cases(const ImplementationInfo& info) {
    std::vector<Case> cases;
    for (const Operator* op : operators()) {
      if (!op->has_backward || std::ranges::count(info.variants, op->name, &Variant::op) == 0) continue;
      std::ranges::copy(gradient_cases(*op), std::back_inserter(cases));
    }
    return cases;
  }

  // The built-in cases, moved inside the limits of each variant.
  static std::vector<Case> fitted(const std::vector<Case>& cases, Implementation& implementation) {
    const Operator& op = cases.front().op();
    const Limited limited(implementation, op, {});
    std::vector<Case> moved;
    for (const Variant& variant : variants_of(implementation, op, {})) {
      for (const Case& c : cases) {
        const Case nearest = inside(c, {}, limited.limits(variant.name));
        if (std::ranges::count(moved, nearest) == 0) moved.push_back(nearest);
      }
    }
    return moved.empty() ? cases : moved;
  }

  // Runs each case cotangent by cotangent, and adds its operator to the plan.
  void take_apart(Implementation& implementation, std::vector<Case> cases, RunPlan& plan,
                  Report& report) const {
    if (cases.empty()) cases = supported_cases(implementation.info());
    describe_implementation(implementation, report);
    for (const Operator* op : operators()) {
      std::vector<Case> own;
      std::ranges::copy_if(cases, std::back_inserter(own), [&](const Case& c) { return &c.op() == op; });
      if (own.empty()) continue;
      plan.operators.push_back(op);
      report.operators.push_back(op->name);
      if (interrupted()) continue;
      GradientReport found =
          gradcheck(implementation, *op, lines_.empty() ? fitted(own, implementation) : own, plan.check);
      for (CaseReport& c : found.cases) {
        if (is_failure(c.status)) c.replay = replay_of(c);
        report.add(std::move(c));
      }
      report.tables.push_back(std::move(found.table));
      if (is_given(*op)) std::ranges::move(found.unjudged, std::back_inserter(report.unverified));
    }
  }

  std::string replay_of(const CaseReport& c) const {
    std::vector<std::string> words{"fla-verify", "gradcheck"};
    std::ranges::copy(kernel_.arguments(), std::back_inserter(words));
    words.insert(words.end(), {"--case", c.name});
    return shell_command(words);
  }

  std::vector<std::string> operators_, lines_;
  KernelFlags kernel_;
  Output output_;
};

const Registration<Gradcheck> registration("gradcheck", 30,
                                           "Check gradients, input by input and output by output.");

}  // namespace
}  // namespace fla_verify::cli
