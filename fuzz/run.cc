#include "fuzz/run.h"

#include <fmt/format.h>

#include <algorithm>

#include "fuzz/generators/stream.h"
#include "reference/tensor/error.h"
#include "verify/check/checker/configurations.h"
#include "verify/check/runner.h"
#include "verify/check/suite/scope.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr std::chrono::duration<double> kDefaultBudget(60), kLeastLargeTime(5);
constexpr double kLargeShare = 0.2;  // of a budget

// How near a passing case came to its limit.
double closeness(const Judged& judged) {
  double closest = -1;
  for (const CaseReport& report : judged.reports) {
    if (report.status == Status::pass) closest = std::max(closest, report.worst_ratio());
  }
  return closest;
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
      done.push_back(worker.check_or_refit(c, settings, runner.space()));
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

Report run_fuzz(const Opener& open, const FuzzPlan& given) {
  FuzzPlan plan = given;
  if (plan.check.autotune.empty()) plan.check.autotune = kSpread;
  const bool large = plan.large.count() > 0;
  Runner runner("fuzz", open, plan);
  if (plan.budget || !plan.cases) runner.set_budget(plan.budget.value_or(kDefaultBudget));
  Report& report = runner.report();
  report.selection = kRandomCases;
  report.settings["seed"] = std::to_string(plan.seed);
  if (plan.cases) report.settings["cases"] = std::to_string(*plan.cases);
  if (large) report.settings["large"] = fmt::format("{:g} s", plan.large.count());
  if (plan.shards > 1) report.settings["shard"] = fmt::format("{}/{}", plan.shard, plan.shards);

  const std::filesystem::path memory =
      plan.memory.empty() ? "" : memory_file(plan.memory, report.implementation);
  runner.replay_known();
  if (plan.shard == 0 && std::filesystem::exists(memory)) runner.replay_remembered(read_case_list(memory));

  std::vector<CaseStream> streams;
  const std::vector<const Operator*> operators = runner.runnable_operators();
  streams.reserve(operators.size());
  for (const Operator* op : operators)
    streams.emplace_back(*op, runner.space(), plan.seed, runner.limits_of(*op), large);

  // The streams' large cases are the same on every machine. Where time ends the run, sizes can follow time
  // too.
  if (const auto share = plan.budget.value_or(kDefaultBudget) * kLargeShare;
      !plan.cases && plan.shards == 1 && share >= kLeastLargeTime) {
    int64_t drawn = 0;
    runner.run_large(operators, std::min(plan.large, share), [&](const Operator& op) {
      return streams[std::ranges::find(operators, &op) - operators.begin()].values_for_series(drawn++);
    });
  }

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
