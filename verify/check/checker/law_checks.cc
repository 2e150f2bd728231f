#include "verify/check/checker/law_checks.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "verify/cases/distinct.h"
#include "verify/execute/outcome.h"
#include "verify/judge/laws/agreement.h"
#include "verify/judge/laws/pieces.h"
#include "verify/judge/tolerance/envelope.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

constexpr size_t kSettledGroups = 4;  // the worst suspects
constexpr int kSettledCopies = 4;

struct LawStopped {};

struct Witness {
  Call call;
  Candidate answer;
};

// What is wrong with a witness in one of the original call's `groups` head groups, if anything.
std::optional<TensorVerdict> fault_in_group(const Witness& witness, int64_t group, int64_t groups) {
  const int64_t parts = witness.call.groups() / groups;  // above 1 where shared heads were repeated
  for (int64_t h = group * parts; h < (group + 1) * parts; ++h) {
    Candidate part{{}, witness.answer.precision};
    for (const auto& [name, tensor] : witness.answer.results) {
      part.results[name] = witness.call.group_of(*witness.call.find_field(name), tensor, h);
    }
    for (const TensorVerdict& verdict : judge(witness.call.group(h), part)) {
      if (verdict.status == Status::fail) return verdict;
    }
  }
  return std::nullopt;
}

// Compares a law's restatement with the original answer, and lets the oracle settle any suspicion.
void settle(const Answered& answered, const Tensors& restated, std::vector<Witness> witnesses,
            const std::string& law, const std::string& condition, CaseReport& report) {
  const Call& call = answered.call;
  std::vector<int64_t> groups = suspect_groups(call, answered.run.results, restated, answered.run.precision);
  groups.resize(std::min(groups.size(), kSettledGroups));
  const size_t related = witnesses.size();
  if (!answered.judged) witnesses.push_back({call, {answered.run.results, answered.run.precision}});
  for (const int64_t group : groups) {
    for (size_t i = 0; i < witnesses.size(); ++i) {
      const std::optional<TensorVerdict> fault = fault_in_group(witnesses[i], group, call.groups());
      if (!fault) continue;
      const std::string size = fault->ratio ? format_ratio(*fault->ratio) + "× over its limit" : "not finite";
      add_finding(report,
                  {law, fault->name,
                   fmt::format("it is {} in head group {} {} {}", size, group,
                               i < related ? "when" : "as called; found by comparing with the call where",
                               condition)});
      return;
    }
  }
}

// These results, if any, changed their bits under a condition that changed only the batch.
void enter_batch_dependence(const Answered& answered, const std::vector<std::string>& changed,
                            const std::string& condition, CaseReport& report) {
  add_new(report.checks, kBatchInvariance);
  for (const std::string& name : changed) {
    add_new(report.batch_dependent, name);
    if (answered.run.batch_invariant)
      add_finding(report, {kBatchInvariance, name,
                           "it is declared batch invariant, but its bits change when " + condition});
  }
}

// A worker makes copies in the dense layout only. In another they are made here, since a kernel may take no
// other number of heads, and only the originals are read.
Run run_in_any_layout(Implementation& implementation, const Call& call, RunSettings settings) {
  if (settings.layout == Layout::dense || settings.enlargement.groups == 0)
    return implementation.run(call, settings);
  const int64_t groups = std::exchange(settings.enlargement.groups, 0), distinct = call.size("H");
  Tensors whole;
  for (const Field& field : call.arguments()) {
    if (field.head_axis() < 0) continue;
    const int64_t group = field.heads() / distinct;
    std::vector<int64_t> heads(groups * group);
    for (int64_t h = 0; h < groups * group; ++h)
      heads[h] = original_of(h / group, distinct) * group + h % group;
    whole[field.name] = call.tensor(field.name).take(field.head_axis(), heads);
  }
  Run run = implementation.run(call.with(whole), settings);
  for (auto& [name, tensor] : run.results) {
    const Field& field = *call.find_field(name);
    tensor = tensor.slice(field.head_axis(), 0, field.heads());
  }
  return run;
}

// In the originals of an enlarged call, or in their furthest copies.
std::vector<std::string> changed_results(const Call& call, const Run& first, const Run& second) {
  std::vector<std::string> changed = differing_results(call, first.results, second.results);
  if (!changed.empty() || (first.furthest.empty() && second.furthest.empty())) return changed;
  const auto furthest = [](const Run& run) { return run.furthest.empty() ? run.results : run.furthest; };
  return differing_results(call, furthest(first), furthest(second));
}

// The copies whose bits differ from the first copy's, last first: a launch that stops short loses the end.
std::vector<int64_t> odd_copies(const Call& call, const Tensors& results, int64_t copies) {
  std::vector<int64_t> odd;
  for (int64_t copy = copies - 1; copy > 0 && odd.size() < kSettledCopies; --copy) {
    const bool differs = std::ranges::any_of(results, [&](const auto& entry) {
      const Field& field = *call.find_field(entry.first);
      const std::span<const std::byte> bytes = entry.second.bytes();
      const size_t size = bytes.size() / copies;
      return !field.is_shared() && std::memcmp(bytes.data(), bytes.data() + copy * size, size) != 0;
    });
    if (differs) odd.push_back(copy);
  }
  return odd;
}

}  // namespace

