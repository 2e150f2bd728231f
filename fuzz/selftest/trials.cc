#include "fuzz/selftest/trials.h"

#include <algorithm>

#include "fuzz/run.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/judge/tolerance/envelope.h"

namespace fla_verify::selftest {
namespace {

constexpr double kUsualOutputLimit = 0.005, kUsualGradientLimit = 0.02;
constexpr std::chrono::seconds kTimeToShrink(30);

// Whole chunks, equal sizes and head counts, default options, no initial state, and gates near -0.5.
Case usual_case(const Operator& op) {
  Case c(op);
  set_heads(c.set("T", 256), 2, 1);
  int64_t size = 64;
  for (const AxisSpec& axis : op.sizes) size = std::min(size, axis.largest);
  for (const AxisSpec& axis : op.sizes) {
    if (axis.option.empty()) c.set(axis.name, size);
  }
  if (find_key(op, "gate") != nullptr) c.set("gate", "sigmoid");
  if (const InputSpec* state = op.find_input(Role::state)) c.set_present(state->name, false);
  return c;
}

FuzzPlan plan_for(const SelftestPlan& plan, const std::string& implementation, const Operator& op,
                  bool shrink) {
  FuzzPlan run;
  run.operators = {&op};
  run.triage = {shrink, kTimeToShrink, {"--impl", implementation}, plan.interrupted};
  run.jobs = 1;
  return run;
}

Opener on_one_thread(const std::string& implementation) {
  return [open = opener_of(implementation)](int index, int /*threads*/) { return open(index, 1); };
}

Catch first_failure(const Report& report) {
  const auto found = std::ranges::find_if(report.cases, is_failure, &CaseReport::status);
  if (found == report.cases.end()) return {std::nullopt, std::ssize(report.cases)};
  return {*found, found - report.cases.begin() + 1};
}

}  // namespace

void Tally::add(const Tally& other) {
  passed += other.passed;
  inconclusive += other.inconclusive;
  skipped += other.skipped;
  alarms.insert(alarms.end(), other.alarms.begin(), other.alarms.end());
  worst_ratio = std::max(worst_ratio, other.worst_ratio);
}

bool fails_usual_test(const std::string& implementation, const Operator& op) {
  const Call call = build_call(usual_case(op));
  const Run run = on_one_thread(implementation)(0, 1)->run(call, {.fill = Fill::zero});
  if (run.outcome != Run::Outcome::ok) return run.outcome != Run::Outcome::unsupported;
  return std::ranges::any_of(judge(call, {run.results, run.precision}), [&](const TensorVerdict& verdict) {
    const double limit = op.find_output(verdict.name) != nullptr ? kUsualOutputLimit : kUsualGradientLimit;
    return verdict.test == "finite" || !(verdict.relative_error <= limit);
  });
}

Catch search_suite(const SelftestPlan& plan, const std::string& implementation, const Operator& op) {
  FuzzPlan run = plan_for(plan, implementation, op, false);
  run.stop_at_first = true;
  return first_failure(run_check(on_one_thread(implementation), run));
}

Catch search_fuzz(const SelftestPlan& plan, const std::string& implementation, const Operator& op,
                  uint64_t seed) {
  FuzzPlan run = plan_for(plan, implementation, op, plan.shrink && seed == plan.first_seed);
  run.stop_at_first = true;
  run.seed = seed;
  run.cases = plan.cases;
  return first_failure(run_fuzz(on_one_thread(implementation), run));
}

void search_behind_front(const SelftestPlan& plan, const std::string& implementation, FrontTrial& trial) {
  if (!hidden_by(*trial.front, trial.kind).empty()) return;
  FuzzPlan run = plan_for(plan, implementation, find_operator(kFrontOperator), false);
  run.stop_at_first = true;
  run.seed = plan.first_seed;
  run.cases = plan.cases;
  const Opener open = behind(*trial.front, on_one_thread(implementation), run);
  if (plan.run_suite) trial.by_suite = first_failure(run_check(open, run));
  if (!trial.by_suite.failure) trial.by_fuzz = first_failure(run_fuzz(open, run));
}

Tally count_alarms(const SelftestPlan& plan, const std::string& implementation, const Operator& op,
                   uint64_t seed, int64_t shard, int64_t shards) {
  FuzzPlan run = plan_for(plan, implementation, op, plan.shrink);
  run.space.extreme = true;
  run.seed = seed;
  run.cases = plan.control_cases;
  run.shard = shard;
  run.shards = shards;
  Tally tally;
  for (const CaseReport& c : run_fuzz(on_one_thread(implementation), run).cases) {
    if (is_failure(c.status)) tally.alarms.push_back(c);
    tally.passed += c.status == Status::pass;
    tally.inconclusive += c.status == Status::inconclusive;
    tally.skipped += c.status == Status::skipped;
    const TensorVerdict* worst = c.worst_tensor();
    if (c.status == Status::pass && worst != nullptr) {
      tally.worst_ratio = std::max(tally.worst_ratio, worst->ratio.value_or(0));
    }
  }
  return tally;
}

}  // namespace fla_verify::selftest
