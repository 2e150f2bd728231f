#include "verify/check/triage/symptom.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "reference/tensor/error.h"
#include "verify/check/checker/checker.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

constexpr const char* kNonFinite = "nonfinite";

// The checks that run only on a case that is right so far.
bool is_law(const std::string& mark) { return mark == "copies" || contains(law_names(), mark); }

std::vector<std::string> marks_besides_tensors() {
  std::vector<std::string> marks{kNonFinite, "crash", "timeout", "error", "memory", "missing", "copies"};
  append(marks, law_names());
  return marks;
}

Symptom without(Symptom symptom, const auto& test) {
  std::erase_if(symptom.marks, test);
  return symptom;
}

}  // namespace

Symptom Symptom::of(const CaseReport& report) {
  Symptom symptom;
  if (!is_failure(report.status)) return symptom;
  if (report.status != Status::fail) return {{std::string(name_of(report.status))}};
  for (const TensorVerdict& tensor : report.tensors) {
    if (tensor.status != Status::fail) continue;
    symptom.marks.insert(tensor.name);
    if (tensor.test == "finite") symptom.marks.insert(kNonFinite);
  }
  for (const Finding& finding : report.findings) symptom.marks.insert(finding.check);
  return symptom;
}

Symptom Symptom::parse(std::string_view text, const Operator& op) {
  std::vector<std::string> choices = marks_besides_tensors();
  for (const OutputSpec& output : op.outputs) choices.push_back(output.name);
  for (const InputSpec& input : op.inputs) choices.push_back("d" + input.name);

  Symptom symptom;
  std::string spaced(text);
  std::ranges::replace(spaced, ',', ' ');
  for (const std::string& word : words_of(spaced)) {
    if (!contains(choices, word)) {
      throw InputError(fmt::format("the case is said to fail with '{}'.", word),
                       fmt::format("that is no result of {}, and no other way to fail.", op.name),
                       suggest(word, choices));
    }
    symptom.marks.insert(word);
  }
  if (symptom.empty()) {
    throw InputError("nothing follows '->'.", "what the case fails with belongs there.",
                     "write it as in '-> dk dv' or '-> crash', or leave the arrow out.");
  }
  return symptom;
}

std::string Symptom::text() const { return joined(marks, " "); }

Symptom Symptom::operator&(const Symptom& other) const { return *this - (*this - other); }

Symptom Symptom::operator|(const Symptom& other) const {
  Symptom both = *this;
  both.marks.insert(other.marks.begin(), other.marks.end());
  return both;
}

Symptom Symptom::operator-(const Symptom& other) const {
  return without(*this, [&](const std::string& mark) { return other.marks.contains(mark); });
}

Symptom Symptom::tensors() const {
  return without(
      *this, [others = marks_besides_tensors()](const std::string& mark) { return contains(others, mark); });
}

Symptom Symptom::checks() const { return *this - tensors() - Symptom{{kNonFinite}}; }

Symptom Symptom::outputs(const Operator& op) const {
  return without(*this, [&](const std::string& mark) { return op.find_output(mark) == nullptr; });
}

Symptom Symptom::leading() const { return tensors().empty() ? *this : tensors(); }

Symptom Symptom::cleared_by(const CaseReport& report) const {
  if (report.status == Status::pass) return *this;
  const bool finished = report.status == Status::fail || report.status == Status::inconclusive;
  if (!finished || report.tensors.empty()) return {};
  Symptom cleared = *this - of(report);
  for (const TensorVerdict& tensor : report.tensors) {
    if (tensor.status != Status::pass) cleared.marks.erase(tensor.name);
  }
  return without(cleared,
                 [&](const std::string& mark) { return is_law(mark) && !contains(report.checks, mark); });
}

double Symptom::ratio_in(const CaseReport& report) const {
  double worst = 0;
  for (const TensorVerdict& tensor : report.tensors) {
    if (marks.contains(tensor.name)) worst = std::max(worst, severity(tensor));
  }
  return tensors().empty() ? std::numeric_limits<double>::infinity() : worst;
}

}  // namespace fla_verify
