#include "verify/check/triage/triage.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "verify/cases/edits.h"
#include "verify/check/checker/configurations.h"
#include "verify/check/triage/prober.h"
#include "verify/check/triage/shrink.h"
#include "verify/formats/conventions/engine_presets.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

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
  const auto* first = first_where(report.tensors, [&](auto& t) { return symptom.marks.contains(t.name); });
  if (report.status == Status::fail && !symptom.empty())
    signature += " " + (first != nullptr ? first->name : *symptom.marks.begin());
  if (names_configuration(report.configuration)) signature += " under " + report.configuration;
  return needs.needs.empty() ? signature : signature + " needing " + needs.needs.front().aspect;
}

// A faint fault stays under its limit for some tokens past its start, so it seems to need a longer case than
// it does. Its length is then taken back to a tile's edge, where faults start.
void lower_faint_length(Needs& needs, const Case& shrunk, Prober& prober) {
  constexpr int64_t kTileTokens = 16;
  auto* need = find_in(needs.needs, "T", &Need::aspect);
  if (need == nullptr) return;
  const int64_t found = longest_length(need->remove(shrunk)), edge = found / kTileTokens * kTileTokens;
  if (edge == found || edge == 0 || prober.probe(capped_lengths(shrunk, found + 1)).ratio >= kClearRatio)
    return;
  if (prober.probe(capped_lengths(shrunk, edge)).probed != Probed::passes) return;
  need->text = fmt::format("T > {}", edge);
  need->remove = [edge](const Case& c) { return without_unmet(capped_lengths(c, edge)); };
}

// For an entry that records no extents. A fault that needs a length, and spoils only the tokens past it, does
// not account for earlier ones.
ErrorExtents rows_explained_by(const Needs& needs, const Failure& failure) {
  ErrorExtents extents;
  auto* need = find_in(needs.needs, "T", &Need::aspect);
  if (need == nullptr) return extents;
  const int64_t length = longest_length(need->remove(failure.at));
  for (const auto& [name, shown] : failure.shown) {
    if (shown.token >= length) extents[name].token = length;
  }
  return extents;
}

}  // namespace

std::string shrunk_key(const CaseReport& report) {
  return fmt::format("{}|{}|{}|{}|{}", report.shrunk, report.variant, name_of(report.status), report.known,
                     names_configuration(report.configuration) ? report.configuration : "");
}

void Triage::Offer::cover(const Symptom& symptom, ErrorExtents shown) {
  entry.symptom = entry.symptom.value_or(Symptom()) | symptom;
  if (seen.empty()) return;  // a fault that needs earlier calls, or changes from run to run, has no extent
  std::erase_if(shown, [&](const auto& result) { return !symptom.marks.contains(result.first); });
  fla_verify::cover(seen, shown);
}

// Keeps only the spared cases that show no word of the whole record.
Entry Triage::offered(const Offer& offer, const CheckCase& check) {
  Entry entry = offer.entry;
  entry.extents = with_margins(offer.seen, *entry.symptom);
  std::erase_if(entry.spared,
                [&](const Case& c) { return !(Symptom::of(check(c)) & *entry.symptom).empty(); });
  return entry;
}

std::optional<Entry> Triage::expect(const Entry& entry, const Symptom& expected,
                                    const std::vector<Case>& history, CaseReport& report) {
  const Symptom all = Symptom::of(report);
  const Failure failure{entry.cases.back(), all & expected, extents_of(report)};
  const Findings found =
      settings_.interrupted() ? Findings() : investigate(failure, history, report, true, Deadline::max());
  report.signature = "known: " + signature_of(report, failure.symptom, found.needs);
  report.duplicate = contains(known_, report.signature, &KnownFault::signature);
  report.known = true;
  report.replay = replay_command(report);
  known_.push_back(
      {failure.at, report.variant, report.signature, expected, entry.symptom.has_value(), found.needs,
       entry.extents.empty() ? rows_explained_by(found.needs, failure) : entry.extents, all - expected});
  if (entry.symptom || settings_.interrupted()) return std::nullopt;
  return offered(offer_for(found.smallest, failure, report, true, Deadline::max()),
                 checker_for(report.variant, report.configuration));
}

