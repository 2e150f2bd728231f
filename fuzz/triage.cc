#include "fuzz/triage.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>

#include "fuzz/shrink.h"
#include "verify/report/text.h"

namespace fla_verify {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kFaultsPerKernel = 6;  // that are shrunk; later ones are grouped by their symptoms
constexpr int kTries = 3;                // to see a failure again, which a race may not grant at once
constexpr int kCompilingPatience = 5;    // times the time per fault, for kernels that compile per shape

// A case shrunk until it barely fails would seem to need every detail. So it must stay this far over its
// limit, or keep this share of the first one's ratio.
constexpr double kClearRatio = 3, kKeptShare = 0.8;

// Infinite for a failure that has no ratio.
double failing_ratio(const CaseReport& report) {
  const TensorVerdict* worst = report.worst_tensor();
  const bool measured = worst != nullptr && worst->status == Status::fail && worst->ratio;
  return measured ? *worst->ratio : std::numeric_limits<double>::infinity();
}

// The cause stays out of it: which mistakes fit depends on the case that happened to find the fault.
std::string signature_of(const CaseReport& report, const Needs& needs) {
  const std::string kernel = fmt::format("{}/{} {}", report.op, report.variant, name_of(report.status));
  const Symptom symptom(report);
  const auto first = std::ranges::find(report.tensors, Status::fail, &TensorVerdict::status);
  std::string signature = kernel;
  if (!symptom.marks.empty())
    signature += " " + (first != report.tensors.end() ? first->name : *symptom.marks.begin());
  return needs.needs.empty() ? signature : signature + " needing " + needs.needs.front().aspect;
}

}  // namespace

// Asks whether other cases fail as one did.
class Triage::Prober {
 public:
  Prober(const Triage& triage, const CaseReport& failure)
      : implementation_(triage.implementation_), symptom_(failure), settings_(triage.check_) {
    settings_.variant = failure.variant;
    const bool wrong_values = std::ranges::count(failure.tensors, Status::fail, &TensorVerdict::status) > 0;
    settings_.laws = wrong_values ? std::vector<std::string>() : failure.checks;
  }

  // In a fresh worker, after the cases that must come first.
  std::optional<CaseReport> reproduce(const Case& c, bool causes = false) {
    CheckSettings settings = settings_;
    settings.causes = causes;
    for (int attempt = 0; attempt < kTries; ++attempt) {
      if (attempt == 0 || !after.empty()) start_afresh();
      CaseReport report = check_case(implementation_, c, settings).front();
      if (symptom_.resembles(Symptom(report))) return report;
    }
    return std::nullopt;
  }

  struct Result {
    Probed probed = Probed::unknown;
    double ratio = 0;
  };

  Result probe(const Case& c) {
    const auto [entry, fresh] = seen_.try_emplace(c.line());
    if (!fresh) return entry->second;
    if (careful) start_afresh();
    CheckSettings settings = settings_;
    settings.gradients &= careful || !shows_in_an_output(c.op());
    const CaseReport report = check_case(implementation_, c, settings).front();
    if (symptom_.resembles(Symptom(report))) entry->second = {Probed::fails, failing_ratio(report)};
    if (report.status == Status::pass) entry->second.probed = Probed::passes;
    return entry->second;
  }

  void forget() { seen_.clear(); }

  std::vector<Case> after;
  bool careful = false;  // a fresh worker and the whole check for every probe

 private:
  bool shows_in_an_output(const Operator& op) const {
    return std::ranges::any_of(symptom_.marks,
                               [&](const std::string& mark) { return op.find_output(mark) != nullptr; });
  }

  void start_afresh() {
    implementation_.restart();
    CheckSettings settings = settings_;
    settings.laws.reset();  // as a replay runs them
    for (const Case& earlier : after) check_case(implementation_, earlier, settings);
  }

  Implementation& implementation_;
  Symptom symptom_;
  CheckSettings settings_;
  std::map<std::string, Result> seen_;
};

