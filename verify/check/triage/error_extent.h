// How wrong a result is, and where. A known-failure entry records this, so that it does not excuse a larger
// error, or one in other rows.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "verify/check/triage/symptom.h"

namespace fla_verify {

// Errors are RMS error over RMS value. Each part is absent if nothing is known of it.
struct ErrorExtent {
  std::optional<double> error;                   // in one case; infinite if the result is not finite
  std::optional<double> largest;                 // in any case
  std::optional<int64_t> token, head, sequence;  // the earliest that is wrong

  // Reads what text() writes: "error=2.1%,error<=15%,token>=64". Throws InputError.
  static ErrorExtent parse(std::string_view text);
  std::string text() const;
};

using ErrorExtents = std::map<std::string, ErrorExtent>;  // by result

// Of each wrong result. There are none if the results change from run to run.
ErrorExtents extents_of(const CaseReport& report);

// Makes `seen` cover `more` as well. Its `error` stays that of its own case.
void cover(ErrorExtents& seen, const ErrorExtents& more);

// What an entry records for these tensors: what was seen, with room for the cases that were not.
ErrorExtents with_margins(const ErrorExtents& seen, const Symptom& tensors);

// The results in `shown` that lie outside the record. `honest` is a like case without the fault, whose
// errors are rounding.
Symptom beyond(const ErrorExtents& record, const ErrorExtents& shown, const CaseReport& honest = {});

// The same for the entry's own case, in which an error may not grow much either.
Symptom grown(const ErrorExtents& record, const ErrorExtents& shown);

// What one fault may account for, if only its case is known: the failure, less the results that are far more
// wrong than the first of `own` or, if none of those is wrong, than the first wrong one.
Symptom one_fault_in(const CaseReport& report, const Symptom& own = {});

}  // namespace fla_verify