void Triage::examine(const Case& c, const std::vector<Case>& history, CaseReport& report, bool hurry) {
  const int64_t earlier = std::ranges::count_if(
      faults_, [&](const Fault& fault) { return fault.op == &c.op() && fault.variant == report.variant; });
  hurry = settings_.interrupted() || out_of_time() || earlier >= kFaultsPerKernel || (hurry && earlier > 0);

  const Deadline end = Clock::now() + time_left_;
  Failure rest{c, Symptom::of(report), extents_of(report)};
  if (const KnownFault* known = recognise_known(rest, report)) {
    report.signature = known->signature;
    report.duplicate = report.known = true;
  } else if (Fault* same = recognise(rest, report, hurry)) {
    report.signature = same->signature;
    report.duplicate = true;
    const Need* lacking = unmet_need(same->needs, true, rest.at);
    same->offers.try_emplace(lacking != nullptr ? lacking->aspect : "", Offer{{{rest.at}}, rest.shown})
        .first->second.cover(rest.symptom, rest.shown);
  } else {
    const Findings found =
        hurry ? Findings{{{rest.at}, "", rest.symptom}, {}} : investigate(rest, history, report, false, end);
    report.signature = signature_of(report, rest.symptom, found.needs);
    if (!report.shrunk.empty())
      report.signature =
          signatures_by_shrunk_.try_emplace(shrunk_key(report), report.signature).first->second;
    report.duplicate = contains(faults_, report.signature, &Fault::signature);
    const Offer offer = offer_for(found.smallest, rest, report, !report.shrunk.empty(), end);
    faults_.push_back({&c.op(),
                       report.variant,
                       report.signature,
                       rest.symptom,
                       found.needs,
                       report.configuration,
                       {{"", offer}}});
  }
  report.replay = replay_command(report);
  if (!report.known) time_left_ = end - Clock::now();
}

std::vector<Entry> Triage::offered_entries() {
  std::vector<Entry> entries;
  for (const Fault& fault : faults_) {
    const CheckCase check = checker_for(fault.variant, fault.configuration);
    for (const auto& [need, offer] : fault.offers) entries.push_back(offered(offer, check));
  }
  return entries;
}

CheckCase Triage::checker_for(const std::string& variant, const std::string& configuration,
                              std::vector<std::string> laws) {
  CheckSettings settings = check_;
  settings.variant = variant;
  settings.laws = std::move(laws);
  settings.autotune = configuration;
  return [this, settings](const Case& c) {
    return settings_.interrupted() ? CaseReport() : check_case(implementation_, c, settings).front();
  };
}

Triage::Offer Triage::offer_for(const Entry& entry, const Failure& failure, const CaseReport& report,
                                bool reveal, Deadline end) {
  const Case& listed = entry.cases.back();
  const bool alone = entry.cases.size() == 1 && !failure.symptom.tensors().empty();
  const Deadline deadline = std::min<Deadline>(end, Clock::now() + settings_.time_per_fault);
  const CheckCase check = checker_for(report.variant, report.configuration);
  const auto in_time = [&](const Case& c) { return Clock::now() > deadline ? CaseReport() : check(c); };

  ErrorExtents own = alone ? failure.shown : ErrorExtents();
  if (!own.empty() && listed != failure.at) own = extents_of(check(listed));
  Offer offer{entry, own};
  offer.cover(failure.symptom, failure.shown);
  if (!alone || !reveal) return offer;
  const Symptom others = Symptom::of(report) - failure.symptom;
  const bool few_shapes = implementation_.info().compiles_per_shape;
  for (const CaseReport& form : check_revealing_forms(listed, space_, few_shapes, in_time))
    offer.cover(Symptom::of(form).tensors() - others, extents_of(form));
  return offer;
}

const KnownFault* Triage::recognise_known(Failure& failure, const CaseReport& report) {
  const bool only_values = report.status == Status::fail && report.findings.empty();
  const CheckCase check = checker_for(report.variant, report.configuration,
                                      only_values ? std::vector<std::string>() : report.checks);

  // Once the case is free of one fault, an entry for which it was too wrong may account for the rest.
  for (size_t round = 0; round < known_.size(); ++round) {
    const Case before = failure.at;
    for (KnownFault& fault : known_) {
      if (!fault.is_of(report)) continue;
      excuse(fault, failure, space_, check);
      if (failure.symptom.empty()) return &fault;
    }
    if (failure.at == before) break;
  }
  return nullptr;
}

