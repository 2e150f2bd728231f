#include "verify/check/triage/offer.h"

namespace fla_verify {

void Offer::cover(const Symptom& symptom, const ErrorExtents& shown) {
  entry_.symptom = entry_.symptom.value_or(Symptom()) | symptom;
  if (seen_.empty()) return;  // a fault that needs earlier calls, or changes from run to run, has no extent
  ErrorExtents of_fault = shown;
  std::erase_if(of_fault, [&](const auto& result) { return !symptom.marks.contains(result.first); });
  fla_verify::cover(seen_, of_fault);
}

Entry Offer::entry(const CheckCase& check) const {
  Entry entry = entry_;
  const Symptom record = entry.symptom.value_or(Symptom());
  entry.extents = with_margins(seen_, record);
  std::erase_if(entry.spared, [&](const Case& c) { return !(Symptom::of(check(c)) & record).empty(); });
  return entry;
}

}  // namespace fla_verify
