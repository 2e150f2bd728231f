#include "fuzz/scenarios/scenarios.h"

#include <fmt/format.h>
#include <rapidcheck/seq/Transform.h>
#include <rapidcheck/shrinkable/Create.h>
#include <rapidcheck/shrinkable/Operations.h>

#include <chrono>

#include "fuzz/scenarios/engine.h"
#include "fuzz/scenarios/machine.h"
#include "reference/core/serving.h"
#include "reference/tensor/error.h"
#include "verify/cases/keys.h"
#include "verify/execute/outcome.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

using namespace scenarios;
using Kind = Step::Kind;
using Clock = std::chrono::steady_clock;
using Names = std::vector<std::string>;

constexpr std::chrono::seconds kTimeToShrinkSteps(60);

bool carries_state(const Operator* op) {
  const auto resumes = [](const OutputSpec& output) { return !output.resumes.empty(); };
  return op->has_axis("B") && op->has_axis("T") && std::ranges::count_if(op->outputs, resumes) == 1;
}

std::vector<const Operator*> operators_of(const ScenarioPlan& plan) {
  const auto lacking = [&](const Operator* op) {
    return first_where(plan.servers, [&](const Server& server) { return server.variants(*op).empty(); });
  };
  for (const Operator* op : plan.operators) {
    if (!carries_state(op)) {
      throw InputError(op->name + " has no scenarios.",
                       "they need batches of tokens, and one state from call to call.",
                       "use `check` or `fuzz` for it.");
    }
    if (const Server* server = lacking(op)) {
      throw InputError(fmt::format("{} has no kernel for {}.", server->implementation->info().name, op->name),
                       fmt::format("it is to serve the {} steps.", server->role),
                       "name an operator that it has.");
    }
  }
  if (!plan.operators.empty()) return plan.operators;
  return filtered(operators(),
                  [&](const Operator* op) { return carries_state(op) && lacking(op) == nullptr; });
}

void check_fixed_keys(const Space& space, const Operator& op) {
  for (const auto& [key, value] : space.fixed) {
    if (find_key(op, key) == nullptr) throw unknown_key(op, key);
    if (!contains(Names{"B", "T", "lengths", "copies", "seed"}, key)) continue;
    throw InputError(fmt::format("--set fixes {}.", key), "the scheduler chooses it for each call.",
                     "leave it out; --limit says what a kernel takes.");
  }
  with_fixed_keys(Case(op), space);
}

class Scenarios {
 public:
  Scenarios(const ScenarioPlan& plan, const Operator& op, Report& report)
      : plan_(plan), op_(op), report_(report) {
    const Server& server = plan.servers.back();
    for (const Kind kind : {Kind::draft, Kind::tree}) {
      const auto has_form = [&](const Variant& variant) {
        return !forms_of({kind, {{0, 2, 1}}}, op, server, variant, plan.space, 0).empty();
      };
      if (std::ranges::any_of(server.variants(op), has_form)) kinds_.push_back(kind);
    }
  }

  void run() {
    for (int64_t i = 0; i < (plan_.steps ? 1 : plan_.count) && !plan_.triage.interrupted(); ++i) {
      const uint64_t seed = plan_.seed + i;
      const rc::Shrinkable<Steps> drawn =
          plan_.steps ? rc::shrinkable::just(*plan_.steps) : draw_steps(seed, kinds_);
      CaseReport found = play(drawn.value(), op_, plan_.servers, plan_.space, seed, passed_);
      const bool failed = is_failure(found.status);
      if (failed && plan_.on_judged) plan_.on_judged(found);
      if (failed) examine(drawn, seed, found);
      if (!failed && found.status != Status::pass) unfinished_.push_back(found.message);
      report_.add(std::move(found));
      if (plan_.on_case) plan_.on_case(report_);
      if (failed) return;
    }
    if (unfinished_.empty()) return require_each_kernel_called();
    report_.unverified.push_back(fmt::format(
        "{} of {} could not be played to the end ({}); say what the kernels take with --set or --limit",
        counted(std::ssize(unfinished_), "scenario"), op_.name, unfinished_.front()));
  }

  void present(Table& table, Names& judged, Names& never) const {
    judged.push_back(fmt::format("Judged {}: {}.", op_.name, passed_.extent.text()));
    for (const Kind kind : {Kind::prefill, Kind::decode, Kind::draft, Kind::tree}) {
      const auto counts = passed_.counts.find(kind);
      if (counts == passed_.counts.end()) {
        add_new(never, fmt::format("{} steps", name_of(kind)));
        continue;
      }
      Names parts;
      for (const auto& [what, count] : counts->second) {
        if (what != kAnyCall) parts.push_back(fmt::format("{} {}", what, count));
      }
      table.rows.push_back({op_.name, std::string(name_of(kind)), with_commas(counts->second.at(kAnyCall)),
                            joined(parts, ", ")});
    }
  }