Triage::Fault* Triage::recognise(Failure& failure, const CaseReport& report, bool hurry) {
  const Case& c = failure.at;
  Prober prober(implementation_, check_, report, failure.symptom);
  for (Fault& fault : faults_) {
    if (fault.op != &c.op() || fault.variant != report.variant || !fault.symptom.resembles(failure.symptom))
      continue;
    if (names_configuration(report.configuration) && report.configuration != fault.configuration) continue;
    if (hurry || fault.needs.needs.empty()) return &fault;
    const Case without = fault.needs.needs.front().remove(c);
    if (without == c || !without.valid() || !keeps_fixed_keys(c, without, space_)) continue;
    if (prober.probe(without).probed != Probed::fails) return &fault;
    const Failure rest{without, failure.symptom,
                       extents_of(checker_for(report.variant, report.configuration)(without))};
    if (Failure unexplained = rest; recognise_known(unexplained, report) != nullptr) return &fault;
    failure = rest;
  }
  return nullptr;
}

Triage::Findings Triage::investigate(const Failure& failure, const std::vector<Case>& history,
                                     CaseReport& report, bool known, Deadline end) {
  const Case& c = failure.at;
  Findings found{{{c}, "", failure.symptom}, {}};
  report.configuration = configuration_at_fault(implementation_, c, check_, report);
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
  append(report.after, mapped(prober.after, &Case::line));
  found.smallest.cases.insert(found.smallest.cases.begin(), prober.after.begin(), prober.after.end());

  // Without its needs a known fault would excuse its tensors in every case, so neither --no-shrink nor the
  // clock keeps them from being sought.
  if (!settings_.shrink && !known) return found;

  const bool few_shapes = implementation_.info().compiles_per_shape;
  const Deadline deadline = std::min<Deadline>(
      end, Clock::now() + settings_.time_per_fault * (few_shapes ? kCompilingPatience : 1));
  bool timed = true;
  const auto cut_short = [&] { return (timed && Clock::now() > deadline) || settings_.interrupted(); };

  // A failure that is worse than a known one must stay so, or it would shrink to that.
  const KnownFault* outgrown = first_where(
      known_, [&](const KnownFault& fault) { return fault.is_of(report) && outgrows(fault, failure); });
  std::map<std::string, bool> still_worse;
  const auto is_merely_known = [&](const Case& other) {
    if (outgrown == nullptr) return false;
    const auto [entry, fresh] = still_worse.try_emplace(other.line());
    if (fresh) {
      const ErrorExtents shown = extents_of(checker_for(report.variant, report.configuration)(other));
      entry->second = outgrows(*outgrown, {other, failure.symptom, shown});
    }
    return !entry->second;
  };
  const auto probe = [&](const Case& other) {
    const auto confuses = [&](const KnownFault& fault) {
      return fault.is_of(report) && strays_into(fault, failure, other);
    };
    const bool allowed = keeps_fixed_keys(c, other, space_) && std::ranges::none_of(known_, confuses);
    const Probed result = allowed && !cut_short() ? prober.probe(other).probed : Probed::unknown;
    return result == Probed::fails && is_merely_known(other) ? Probed::passes : result;
  };
  const auto fails = [&](const Case& other) {
    if (probe(other) != Probed::fails) return false;
    return prober.probe(other).ratio >= std::min(kClearRatio, kKeptShare * prober.probe(c).ratio);
  };
  prober.careful = !prober.after.empty();
  Case shrunk = shrink(c, fails, few_shapes);
  if (shrunk != c && Clock::now() < end && !prober.reproduce(shrunk) && !settings_.interrupted()) {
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
  if (!cut_short()) lower_faint_length(found.needs, shrunk, prober);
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
  append(words, settings_.replay_flags);
  if (!check_.convention.standard() || engine_preset(check_.convention))
    append(words, {"--convention", convention_argument(check_.convention, check_.convention)});
  if (!report.configuration.empty()) append(words, {"--autotune", report.configuration});
  for (const std::string& line : report.replay_lines()) append(words, {"--case", line});
  return shell_command(words);
}

}  // namespace fla_verify
