#include "fuzz/selftest/selftest.h"

#include <fmt/format.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <mutex>

#include "fuzz/run.h"
#include "fuzz/selftest/trials.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/execute/implementation.h"
#include "verify/execute/installation.h"
#include "verify/judge/tolerance/envelope.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using namespace selftest;
using Task = std::function<void()>;

constexpr int64_t kCasesPerShard = 250;
constexpr double kUsualOutputLimit = 0.005, kUsualGradientLimit = 0.02;
constexpr std::chrono::seconds kTimeToShrink(30);

std::string control_implementation(const std::string& name) {
  if (name == "fp32") return installed_library("libfla_verify_controls.so");
  if (name == "unmutated") return installed_library("libfla_verify_unmutated.so");
  return name;
}

// The planned operators that the implementation has. If it cannot run here, the report says why.
std::vector<const Operator*> operators_of(const std::string& implementation, const SelftestPlan& plan,
                                          Report& report) {
  std::vector<Variant> variants;
  try {
    variants = open_implementation(implementation)->info().variants;
  } catch (const Unavailable& error) {
    report.notes.push_back(fmt::format("Not tried: {}", error.what()));
    report.incomplete = implementation + " cannot run here";
  }
  return filtered(plan.operators.empty() ? operators() : plan.operators,
                  [&](const Operator* op) { return contains(variants, op->name, &Variant::op); });
}

// Whole chunks, equal sizes and head counts, default options, no initial state, and gates near -0.5.
Case usual_case(const Operator& op) {
  Case c(op);
  set_heads(c.set("T", 256), 2, 1);
  int64_t size = 64;
  for (const AxisSpec& axis : op.sizes) size = std::min(size, axis.largest);
  for (const AxisSpec& axis : size_axes(op)) c.set(axis.name, size);
  if (find_key(op, "gate") != nullptr) c.set("gate", "sigmoid");
  if (const InputSpec* state = op.find_input(Role::state)) c.set_present(state->name, false);
  return c;
}

FuzzPlan plan_for(const SelftestPlan& plan, const std::string& implementation, const Operator* op,
                  bool shrink) {
  return {{.operators = {op},
           .triage = {shrink, kTimeToShrink, {"--impl", implementation}, plan.interrupted},
           .jobs = 1}};
}

Opener on_one_thread(const std::string& implementation) {
  return [open = opener_of(implementation)](int index, int /*threads*/) { return open(index, 1); };
}

// `fuzz` as a user runs it or, without a seed, `check`.
Catch search(const SelftestPlan& plan, const MutantTrial& trial, std::optional<uint64_t> seed) {
  const std::string implementation = "mutant:" + trial.kind;
  FuzzPlan run = plan_for(plan, implementation, trial.op,
                          plan.shrink && seed == plan.first_seed && trial.front == nullptr);
  run.stop_at_first = true;
  run.seed = seed.value_or(0);
  run.cases = plan.cases;
  Opener open = on_one_thread(implementation);
  if (trial.front != nullptr) open = trial.front->cover(open, run);
  const std::vector<CaseReport> cases = (seed ? run_fuzz(open, run) : run_check(open, run)).cases;
  const CaseReport* found = first_where(cases, is_failure, &CaseReport::status);
  return found == nullptr ? Catch{{}, std::ssize(cases)} : Catch{*found, found - cases.data() + 1};
}

Tally count_alarms(const SelftestPlan& plan, const ControlTrial& trial, int64_t part) {
  const std::string implementation = control_implementation(trial.name);
  FuzzPlan run = plan_for(plan, implementation, trial.op, plan.shrink);
  run.space.extreme = true;
  run.cases = plan.control_cases;
  run.shards = std::ssize(trial.parts) / plan.seeds;
  run.shard = part % run.shards;
  run.seed = plan.first_seed + part / run.shards;
  Tally tally;
  for (const CaseReport& c : run_fuzz(on_one_thread(implementation), run).cases) {
    if (is_failure(c.status)) tally.alarms.push_back(c);
    tally.passed += c.status == Status::pass;
    tally.inconclusive += c.status == Status::inconclusive;
    tally.skipped += c.status == Status::skipped;
    if (c.status == Status::pass) tally.worst_ratio = std::max(tally.worst_ratio, c.worst_ratio());
  }
  return tally;
}