Triage::Triage(Implementation& implementation, CheckSettings check, TriageSettings settings)
    : implementation_(implementation), check_(std::move(check)), settings_(std::move(settings)) {}

void Triage::examine(const Case& c, const std::vector<Case>& history, CaseReport& report, bool known,
                     bool hurry) {
  const int64_t earlier = std::ranges::count_if(faults_, [&](const Fault& fault) {
    return fault.op == &c.op() && fault.variant == report.variant && !fault.known;
  });
  hurry = settings_.interrupted() || (!known && (earlier >= kFaultsPerKernel || (hurry && earlier > 0)));

  Case rest = c;
  const Fault* same = known ? nullptr : recognise(rest, report, hurry);
  if (same == nullptr) {
    const Needs needs = hurry ? Needs() : investigate(rest, history, report);
    report.signature = (known ? "known: " : "") + signature_of(report, needs);
    report.duplicate = std::ranges::count(faults_, report.signature, &Fault::signature) > 0;
    report.known = known;
    faults_.push_back({&c.op(), report.variant, report.signature, Symptom(report), needs, known});
  } else {
    report.signature = same->signature;
    report.duplicate = true;
    report.known = same->known;
  }
  report.replay = replay_command(report);
}

const Triage::Fault* Triage::recognise(Case& c, const CaseReport& report, bool hurry) {
  const Symptom symptom(report);
  std::optional<Prober> prober;
  const Fault* alike = nullptr;
  for (const Fault& fault : faults_) {
    if (fault.op != &c.op() || fault.variant != report.variant || !fault.symptom.resembles(symptom)) continue;
    if (alike == nullptr && !fault.known) alike = &fault;
    const std::vector<Need>& needs = fault.needs.needs;
    if (needs.empty() && (!fault.known || fault.symptom.includes(symptom))) return &fault;

    // A known fault excuses a failure only on evidence, hurry or not.
    if (needs.empty() || settings_.interrupted() || (hurry && !fault.known)) continue;
    const Case without = needs.front().remove(c);
    if (without == c || !without.valid()) continue;
    if (!prober) prober.emplace(*this, report);
    const Probed result = prober->probe(without).probed;
    if (result == Probed::fails) c = without;
    if (result == Probed::passes || (result == Probed::unknown && !fault.known)) return &fault;
  }
  return hurry ? alike : nullptr;
}

Needs Triage::investigate(const Case& c, const std::vector<Case>& history, CaseReport& report) {
  Prober prober(*this, report);
  std::optional<CaseReport> again = prober.reproduce(c, true);
  for (const size_t count : {size_t{1}, history.size()}) {
    if (again || count > history.size() || count == prober.after.size()) continue;
    prober.after.assign(history.end() - static_cast<int64_t>(count), history.end());
    again = prober.reproduce(c, true);
  }
  if (!again && settings_.interrupted()) return {};
  if (!again) {
    report.needs =
        fmt::format("luck or an earlier call: it did not fail again in {} tries in a fresh worker", kTries);
    return {};
  }
  report.cause = again->cause;
  for (const Case& earlier : prober.after) report.after.push_back(earlier.line());
  if (!settings_.shrink) return {};

  const bool few_shapes = implementation_.info().compiles_per_shape;
  const auto deadline = Clock::now() + settings_.time_per_fault * (few_shapes ? kCompilingPatience : 1);
  const auto probe = [&](const Case& other) {
    return Clock::now() > deadline || settings_.interrupted() ? Probed::unknown : prober.probe(other).probed;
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

  Needs needs = find_needs(shrunk, probe, few_shapes);
  const bool cut_short = Clock::now() > deadline || settings_.interrupted();
  if (!cut_short || !needs.needs.empty()) report.needs = needs.text();
  if (!prober.after.empty()) report.needs = "an earlier call in the same process; " + report.needs;
  return needs;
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
