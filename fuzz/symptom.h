#pragma once

#include <set>
#include <string>

#include "verify/report/report.h"

namespace fla_verify {

// How a case failed, as far as that carries over to other cases.
struct Symptom {
  Status status = Status::pass;
  std::set<std::string> marks;  // the tensors that are wrong; or, if none is, the checks that failed

  explicit Symptom(const CaseReport& report);

  // A smaller case often shows fewer wrong tensors, so one in common is enough.
  bool resembles(const Symptom& other) const;
  bool includes(const Symptom& other) const;
};

}  // namespace fla_verify