// Each task is single-threaded, and has a worker process of its own.
void run_tasks(const std::vector<Task>& tasks, const SelftestPlan& plan) {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  int64_t done = 0;
  const auto work = [&] {
    omp_set_num_threads(1);
    for (size_t i = next++; i < tasks.size() && !plan.interrupted(); i = next++) {
      tasks[i]();
      const std::lock_guard lock(mutex);
      plan.on_progress(++done, std::ssize(tasks));
    }
  };
  const size_t jobs = plan.jobs > 0 ? plan.jobs : omp_get_num_procs();
  std::vector<std::future<void>> threads(std::min(jobs, tasks.size()));
  for (std::future<void>& thread : threads) thread = std::async(std::launch::async, work);
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace

bool selftest::fails_usual_test(const std::string& implementation, const Operator& op) {
  const Call call = build_call(usual_case(op));
  const Run run = on_one_thread(implementation)(0, 1)->run(call, {.fill = Fill::zero});
  if (run.outcome != Run::Outcome::ok) return run.outcome != Run::Outcome::unsupported;
  return std::ranges::any_of(judge(call, {run.results, run.precision}), [&](const TensorVerdict& verdict) {
    const double limit = op.find_output(verdict.name) != nullptr ? kUsualOutputLimit : kUsualGradientLimit;
    return verdict.test == "finite" || !(verdict.relative_error <= limit);
  });
}

std::vector<std::string> control_names() { return {"cpu", "fp32", "unmutated"}; }

Report run_selftest(const SelftestPlan& plan) {
  const auto start = std::chrono::steady_clock::now();
  Report report = start_report("selftest");
  report.settings["seed"] = std::to_string(plan.first_seed);
  report.settings["seeds"] = std::to_string(plan.seeds);

  std::vector<MutantTrial> mutants, covered;
  std::vector<ControlTrial> controls;
  for (const std::string& kind : plan.kinds) {
    for (const Operator* op : operators_of("mutant:" + kind, plan, report)) {
      if (plan.bare) mutants.push_back({kind, op, std::vector<Catch>(plan.seeds)});
      if (!plan.fronts || op->name != kFrontOperator || kind.starts_with("cuda-")) continue;
      for (const Front& front : fronts()) covered.push_back({kind, op, std::vector<Catch>(1), &front});
    }
  }
  const int64_t shards = (plan.control_cases + kCasesPerShard - 1) / kCasesPerShard;
  for (const std::string& name : plan.controls) {
    for (const Operator* op : operators_of(control_implementation(name), plan, report))
      controls.push_back({name, op, std::vector<Tally>(plan.seeds * shards)});
  }

  std::vector<Task> tasks = mapped(covered, [&](MutantTrial& trial) -> Task {
    return [&plan, &trial] {
      if (!trial.front->hides(trial.kind).empty()) return;
      if (plan.run_suite) trial.by_suite = search(plan, trial, std::nullopt);
      if (!trial.by_suite.failure) trial.by_seed[0] = search(plan, trial, plan.first_seed);
    };
  });
  for (MutantTrial& trial : mutants) {
    tasks.emplace_back([&] {
      trial.usual_test_fails = fails_usual_test("mutant:" + trial.kind, *trial.op);
      if (plan.run_suite) trial.by_suite = search(plan, trial, std::nullopt);
    });
    for (int64_t s = 0; s < plan.seeds; ++s)
      tasks.emplace_back([&, s] { trial.by_seed[s] = search(plan, trial, plan.first_seed + s); });
  }
  for (ControlTrial& trial : controls) {
    for (int64_t part = 0; part < plan.seeds * shards; ++part)
      tasks.emplace_back([&, part] { trial.parts[part] = count_alarms(plan, trial, part); });
  }
  run_tasks(tasks, plan);

  if (plan.interrupted()) report.incomplete = "interrupted";
  std::vector<std::string> clauses;
  if (!mutants.empty()) clauses.push_back(present_mutants(plan, mutants, report));
  if (!covered.empty()) clauses.push_back(present_fronts(plan, covered, report));
  if (!controls.empty()) clauses.push_back(present_controls(controls, report));
  if (clauses.empty()) clauses.emplace_back("no mutant or control that was asked for ran on these operators");
  if (!report.incomplete.empty()) clauses.push_back("the run is incomplete: " + report.incomplete);
  report.headline = joined(clauses, "; ");
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return report;
}

}  // namespace fla_verify
