#include "fuzz/selftest/selftest.h"

#include <fmt/format.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <mutex>

#include "fuzz/selftest/trials.h"
#include "verify/execute/implementation.h"
#include "verify/execute/installation.h"

namespace fla_verify {
namespace {

using selftest::ControlTrial;
using selftest::FrontTrial;
using selftest::MutantTrial;
using Task = std::function<void()>;

constexpr int64_t kCasesPerShard = 250;

std::string mutant_implementation(const std::string& kind) { return "mutant:" + kind; }

std::string control_implementation(const std::string& name) {
  if (name == "fp32") return installed_library("libfla_verify_controls.so");
  if (name == "unmutated") return installed_library("libfla_verify_unmutated.so");
  return name;
}

// The planned operators that the implementation has. If it cannot run here, the report says why.
std::vector<const Operator*> operators_of(const std::string& implementation, const SelftestPlan& plan,
                                          Report& report) {
  std::vector<const Operator*> found = plan.operators.empty() ? operators() : plan.operators;
  try {
    const std::vector<Variant> variants = open_implementation(implementation)->info().variants;
    std::erase_if(
        found, [&](const Operator* op) { return std::ranges::count(variants, op->name, &Variant::op) == 0; });
  } catch (const Unavailable& error) {
    report.notes.push_back(fmt::format("Not tried: {}", error.what()));
    report.incomplete = implementation + " cannot run here";
    found.clear();
  }
  return found;
}

void add_tasks(const SelftestPlan& plan, MutantTrial& trial, std::vector<Task>& tasks) {
  const std::string implementation = mutant_implementation(trial.kind);
  trial.by_seed.resize(plan.seeds);
  tasks.emplace_back([&plan, &trial, implementation] {
    trial.usual_test_fails = selftest::fails_usual_test(implementation, *trial.op);
    if (plan.run_suite) trial.by_suite = selftest::search_suite(plan, implementation, *trial.op);
  });
  for (int64_t s = 0; s < plan.seeds; ++s) {
    tasks.emplace_back([&plan, &trial, implementation, s] {
      trial.by_seed[s] = selftest::search_fuzz(plan, implementation, *trial.op, plan.first_seed + s);
    });
  }
}

void add_tasks(const SelftestPlan& plan, ControlTrial& trial, std::vector<Task>& tasks) {
  const int64_t shards = (plan.control_cases + kCasesPerShard - 1) / kCasesPerShard;
  trial.parts.resize(plan.seeds * shards);
  for (int64_t part = 0; part < std::ssize(trial.parts); ++part) {
    tasks.emplace_back([&plan, &trial, part, shards] {
      trial.parts[part] = selftest::count_alarms(plan, control_implementation(trial.name), *trial.op,
                                                 plan.first_seed + part / shards, part % shards, shards);
    });
  }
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

std::vector<std::string> control_names() { return {"cpu", "fp32", "unmutated"}; }

Report run_selftest(const SelftestPlan& plan) {
  const auto start = std::chrono::steady_clock::now();
  Report report = start_report("selftest");
  report.settings["seed"] = std::to_string(plan.first_seed);
  report.settings["seeds"] = std::to_string(plan.seeds);

  std::vector<MutantTrial> mutants;
  std::vector<FrontTrial> fronts;
  std::vector<ControlTrial> controls;
  for (const std::string& kind : plan.kinds) {
    for (const Operator* op : operators_of(mutant_implementation(kind), plan, report)) {
      if (plan.bare) mutants.push_back({kind, op});
      if (!plan.fronts || op->name != selftest::kFrontOperator || kind.starts_with("cuda-")) continue;
      for (const selftest::Front& front : selftest::fronts()) fronts.push_back({kind, &front});
    }
  }
  for (const std::string& name : plan.controls) {
    for (const Operator* op : operators_of(control_implementation(name), plan, report))
      controls.push_back({name, op});
  }

  std::vector<Task> tasks;
  tasks.reserve(fronts.size());
  for (FrontTrial& trial : fronts)
    tasks.emplace_back(
        [&] { selftest::search_behind_front(plan, mutant_implementation(trial.kind), trial); });
  for (MutantTrial& trial : mutants) add_tasks(plan, trial, tasks);
  for (ControlTrial& trial : controls) add_tasks(plan, trial, tasks);
  run_tasks(tasks, plan);

  if (plan.interrupted()) report.incomplete = "interrupted";
  selftest::present(plan, mutants, fronts, controls, report);
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return report;
}

}  // namespace fla_verify
