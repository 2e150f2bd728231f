#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "fuzz/selftest/trials.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify::selftest {
namespace {

bool caught(const Catch& search) { return search.failure.has_value(); }
bool caught_on_every_seed(const MutantTrial& trial) { return std::ranges::all_of(trial.by_seed, caught); }

// A search that ended early without a catch was interrupted, and shows nothing.
bool missed(const Catch& search, const SelftestPlan& plan) {
  return !caught(search) && search.cases >= plan.cases;
}

// What gave the fault away: a wrong tensor, a check or a law, or the way the worker ended.
std::string sign_of(const CaseReport& failure) {
  if (failure.status != Status::fail) return std::string(name_of(failure.status));
  if (const auto* wrong = find_in(failure.tensors, Status::fail, &TensorVerdict::status)) return wrong->name;
  return failure.findings.empty() ? "" : failure.findings.front().check;
}

std::string lines_of(const CaseReport& failure) {
  std::vector<std::string> lines = failure.replay_lines();
  for (std::string& line : lines) line.erase(0, std::min(line.size(), failure.op.size() + 1));
  return joined(lines, " ; ");
}

std::vector<std::string> row_of(const MutantTrial& trial, const SelftestPlan& plan) {
  const auto counts = mapped(trial.by_seed, [&](const Catch& search) {
    return caught(search) ? std::to_string(search.cases) : (missed(search, plan) ? "missed" : "-");
  });
  const Catch* first = first_where(trial.by_seed, caught);
  const bool tried_suite = plan.run_suite && !plan.interrupted();
  return {trial.kind,
          trial.op->name,
          trial.usual_test_fails.value_or(false) ? "catches" : (trial.usual_test_fails ? "misses" : "-"),
          caught(trial.by_suite) ? "catches" : (tried_suite ? "misses" : "-"),
          joined(counts, " "),
          first != nullptr ? sign_of(*first->failure) : "",
          first != nullptr ? lines_of(*first->failure) : ""};
}

CaseReport case_of(const MutantTrial& trial, const SelftestPlan& plan) {
  CaseReport c{.name = "mutant:" + trial.kind, .op = trial.op->name};
  c.status = caught_on_every_seed(trial) ? Status::pass : Status::skipped;
  c.message = c.status == Status::pass ? "" : "interrupted";
  if (caught(trial.by_seed[0])) c.shrunk = trial.by_seed[0].failure->shrunk;
  for (int64_t s = 0; s < plan.seeds && c.status != Status::fail; ++s) {
    if (!missed(trial.by_seed[s], plan)) continue;
    const std::string seed = std::to_string(plan.first_seed + s);
    c.status = Status::fail;
    c.message = fmt::format("{} was not caught in {} on seed {}", c.name, counted(plan.cases, "case"), seed);
    c.replay = shell_command({"fla-verify", "fuzz", c.op, "--impl", c.name, "--seed", seed, "--cases",
                              std::to_string(plan.cases), "--no-memory"});
  }
  return c;
}

}  // namespace

// A kind counts as caught if its mutants are on every operator that was tried.
std::string present_mutants(const SelftestPlan& plan, const std::vector<MutantTrial>& trials,
                            Report& report) {
  Table table{
      "Planted faults",
      "fuzz: the cases that it took to catch the fault, on each seed.",
      {"kind", "operator", "usual test", "check", "fuzz", "shown by", plan.shrink ? "shrunk case" : "case"}};
  for (const MutantTrial& trial : trials) {
    table.rows.push_back(row_of(trial, plan));
    report.add(case_of(trial, plan));
  }
  report.tables.push_back(std::move(table));

  const auto count_kinds = [&](auto holds) {
    std::map<std::string, bool> kinds;
    for (const MutantTrial& trial : trials) kinds.try_emplace(trial.kind, true).first->second &= holds(trial);
    return std::ranges::count_if(kinds, [](const auto& kind) { return kind.second; });
  };
  const int64_t by_suite = count_kinds([](const MutantTrial& trial) { return caught(trial.by_suite); });
  return fmt::format(
      "fuzz caught {} of {}{}, the usual test {}", count_kinds(caught_on_every_seed),
      counted(count_kinds([](const MutantTrial&) { return true; }), "kind"),
      plan.run_suite ? fmt::format(", check {}", by_suite) : "",
      count_kinds([](const MutantTrial& trial) { return trial.usual_test_fails.value_or(false); }));
}

