// The runner's replays of stored lists: the known failures, and the fuzzer's memory.
#include <fmt/format.h>

#include <algorithm>

#include "verify/check/checker/configurations.h"
#include "verify/check/runner.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

// What a run leaves unchecked that this entry may fail with.
std::vector<std::string> unchecked(const Entry& entry, const CheckSettings& check) {
  const Operator& op = entry.cases.back().op();
  const bool only_tensors =
      entry.symptom && entry.symptom->checks().empty() && !entry.symptom->tensors().empty();
  const bool only_outputs = only_tensors && (entry.symptom->tensors() - entry.symptom->outputs(op)).empty();
  const auto is_left_out = [&](const std::string& law) { return !contains(*check.laws, law); };
  std::vector<std::string> parts;
  if (!check.oracle) parts.emplace_back("the oracle");
  if (!check.gradients && op.has_backward && !only_outputs) parts.emplace_back("the gradients");
  if (check.laws && !only_tensors && std::ranges::any_of(law_names(), is_left_out))
    parts.emplace_back("laws");
  return parts;
}

// A check stops at the first law that fails, which need not be the one that the fuzzer tried.
CheckSettings with_recorded_laws(const Entry& entry, CheckSettings check) {
  const auto is_recorded = [&](const auto& law) {
    return entry.symptom && entry.symptom->marks.contains(law);
  };
  const std::vector<std::string> recorded = filtered(check.laws.value_or(law_names()), is_recorded);
  if (!recorded.empty()) check.laws = recorded;
  return check;
}

// Advice on a known entry that does not fail, if there is any.
std::string note_on(const Entry& entry, const std::vector<CaseReport>& reports, const CheckSettings& check) {
  if (std::ranges::any_of(reports, is_failure, &CaseReport::status)) return "";
  if (!contains(reports, Status::pass, &CaseReport::status)) return "";
  if (contains(reports, Status::inconclusive, &CaseReport::status)) return "";
  if (const std::vector<std::string> parts = unchecked(entry, check); !parts.empty()) {
    return fmt::format("{} does not fail here, but may still be needed: this run leaves out {}", entry.origin,
                       join_words(parts));
  }
  return fmt::format("{} is listed as a known failure, but now passes; remove it: {}", entry.origin,
                     entry.text());
}

// What the entry still answers for, given the report of its own case.
Symptom expected_of(const Entry& entry, const CaseReport& report) {
  return entry.symptom ? *entry.symptom - grown(entry.extents, extents_of(report)) : one_fault_in(report);
}

// Why the entry does not excuse its own case.
std::string complaint_about(const Entry& entry, const CaseReport& report) {
  const Symptom shown = Symptom::of(report);
  if (!entry.symptom) {
    return fmt::format("{} has no record, and '{}' is too wrong to be taken for the same fault as '{}'",
                       entry.origin, (shown - one_fault_in(report)).text(), one_fault_in(report).text());
  }
  const ErrorExtents now = extents_of(report);
  if (const Symptom worse = grown(entry.extents, now); !worse.empty()) {
    const std::string& name = *worse.marks.begin();
    ErrorExtent extent = now.at(name);
    extent.largest.reset();
    return fmt::format("{} records {}[{}], but that has grown or moved to {}[{}]", entry.origin, name,
                       entry.extents.at(name).text(), name, extent.text());
  }
  return fmt::format("{} is known to fail with '{}', but now fails with '{}'", entry.origin,
                     entry.symptom->text(), shown.text());
}

}  // namespace

std::optional<Judged> Runner::replay(const Entry& entry, bool seek) {
  std::optional<Judged> last;
  if (stopped() || !contains(operators_, &entry.cases.back().op())) return last;
  if (entry.cases.size() > 1) worker_.restart();
  CheckSettings check = with_recorded_laws(entry, plan_.check);
  for (const Case& c : entry.cases) last = worker_.check(c, check);

  // A line does not say which configuration it failed under.
  const auto may_hide = [](const CaseReport& r) {
    return r.status == Status::pass && !r.other_configurations.empty();
  };
  if (seek && check.autotune != kEach && std::ranges::any_of(last->reports, may_hide)) {
    check.autotune = kEach;
    Judged under_each = worker_.check(entry.cases.back(), check);
    std::erase_if(under_each.reports, [](const CaseReport& report) { return !is_failure(report.status); });
    if (!under_each.reports.empty()) last = std::move(under_each);
  }
  return last;
}

