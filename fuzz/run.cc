#include "fuzz/run.h"

#include <fmt/format.h>

#include <algorithm>

#include "fuzz/generators/stream.h"
#include "reference/tensor/error.h"
#include "verify/check/runner.h"
#include "verify/check/suite/scope.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr std::chrono::seconds kDefaultBudget(60);

// How near a passing case came to its limit.
double closeness(const Judged& judged) {
  double closest = -1;
  for (const CaseReport& report : judged.reports) {
    if (report.status == Status::pass) closest = std::max(closest, report.worst_ratio());
  }
  return closest;
}

// A case that every variant declines gives its place to the nearest one that one of them takes.
Judged check_or_refit(Worker& worker, const Case& c, const CheckSettings& settings, const Space& space) {
  Judged judged = worker.check(c, settings);
  const auto declined = [](const CaseReport& r) {
    return r.status == Status::skipped && !r.refusals.empty() && r.refusals.front().taken.empty();
  };
  if (!std::ranges::all_of(judged.reports, declined)) return judged;
  for (const CaseReport& report : judged.reports) {
    CheckSettings one = settings;
    one.variant = report.variant;
    const std::optional<Refit> refit = worker.refit(c, one, space);
    if (!refit) continue;
    Judged again = worker.check(refit->taken, settings);
    append(again.reports.front().refusals, refit->refusals);
    return again;
  }
  return judged;
}

Job batch_job(CaseStream& stream, int64_t batch, const FuzzPlan& plan, const Runner& runner) {
  return [&stream, batch, &plan, &runner, fresh = stream.fresh_cases(batch)](Worker& worker) {
    std::vector<Judged> done;
    for (int64_t i = 0, index = batch * kBatchCases; i < kBatchCases; ++i, ++index) {
      // However short the budget, each operator gets a case.
      if (index == plan.cases || runner.stopped() || (runner.out_of_time() && index > 0)) break;
      const Case c = i < kFreshCases
                         ? fresh[i]
                         : stream.steered_case(std::ranges::max_element(done, {}, closeness)->judged, index);
      CheckSettings settings = plan.check;
      if (!settings.laws && settings.oracle) settings.laws = stream.laws_for(index);
      done.push_back(check_or_refit(worker, c, settings, runner.space()));
      for (CaseReport& report : done.back().reports) report.index = index;
      const bool failed = std::ranges::any_of(done.back().reports, is_failure, &CaseReport::status);
      if (failed && plan.stop_at_first && plan.known.empty()) break;  // the rest would not be reported
    }
    return done;
  };
}

void remember(const std::filesystem::path& file, Report& report) {
  std::vector<std::string> lines;
  for (const CaseReport& c : report.cases) {
    if (is_failure(c.status) && !c.duplicate && !c.known) lines.push_back(joined(c.replay_lines(), " ; "));
  }
  try {
    add_to_case_list(file, lines);
    if (!lines.empty())
      report.notes.push_back("The next run replays these failures first, from " + file.string());
  } catch (const InputError& error) {  // the report matters more
    report.notes.push_back("The failures could not be remembered: " + error.problem());
  }
}

}  // namespace

Report run_fuzz(const Opener& open, const FuzzPlan& plan) {
  Runner runner("fuzz", open, plan);
  if (plan.budget || !plan.cases) runner.set_budget(plan.budget.value_or(kDefaultBudget));
  Report& report = runner.report();
  report.selection = kRandomCases;
  report.settings["seed"] = std::to_string(plan.seed);
  if (plan.cases) report.settings["cases"] = std::to_string(*plan.cases);
  if (plan.shards > 1) report.settings["shard"] = fmt::format("{}/{}", plan.shard, plan.shards);

  const std::filesystem::path memory =
      plan.memory.empty() ? "" : memory_file(plan.memory, report.implementation);
  runner.replay_known();
  if (plan.shard == 0 && std::filesystem::exists(memory)) runner.replay_remembered(read_case_list(memory));

  std::vector<CaseStream> streams;
  for (const Operator* op : runner.runnable_operators())
    streams.emplace_back(*op, runner.space(), plan.seed, runner.limits_of(*op));

  // Operators take turns, a batch at a time, and shards take turns at each operator's batches.
  int64_t turn = 0;
  runner.run([&]() -> std::optional<Job> {
    while (!streams.empty()) {
      const int64_t batch = turn / std::ssize(streams), op = turn % std::ssize(streams);
      ++turn;
      if ((plan.cases && batch * kBatchCases >= *plan.cases) || (runner.out_of_time() && batch > 0)) break;
      if ((batch + op) % plan.shards == plan.shard) return batch_job(streams[op], batch, plan, runner);
    }
    return std::nullopt;
  });

  Report finished = runner.finish();
  if (!memory.empty()) remember(memory, finished);
  return finished;
}

}  // namespace fla_verify
