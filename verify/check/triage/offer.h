// The line that a run offers for a --known list. It grows with each failure that is put down to its fault, so
// that the same run passes once the line is listed.
#pragma once

#include <utility>

#include "verify/check/triage/case_list.h"
#include "verify/check/triage/known.h"

namespace fla_verify {

class Offer {
 public:
  // `own` is how wrong the entry's case is.
  Offer(Entry entry, ErrorExtents own) : entry_(std::move(entry)), seen_(std::move(own)) {}

  void cover(const Symptom& symptom, const ErrorExtents& shown);

  // Keeps only the spared cases that show no word of the whole record.
  Entry entry(const CheckCase& check) const;

 private:
  Entry entry_;
  ErrorExtents seen_;
};

}  // namespace fla_verify