// One row for each kind, whose trials follow each other in the order of the fronts.
std::string present_fronts(const SelftestPlan& plan, const std::vector<MutantTrial>& trials, Report& report) {
  Table table{
      "Planted faults behind narrow fronts",
      "Which command caught the fault, and for fuzz at which case; or what it needs that the front lacks.",
      {"kind"}};
  for (const Front& front : fronts()) table.columns.push_back(front.name);
  int64_t possible = 0, by_suite = 0, by_fuzz = 0;
  for (const MutantTrial& trial : trials) {
    if (trial.front == fronts().data()) table.rows.push_back({trial.kind});
    std::string& cell = table.rows.back().emplace_back("-");
    if (const std::string_view need = trial.front->hides(trial.kind); !need.empty()) {
      cell = fmt::format("needs {}", need);
      continue;
    }
    CaseReport c{.name = fmt::format("mutant:{} behind {}", trial.kind, trial.front->name),
                 .op = kFrontOperator};
    if (caught(trial.by_suite) || caught(trial.by_seed[0])) {
      cell = caught(trial.by_suite) ? "check" : fmt::format("fuzz {}", trial.by_seed[0].cases);
      c.status = Status::pass;
    } else if (missed(trial.by_seed[0], plan)) {
      cell = "missed";
      c.status = Status::fail;
      c.message = fmt::format("{} was not caught in {}", c.name, counted(plan.cases, "case"));
    }
    ++possible;
    by_suite += caught(trial.by_suite);
    by_fuzz += caught(trial.by_seed[0]);
    report.add(std::move(c));
  }
  report.tables.push_back(std::move(table));
  return fmt::format("behind narrow fronts, check caught {} and fuzz {} more of the {} that can show",
                     by_suite, by_fuzz, counted(possible, "fault"));
}

std::string present_controls(const std::vector<ControlTrial>& trials, Report& report) {
  Table table{"Correct implementations",
              "Error / limit is the closest that a passing result came to failing, which it does above 1.",
              {"control", "operator", "cases", "false alarms", "inconclusive", "skipped", "error / limit"}};
  int64_t alarms = 0, cases = 0, inconclusive = 0;
  for (const ControlTrial& trial : trials) {
    Tally sum;
    for (const Tally& part : trial.parts) {
      sum.passed += part.passed;
      sum.inconclusive += part.inconclusive;
      sum.skipped += part.skipped;
      append(sum.alarms, part.alarms);
      sum.worst_ratio = std::max(sum.worst_ratio, part.worst_ratio);
    }
    const int64_t judged = sum.passed + sum.inconclusive + std::ssize(sum.alarms);
    table.rows.push_back({trial.name, trial.op->name, with_commas(judged),
                          with_commas(std::ssize(sum.alarms)), with_commas(sum.inconclusive),
                          with_commas(sum.skipped), format_ratio(sum.worst_ratio)});
    for (const CaseReport& alarm : sum.alarms) report.add(alarm);
    const Status status = sum.passed > 0 ? Status::pass : Status::inconclusive;
    if (sum.alarms.empty())
      report.add({.name = "control " + trial.name, .op = trial.op->name, .status = status});
    alarms += std::ssize(sum.alarms);
    cases += judged;
    inconclusive += sum.inconclusive;
  }
  report.tables.push_back(std::move(table));
  return fmt::format("{} in {}, of which {} inconclusive", counted(alarms, "false alarm"),
                     counted(cases, "case"), with_commas(inconclusive));
}

}  // namespace fla_verify::selftest
