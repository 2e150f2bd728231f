#include "verify/check/run.h"

#include <algorithm>
#include <set>

#include "verify/cases/distinct.h"
#include "verify/cases/keys.h"
#include "verify/check/checker/configurations.h"
#include "verify/check/checker/prepared.h"
#include "verify/check/runner.h"
#include "verify/check/suite/scope.h"
#include "verify/check/suite/suite.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr std::chrono::duration<double> kSuiteTriage(55);

std::vector<Job> jobs_for(const std::vector<Case>& cases, const Runner& runner,
                          const CheckSettings& settings) {
  return mapped(cases, [&](const Case& c) -> Job {
    return [&, c](Worker& worker) {
      return runner.stopped() ? std::vector<Judged>() : std::vector{worker.check(c, settings)};
    };
  });
}

// What a kernel that compiles for each shape is likely to compile anew for.
std::string compiled_shape(const Case& c) {
  std::string shape = c.op().name + (c.packed() ? " packed" : "");
  for (const CaseKey& key : case_keys(c.op())) {
    const bool is_size = key.kind == CaseKey::Kind::size || is_head_axis(key.name);
    if (is_size || key.kind == CaseKey::Kind::type) shape += " " + c.text(key.name);
  }
  return shape;
}

// So that the workers start on different shapes, and not by waiting for one.
std::vector<Case> new_shapes_first(const std::vector<Case>& cases) {
  std::set<std::string> seen;
  std::vector<Case> first, later;
  for (const Case& c : cases) (seen.insert(compiled_shape(c)).second ? first : later).push_back(c);
  append(first, later);
  return first;
}

}  // namespace

Report run_check(const Opener& open, const RunPlan& given, const std::vector<Case>& cases) {
  RunPlan plan = given;
  if (!cases.empty()) plan.space.longest = 0;
  if (cases.empty() && plan.check.autotune.empty()) plan.check.autotune = kSpread;
  if (cases.empty()) plan.triage.time_if_compiling = std::min(plan.triage.time_if_compiling, kSuiteTriage);
  for (const Case& c : cases) add_new(plan.operators, &c.op());
  std::shared_ptr<HeadStart> head_start;
  if (!cases.empty())
    head_start = std::make_shared<HeadStart>(pinned_as_written(cases.front(), plan.space), plan.check);
  Runner runner("check", open, plan);
  Report& report = runner.report();
  report.selection = cases.empty() ? kSuiteCases : kGivenCases;
  std::vector<Case> all = mapped(cases, [&](const Case& c) { return pinned_as_written(c, runner.space()); });
  runner.replay_known();
  const size_t first = report.cases.size();
  if (!cases.empty()) {
    runner.run_in_order(all, std::move(head_start));
    report.unverified = unjudged_given_cases(std::span(report.cases).subspan(first));
    return runner.finish();
  }

  std::set<std::string> seen;
  const std::vector<const Operator*> operators = runner.runnable_operators();
  for (const Operator* op : operators) {
    for (const Limits& limits : runner.limits_of(*op)) {
      for (const Case& c : suite(*op, runner.space(), limits)) {
        const Case judged = runner.space().model.empty() ? c : with_copies(c);  // a model has many heads
        if (seen.insert(judged.line()).second) all.push_back(judged);
      }
    }
  }
  if (runner.space().few_shapes) all = new_shapes_first(all);
  const auto plain = [](const Operator& op) { return Case(op); };
  runner.run_large(operators, plan.large, plain, jobs_for(all, runner, plan.check));
  runner.run(jobs_for(runner.refit_declined(first), runner, plan.check));
  return runner.finish();
}

Opener opener_of(const std::string& implementation, const WorkerSettings& settings) {
  return [implementation, settings](int index, int threads) -> std::shared_ptr<Implementation> {
    WorkerSettings own = settings;
    own.index = index;
    own.threads = threads;
    return open_implementation(implementation, own);
  };
}

}  // namespace fla_verify
