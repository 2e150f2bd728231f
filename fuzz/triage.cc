#include "fuzz/triage.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "fuzz/prober.h"
#include "fuzz/shrink.h"
#include "verify/cases/edits.h"
#include "verify/report/text.h"

namespace fla_verify {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kFaultsPerKernel = 6;  // that are shrunk; later ones are grouped by their symptoms
constexpr int kCompilingPatience = 5;    // times the time per fault, for kernels that compile per shape

// A case shrunk until it barely fails would seem to need every detail. So it must stay clear, or keep this
// share of the first one's ratio.
constexpr double kKeptShare = 0.8;

// A faint failure slips under its limit by chance. It is gone only if its ratio falls to what honest
// kernels score; or by kClearRatio, unless a longer case has merely diluted it.
constexpr double kHonestRatio = 0.5;

// The cause stays out of it: which mistakes fit depends on the case that happened to find the fault.
std::string signature_of(const CaseReport& report, const Symptom& symptom, const Needs& needs) {
  std::string signature = fmt::format("{}/{} {}", report.op, report.variant, name_of(report.status));
  const auto first = std::ranges::find_if(
      report.tensors, [&](const TensorVerdict& tensor) { return symptom.marks.contains(tensor.name); });
  if (report.status == Status::fail && !symptom.empty())
    signature += " " + (first != report.tensors.end() ? first->name : *symptom.marks.begin());
  return needs.needs.empty() ? signature : signature + " needing " + needs.needs.front().aspect;
}

}  // namespace

Triage::Triage(Implementation& implementation, CheckSettings check, TriageSettings settings, Space space)
    : implementation_(implementation),
      check_(std::move(check)),
      settings_(std::move(settings)),
      space_(std::move(space)) {}

std::optional<Entry> Triage::expect(const Case& c, const std::vector<Case>& history, CaseReport& report,
                                    const std::optional<Symptom>& recorded) {
  const Symptom all = Symptom::of(report), symptom = all & recorded.value_or(all);
  const Findings found =
      settings_.interrupted() ? Findings() : investigate({c, symptom}, history, report, true);
  report.signature = "known: " + signature_of(report, symptom, found.needs);
  report.duplicate = std::ranges::count(known_, report.signature, &KnownFault::signature) > 0;
  report.known = true;
  report.replay = replay_command(report);
  known_.push_back(
      {c, report.variant, report.signature, recorded.value_or(all), recorded.has_value(), found.needs});
  if (recorded || settings_.interrupted()) return std::nullopt;
  Entry entry = found.smallest;
  entry.symptom = entry.symptom.value_or(all) | all;
  return completed(entry, report, {});
}

std::optional<Entry> Triage::examine(const Case& c, const std::vector<Case>& history, CaseReport& report,
                                     bool hurry) {
  const int64_t earlier = std::ranges::count_if(
      faults_, [&](const Fault& fault) { return fault.op == &c.op() && fault.variant == report.variant; });
  hurry = settings_.interrupted() || earlier >= kFaultsPerKernel || (hurry && earlier > 0);

  Failure rest{c, Symptom::of(report)};
  std::optional<Entry> entry;
  const KnownFault* known = recognise_known(rest, report);
  const Fault* same = known == nullptr ? recognise(rest, report, hurry) : nullptr;
  Findings found{{{rest.at}, "", rest.symptom}, {}};
  if (known == nullptr && same == nullptr && !hurry) found = investigate(rest, history, report, false);
  if (known != nullptr || same != nullptr) {
    report.signature = known != nullptr ? known->signature : same->signature;
    report.duplicate = true;
    report.known = known != nullptr;
  } else {
    report.signature = signature_of(report, rest.symptom, found.needs);
    report.duplicate = std::ranges::count(faults_, report.signature, &Fault::signature) > 0;
    faults_.push_back({&c.op(), report.variant, report.signature, rest.symptom, found.needs});
    if (!report.duplicate) entry = found.smallest;
    if (entry && !report.shrunk.empty())
      entry = completed(*entry, report, Symptom::of(report) - rest.symptom);
  }
  report.replay = replay_command(report);
  return entry;
}

CheckCase Triage::checker_for(const CaseReport& report, std::vector<std::string> laws) {
  CheckSettings settings = check_;
  settings.variant = report.variant;
  settings.laws = std::move(laws);
  return [this, settings](const Case& c) {
    return settings_.interrupted() ? CaseReport() : check_case(implementation_, c, settings).front();
  };
}

Entry Triage::completed(Entry entry, const CaseReport& report, const Symptom& others) {
  if (!entry.symptom || entry.symptom->tensors().empty()) return entry;
  const bool few_shapes = implementation_.info().compiles_per_shape;
  const auto deadline = Clock::now() + settings_.time_per_fault;
  const CheckCase check = checker_for(report, {});
  const auto in_time = [&](const Case& c) { return Clock::now() > deadline ? CaseReport() : check(c); };
  Symptom& record = *entry.symptom;
  if (entry.cases.size() == 1)
    record = record | (wrong_when_revealed(entry.cases.back(), space_, few_shapes, in_time) - others);

  // The probes that chose them looked for only a part of the record.
  std::erase_if(entry.spared, [&](const Case& c) { return !(Symptom::of(check(c)) & record).empty(); });
  return entry;
}