void check_furthest(const Answered& answered, const std::string& law, const std::string& condition,
                    CaseReport& report) {
  const Run& run = answered.run;
  if (run.furthest.empty()) return;
  settle(answered, run.furthest, {{answered.call, {run.furthest, run.precision}}}, law, condition, report);
}

void check_law(const Answered& answered, const Law& law, RandomKey key, CaseReport& report) {
  std::vector<Witness> witnesses;
  std::vector<std::string> uneven;  // results whose copies differ in the whole batch, but not in a part of it
  for (const auto& [name, places] : answered.run.furthest_places) uneven.push_back(name);
  const auto settings_for = [&](const Call& call, Layout layout) {
    RunSettings settings = answered.settings;
    settings.layout = layout;
    const int64_t groups = settings.enlargement.groups * call.size("H") / answered.call.size("H");
    settings.enlargement = {.groups = groups};
    return settings;
  };
  const auto run_in_layout = [&](const Call& call, Layout layout) {
    const RunSettings settings = settings_for(call, layout);
    const Run run = run_in_any_layout(answered.implementation, call, settings);
    if (!record_outcome(call, run, report, law.condition)) throw LawStopped();
    check_furthest({answered.implementation, call, settings, run}, law.name, law.condition, report);
    if (is_failure(report.status)) throw LawStopped();
    const auto lost = [&](const std::string& name) { return answered.run.results.contains(name); };
    if (std::ranges::any_of(run.missing, lost)) throw LawStopped();
    witnesses.push_back({call, {run.results, std::max(run.precision, answered.run.precision)}});
    std::erase_if(uneven, [&](const std::string& name) { return run.furthest_places.contains(name); });
    return run.results;
  };
  const auto run = [&](const Call& call) { return run_in_layout(call, answered.settings.layout); };
  const auto attempt = [&](const Call& call) {
    const Run tried = answered.implementation.run(call, settings_for(call, Layout::dense));
    return tried.outcome == Run::Outcome::ok ? tried.results : Tensors();
  };
  try {
    const std::optional<Tensors> restated =
        law.restate({answered.call, answered.run.results, key, run, run_in_layout, attempt});
    if (!restated) return;
    add_new(report.checks, law.name);
    settle(answered, *restated, std::move(witnesses), law.name, law.condition, report);
    if (!law.regroups || is_failure(report.status)) return;
    append(uneven, differing_results(answered.call, answered.run.results, *restated));
    enter_batch_dependence(answered, uneven, law.condition, report);
  } catch (const LawStopped&) {
    if (is_failure(report.status)) add_new(report.checks, law.name);
  }
}

void check_repeatability(const Answered& answered, Fill fill, CaseReport& report) {
  const Call& call = answered.call;
  const std::string condition = "the call is repeated";
  RunSettings settings = answered.settings;
  settings.fill = fill;
  const Run second = answered.implementation.run(call, settings);
  add_new(report.checks, kRepeatability);
  if (!record_outcome(call, second, report, condition)) return;
  if (!answered.run.deterministic) {
    if (is_failure(report.status)) return;
    check_furthest({answered.implementation, call, settings, second}, kRepeatability, condition, report);
    settle(answered, second.results, {{call, {second.results, answered.run.precision}}}, kRepeatability,
           condition, report);
    return;
  }
  const std::vector<std::string> changed = changed_results(call, answered.run, second);
  if (changed.empty()) return;

  // Only the surroundings changed. If they are to blame, each of them gives the same bits every time.
  const auto repeats = [&](const RunSettings& same, const Run& earlier) {
    return changed_results(call, earlier, answered.implementation.run(call, same)).empty();
  };
  const bool stray = repeats(answered.settings, answered.run) && repeats(settings, second);
  for (const std::string& name : changed) {
    add_finding(report, stray
                            ? Finding{"memory", name,
                                      "it depends on what lies around the inputs, or on what the outputs and "
                                      "the workspace held before the call"}
                            : Finding{kRepeatability, name, "it changes from one run to the next"});
  }
}

Run check_copies(const Answered& answered, int64_t copies, CaseReport& report) {
  const Call& call = answered.call;
  const std::string condition =
      fmt::format("{} copies run in one call, with {} sequences × heads", with_commas(copies),
                  with_commas(copies * std::ssize(call.sequences()) * call.wide_heads()));
  const Call many = repeat_call(call, copies);
  Run run = answered.implementation.run(many, answered.settings);
  if (run.outcome != Run::Outcome::unsupported) add_new(report.checks, "copies");
  if (!record_outcome(many, run, report, condition)) return run;
  std::vector<int64_t> chosen = odd_copies(call, run.results, copies);
  chosen.push_back(0);
  for (const int64_t copy : chosen) {
    if (is_failure(report.status)) break;
    const Tensors part = results_of_copy(call, run.results, copies, copy);
    settle(answered, part, {{call, {part, answered.run.precision}}}, "copies", condition, report);
    if (is_failure(report.status)) break;
    const auto is_own = [&](const std::string& name) {
      return part.contains(name);
    };  // not a sum over the batch
    enter_batch_dependence(answered, filtered(differing_results(call, answered.run.results, part), is_own),
                           condition, report);
  }
  return run;
}

}  // namespace fla_verify
