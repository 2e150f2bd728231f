#pragma once

#include <set>
#include <string>
#include <string_view>

#include "reference/core/operator.h"
#include "verify/findings/report.h"

namespace fla_verify {

// How a case failed, as far as that carries over to other cases. Its marks are "crash" or "timeout"; or the
// tensors that are wrong, "nonfinite" if one of them is so, and the checks that failed.
struct Symptom {
  std::set<std::string> marks;

  static Symptom of(const CaseReport& report);

  // Reads what text() writes: "dg dk nonfinite". Throws InputError.
  static Symptom parse(std::string_view text, const Operator& op);
  std::string text() const;

  bool empty() const { return marks.empty(); }
  Symptom operator&(const Symptom& other) const;
  Symptom operator|(const Symptom& other) const;
  Symptom operator-(const Symptom& other) const;

  Symptom tensors() const;
  Symptom checks() const;  // all but the tensors and "nonfinite"
  Symptom outputs(const Operator& op) const;

  // What to follow from case to case: the wrong tensors or, if there are none, the rest.
  Symptom leading() const;

  // A smaller case often shows fewer wrong tensors, so one leading mark in common is enough.
  bool resembles(const Symptom& other) const { return !(leading() & other).empty(); }

  // The marks that this report looked for and does not have.
  Symptom cleared_by(const CaseReport& report) const;

  // The worst ratio of these tensors in the report. Infinite if it is no tensor's fault, or has no ratio.
  double ratio_in(const CaseReport& report) const;
};

}  // namespace fla_verify