const KnownFault* Triage::recognise_known(Failure& failure, const CaseReport& report) {
  const bool only_values = report.status == Status::fail && report.findings.empty();
  const CheckCase check = checker_for(report, only_values ? std::vector<std::string>() : report.checks);
  for (KnownFault& fault : known_) {
    if (!fault.is_of(report)) continue;
    excuse(fault, failure, space_, check);
    if (failure.symptom.empty()) return &fault;
  }
  return nullptr;
}

const Triage::Fault* Triage::recognise(Failure& failure, const CaseReport& report, bool hurry) {
  Case& c = failure.at;
  Prober prober(implementation_, check_, report, failure.symptom);
  for (const Fault& fault : faults_) {
    if (fault.op != &c.op() || fault.variant != report.variant || !fault.symptom.resembles(failure.symptom))
      continue;
    if (hurry || fault.needs.needs.empty()) return &fault;
    const Case without = fault.needs.needs.front().remove(c);
    if (without == c || !without.valid() || !keeps_fixed_keys(c, without, space_)) continue;
    if (prober.probe(without).probed != Probed::fails) return &fault;
    c = without;
  }
  return nullptr;
}

Triage::Findings Triage::investigate(const Failure& failure, const std::vector<Case>& history,
                                     CaseReport& report, bool known) {
  const Case& c = failure.at;
  Findings found{{{c}, "", failure.symptom}, {}};
  Prober prober(implementation_, check_, report, failure.symptom);
  std::optional<CaseReport> again = prober.reproduce(c, true);
  for (const size_t count : {size_t{1}, history.size()}) {
    if (again || count > history.size() || count == prober.after.size()) continue;
    prober.after.assign(history.end() - static_cast<int64_t>(count), history.end());
    again = prober.reproduce(c, true);
  }
  if (!again && settings_.interrupted()) return found;
  if (!again) {
    report.needs = fmt::format("luck or an earlier call: it did not fail again in {} tries in a fresh worker",
                               Prober::kTries);
    return found;
  }
  report.cause = again->cause;
  for (const Case& earlier : prober.after) report.after.push_back(earlier.line());
  found.smallest.cases.insert(found.smallest.cases.begin(), prober.after.begin(), prober.after.end());

  // Without its needs a known fault would excuse its tensors in every case, so neither --no-shrink nor the
  // clock keeps them from being sought.
  if (!settings_.shrink && !known) return found;

  const bool few_shapes = implementation_.info().compiles_per_shape;
  const auto deadline = Clock::now() + settings_.time_per_fault * (few_shapes ? kCompilingPatience : 1);
  bool timed = true;
  const auto cut_short = [&] { return (timed && Clock::now() > deadline) || settings_.interrupted(); };
  const auto probe = [&](const Case& other) {
    const auto confuses = [&](const KnownFault& fault) {
      return fault.is_of(report) && strays_into(fault, failure, other);
    };
    const bool allowed = keeps_fixed_keys(c, other, space_) && std::ranges::none_of(known_, confuses);
    return allowed && !cut_short() ? prober.probe(other).probed : Probed::unknown;
  };
  const auto fails = [&](const Case& other) {
    if (probe(other) != Probed::fails) return false;
    return prober.probe(other).ratio >= std::min(kClearRatio, kKeptShare * prober.probe(c).ratio);
  };
  prober.careful = !prober.after.empty();
  Case shrunk = shrink(c, fails, few_shapes);
  if (shrunk != c && !prober.reproduce(shrunk) && !settings_.interrupted()) {
    prober.careful = true;  // it leaned on what the worker had seen before
    prober.forget();
    shrunk = shrink(c, fails, few_shapes);
  }
  report.shrunk = shrunk.line();

  const auto probe_for_need = [&](const Case& other) {
    const Probed result = probe(other);
    if (result != Probed::passes) return result;
    const double ratio = prober.probe(other).ratio, before = prober.probe(shrunk).ratio;
    const bool diluted = longest_length(other) > longest_length(shrunk) && std::isfinite(before);
    return ratio <= kHonestRatio || (!diluted && ratio <= before / kClearRatio) ? result : Probed::unknown;
  };
  timed = !known;
  found.needs = find_needs(shrunk, probe_for_need, few_shapes);
  if (!cut_short() || !found.needs.needs.empty()) report.needs = found.needs.text();
  if (!prober.after.empty()) report.needs = "an earlier call in the same process; " + report.needs;

  found.smallest.cases.back() = shrunk;
  for (const Need& need : found.needs.needs) {
    const double ratio = prober.probe(need.remove(shrunk)).ratio;  // infinite for a crash or a failed check
    if (ratio <= kHonestRatio || std::isinf(ratio)) found.smallest.spared.push_back(need.remove(shrunk));
  }
  if (shrunk != c && report.status == Status::fail && !settings_.interrupted()) {
    const Symptom own = prober.replay(shrunk);
    if (failure.symptom.resembles(own)) found.smallest.symptom = own;
  }
  return found;
}

std::string Triage::replay_command(const CaseReport& report) const {
  std::vector<std::string> words{"fla-verify", "check"};
  words.insert(words.end(), settings_.replay_flags.begin(), settings_.replay_flags.end());
  if (!check_.convention.standard()) words.insert(words.end(), {"--convention", check_.convention.text()});
  for (const std::string& line : report.after) words.insert(words.end(), {"--case", line});
  words.insert(words.end(), {"--case", report.shrunk.empty() ? report.name : report.shrunk});
  return shell_command(words);
}

}  // namespace fla_verify