std::vector<Judged> Runner::failing_spared(const Entry& entry, const std::string& variant) {
  std::vector<Judged> failures;
  for (const Case& spared : entry.spared) {
    Entry neighbour = entry;
    neighbour.cases.back() = spared;
    std::optional<Judged> judged = replay(neighbour, /*seek=*/false);
    if (!judged) break;
    std::erase_if(judged->reports, [&](const CaseReport& report) {
      return report.variant != variant || !is_failure(report.status);
    });
    if (!judged->reports.empty()) failures.push_back(std::move(*judged));
  }
  return failures;
}

void Runner::require_excuse(Judged judged, const std::string& complaint) {
  if (found_) return;
  CaseReport& report = judged.reports.front();
  examine(judged, report);
  if (!report.known) note(complaint);
  add(std::move(report));
}

void Runner::replay_known() {
  struct Listed {
    const Entry* entry;
    Judged judged;               // by one variant
    std::vector<Judged> spread;  // cases that it should spare, which fail with a word of its record
  };
  std::vector<Listed> failing;
  std::vector<Judged> unrelated;  // spared cases that fail in another way
  for (const Entry& entry : plan_.known) {
    std::optional<Judged> judged = replay(entry);
    if (!judged) continue;
    if (!plan_.triage.interrupted()) note(note_on(entry, judged->reports, plan_.check));
    for (CaseReport& report : judged->reports) {
      if (!is_failure(report.status)) {
        add(std::move(report));
        continue;
      }
      failing.push_back({&entry, {judged->judged, {report}, judged->history}, {}});
      for (Judged& spared : failing_spared(entry, report.variant)) {
        const Symptom shared = Symptom::of(spared.reports.front()) & entry.symptom.value_or(Symptom());
        (shared.empty() ? unrelated : failing.back().spread).push_back(std::move(spared));
      }
    }
  }

  const auto shown = [](const Listed& listed) { return Symptom::of(listed.judged.reports.front()); };
  const auto record = [&](const Listed& listed) {
    return expected_of(*listed.entry, listed.judged.reports.front());
  };
  const auto learn = [&](bool spread) {
    for (Listed& listed : failing) {
      if (listed.spread.empty() == spread || (shown(listed) & record(listed)).empty()) continue;
      CaseReport report = listed.judged.reports.front();
      if (const auto fuller = triage_.expect(*listed.entry, record(listed), listed.judged.history, report)) {
        note(fmt::format("{} has no record, so it cannot tell if its fault has grown; write: {}",
                         listed.entry->origin, fuller->text()));
      }
      if ((shown(listed) - record(listed)).empty()) add(std::move(report));
    }
  };

  // A fault that has spread needs less than it did, so it is learnt too late to excuse its own spread.
  learn(false);
  for (const Listed& listed : failing) {
    for (const Judged& judged : listed.spread) {
      require_excuse(judged, fmt::format("{} should spare this case, which now fails too: {}",
                                         listed.entry->origin, judged.judged.line()));
    }
  }
  learn(true);
  for (const Listed& listed : failing) {
    if ((shown(listed) - record(listed)).empty()) continue;
    require_excuse(listed.judged, complaint_about(*listed.entry, listed.judged.reports.front()));
  }
  for (Judged& judged : unrelated) consume(std::move(judged));
}

void Runner::replay_remembered(const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) {
    Entry fixed;
    for (const Case& c : entry.cases) {
      if (const std::optional<Case> allowed = within(space_, c)) fixed.cases.push_back(*allowed);
    }
    if (fixed.cases.size() < entry.cases.size()) continue;
    if (std::optional<Judged> judged = replay(fixed)) consume(std::move(*judged));
  }
}

}  // namespace fla_verify
