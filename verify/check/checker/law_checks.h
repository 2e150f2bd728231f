// Holds a kernel to the laws.
//
// Reruns of a deterministic kernel must match bit for bit. Everything else may differ by rounding, and how
// much depends on the case. So a difference is only a suspicion, and the oracle settles it on the head
// groups in question: a law can raise no false alarm that the tolerance rule would not.
#pragma once

#include "verify/execute/implementation.h"
#include "verify/findings/report.h"
#include "verify/judge/laws/laws.h"

namespace fla_verify {

// The law that check_repeatability() tests. It is not among laws(), since it restates nothing.
inline constexpr const char* kRepeatability = "repeatability";

// A call that a kernel has answered.
struct Answered {
  Implementation& implementation;
  Call call;
  RunSettings settings;
  Run run;
  bool judged = false;  // whether the oracle has seen this answer
};

// Of an enlarged call whose copies differ, and which the oracle has not seen. It adds a finding if one is
// wrong.
void check_furthest(const Answered& answered, const std::string& law, const std::string& condition,
                    CaseReport& report);

// Each adds its name to the report's checks if it applies, and a finding if it fails.
void check_law(const Answered& answered, const Law& law, RandomKey key, CaseReport& report);
void check_repeatability(const Answered& answered, Fill fill, CaseReport& report);
Run check_copies(const Answered& answered, int64_t copies,
                 CaseReport& report);  // returns the run of them all

}  // namespace fla_verify
