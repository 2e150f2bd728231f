#include "verify/check/triage/prober.h"

namespace fla_verify {

Prober::Prober(Implementation& implementation, CheckSettings settings, const CaseReport& failure,
               const Symptom& symptom)
    : implementation_(implementation),
      symptom_(symptom.leading()),
      others_(Symptom::of(failure) - symptom),
      whole_(std::move(settings)) {
  whole_.variant = failure.variant;
  whole_.autotune = failure.configuration;
  settings_ = whole_;
  settings_.laws = symptom.tensors().empty() ? failure.checks : std::vector<std::string>();
  const Symptom outputs = symptom.outputs(find_operator(failure.op));
  plain_in_outputs_ = !outputs.empty() && outputs.ratio_in(failure) >= kClearRatio;
}

std::optional<CaseReport> Prober::reproduce(const Case& c, bool causes) {
  CheckSettings settings = settings_;
  settings.causes = causes;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    if (attempt == 0 || !after.empty()) start_afresh();
    CaseReport report = check_case(implementation_, c, settings).front();
    if (symptom_.resembles(Symptom::of(report))) return report;
  }
  return std::nullopt;
}

Symptom Prober::replay(const Case& c) {
  if (!after.empty()) start_afresh();
  return Symptom::of(check_case(implementation_, c, whole_).front()) - others_;
}

Prober::Result Prober::probe(const Case& c) {
  const auto [entry, fresh] = seen_.try_emplace(c.line());
  if (!fresh) return entry->second;
  if (careful) start_afresh();
  CheckSettings settings = settings_;
  settings.gradients &= careful || !plain_in_outputs_;
  const CaseReport report = check_case(implementation_, c, settings).front();
  entry->second.ratio = symptom_.ratio_in(report);
  if (symptom_.resembles(Symptom::of(report))) entry->second.probed = Probed::fails;
  const bool gone = (symptom_ - symptom_.cleared_by(report)).empty();
  if (gone && (Symptom::of(report) - others_).empty()) entry->second.probed = Probed::passes;
  return entry->second;
}

void Prober::start_afresh() {
  implementation_.restart();
  CheckSettings settings = settings_;
  settings.laws.reset();  // as a replay runs them
  for (const Case& earlier : after) check_case(implementation_, earlier, settings);
}

}  // namespace fla_verify