 private:
  // A role has a kernel of its own if it has another implementation, or a variant that is named for it.
  void require_each_kernel_called() {
    if (plan_.steps || plan_.triage.interrupted()) return;
    const auto require = [&](size_t role, bool called, bool has_form) {
      const Server& server = plan_.servers[role];
      const bool own = server.implementation != plan_.servers[role - 1].implementation ||
                       server.variants(op_).front().name == server.role;
      if (called || !own) return;
      report_.unverified.push_back(
          fmt::format("the {} kernel was never called for {}; {}", server.role, op_.name,
                      has_form ? "play more scenarios"
                               : "it must take several tokens and store the state after each, as with "
                                 "num_accepted_tokens, token_state_indices or output_token_states"));
    };
    const auto& counts = passed_.counts;
    require(1, counts.contains(Kind::decode), true);
    require(2, counts.contains(Kind::draft) || counts.contains(Kind::tree), kinds_.back() != Kind::decode);
  }

  CaseReport replay(const Steps& steps, uint64_t seed) const {
    PassedCalls uncounted;
    return play(steps, op_, plan_.servers, plan_.space, seed, uncounted);
  }

  bool fails_afresh(const Steps& steps, uint64_t seed) const {
    for (const Server& server : plan_.servers) server.implementation->restart();
    return is_failure(replay(steps, seed).status);
  }

  void examine(const rc::Shrinkable<Steps>& drawn, uint64_t seed, CaseReport& found) {
    const std::string name = found.name;
    const Clock::time_point deadline = Clock::now() + kTimeToShrinkSteps;
    const auto fails = [&](const Steps& steps) {
      if (!plan_.triage.shrink || plan_.triage.interrupted() || Clock::now() > deadline) return false;
      CaseReport smaller = replay(steps, seed);
      if (!is_failure(smaller.status)) return false;
      found = std::move(smaller);
      return true;
    };
    const Steps steps = rc::shrinkable::findLocalMin(drawn, fails).first;
    found.shrunk = std::exchange(found.name, name);

    // A kernel that remembers earlier calls may need the whole run.
    Names words{"fla-verify", "scenarios", op_.name};
    append(words, plan_.triage.replay_flags);
    if (plan_.steps || plan_.triage.interrupted() || fails_afresh(steps, seed)) {
      append(words, {"--seed", std::to_string(seed), "--steps", to_text(steps)});
    } else {
      found.needs = "earlier scenarios, or chance: these steps pass in a fresh process";
      append(words, {"--seed", std::to_string(plan_.seed), "--count", std::to_string(seed - plan_.seed + 1)});
    }
    found.replay = shell_command(words);
  }

  const ScenarioPlan& plan_;
  const Operator& op_;
  Report& report_;
  std::vector<Kind> kinds_{Kind::prefill, Kind::decode};
  PassedCalls passed_;
  Names unfinished_;  // why
};

std::string headline(const Report& report, const Names& judged, const Names& never) {
  const int64_t passed = std::ranges::count(report.cases, Status::pass, &CaseReport::status);
  if (report.verdict() == Verdict::inconclusive) return "";
  if (report.verdict() == Verdict::fail)
    return fmt::format(
        "{} failed, and {} passed",
        counted(std::ranges::count_if(report.cases, is_failure, &CaseReport::status), "scenario"), passed);
  return fmt::format("{} passed: every request got what it would get alone. {}{}",
                     counted(passed, "scenario"), joined(judged, " "),
                     never.empty() ? "" : fmt::format(" Never judged: {}.", join_words(never)));
}

}  // namespace

Report run_scenarios(const ScenarioPlan& plan) {
  const Clock::time_point start = Clock::now();
  Report report = start_report("scenarios");
  describe_implementation(*plan.servers.front().implementation, report);
  report.settings["seed"] = std::to_string(plan.seed);
  for (const auto& [key, value] : plan.space.fixed) report.settings[key] = value;
  for (const Server& server : plan.servers) {
    if (server.implementation != plan.servers.front().implementation)
      report.settings[server.role] = server.implementation->info().name;
  }

  Table table{"Calls that passed", "", {"operator", "step", "calls", "of which with"}};
  Names judged, never;
  const std::vector<const Operator*> operators = operators_of(plan);
  for (const Operator* op : operators) check_fixed_keys(plan.space, *op);
  for (const Operator* op : operators) {
    report.operators.push_back(op->name);
    Scenarios scenarios(plan, *op, report);
    scenarios.run();
    scenarios.present(table, judged, never);
  }
  if (!table.rows.empty()) report.tables.push_back(table);
  if (plan.triage.interrupted()) report.incomplete = "interrupted";
  report.headline = headline(report, judged, never);
  report.drop_unused_maps();
  report.seconds = std::chrono::duration<double>(Clock::now() - start).count();
  return report;
}

}  // namespace fla_verify
