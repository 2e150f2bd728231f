#include "fuzz/symptom.h"

#include <algorithm>

namespace fla_verify {

Symptom::Symptom(const CaseReport& report) : status(report.status) {
  if (status != Status::fail) return;
  for (const TensorVerdict& tensor : report.tensors) {
    if (tensor.status == Status::fail) marks.insert(tensor.name);
  }
  if (!marks.empty()) return;
  for (const Finding& finding : report.findings) marks.insert(finding.check);
}

bool Symptom::resembles(const Symptom& other) const {
  const auto shared = [&](const std::string& mark) { return other.marks.contains(mark); };
  return status == other.status && (marks.empty() || std::ranges::any_of(marks, shared));
}

bool Symptom::includes(const Symptom& other) const {
  return status == other.status && std::ranges::includes(marks, other.marks);
}

}  // namespace fla_verify
