#include "verify/check/triage/known.h"

#include <algorithm>
#include <set>

#include "reference/tensor/chunk.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr int64_t kRevealingSize = 16;

// Small head sizes made larger. Unequal ones stay so.
Case widened(const Case& c) {
  Case wide = c;
  for (const AxisSpec& axis : c.op().sizes) {
    const int64_t size = c.size(axis.name);
    const auto is_smaller = [&](const AxisSpec& other) { return c.size(other.name) < size; };
    const int64_t wanted = kRevealingSize * (1 + std::ranges::count_if(c.op().sizes, is_smaller));
    if (axis.option.empty() && size < kRevealingSize) wide.set(axis.name, nearest_size(axis, wanted));
  }
  return wide;
}

// Each sequence continued to just short of its next chunk edge.
Case lengthened(const Case& c) {
  return with_each_length(c, [](int64_t n) { return n == 0 ? 0 : n - n % kUsualChunk + kUsualChunk - 1; });
}

// The case with one more option or optional input, through which an error may reach another gradient.
std::vector<Case> with_one_more(const Case& c) {
  std::vector<Case> forms;
  for (const CaseKey& key : case_keys(c.op())) {
    if (key.kind == CaseKey::Kind::option && !key.serving && c.is_default(key.name) && !key.choices.empty())
      forms.push_back(with_needs(Case(c).set(key.name, key.choices.back())));
  }
  for (const OptionalTensor& tensor : optional_tensors(c.op())) {
    if (!tensor.serving()) forms.push_back(with_needs(Case(c).set_present(tensor.name, true)));
  }
  return forms;
}

std::vector<Case> revealing_forms(const Case& c, bool few_shapes) {
  const Case wide = widened(c), plain = lengthened(wide);
  std::vector<Case> forms{wide, plain};
  if (find_key(c.op(), "gate") != nullptr) {
    for (const char* gate : {"weak", "none"}) forms.push_back(Case(plain).set("gate", gate));
  }
  if (few_shapes) return forms;
  for (const Case& form : std::vector(forms)) {
    for (const char* dtype : {"fp16", "fp32"}) forms.push_back(Case(form).set("dtype", dtype));
  }
  append(forms, with_one_more(wide));
  return forms;
}

bool is_in_reach(const KnownFault& fault, const Case& c) {
  return unmet_need(fault.needs, fault.recorded, c) == nullptr;
}

// What an entry answers for, of these marks. With no record, its fault may also reach other tensors in the
// revealing forms, but an output only if it spoils one in its own case.
Symptom answered(KnownFault& fault, const Symptom& marks, const Space& space, const CheckCase& check) {
  if (fault.recorded || (marks - fault.symptom).empty() || fault.symptom.tensors().empty())
    return marks & fault.symptom;
  if (!fault.revealed) {
    const Operator& op = fault.listed.op();
    Symptom all;
    for (const CaseReport& form : check_revealing_forms(fault.listed, space, false, check))
      all = all | one_fault_in(form, fault.symptom);
    if (fault.symptom.outputs(op).empty()) all = all - all.outputs(op);
    fault.revealed = all - all.checks() - fault.others;
  }
  return marks & (fault.symptom | *fault.revealed);
}

}  // namespace

std::vector<CaseReport> check_revealing_forms(const Case& failing, const Space& space, bool few_shapes,
                                              const CheckCase& check) {
  std::vector<CaseReport> reports;
  std::set<std::string> seen{failing.line()};
  for (const Case& form : revealing_forms(failing, few_shapes)) {
    const std::optional<Case> fixed = within(space, form);
    if (fixed && seen.insert(fixed->line()).second) reports.push_back(check(*fixed));
  }
  return reports;
}

const Need* unmet_need(const Needs& needs, bool recorded, const Case& c) {
  return first_where(needs.needs, [&](const Need& need) {
    const bool counts = &need == &needs.needs.front() || (recorded && !need.may_only_reveal);
    return counts && !need.is_met_by(c);
  });
}

bool outgrows(const KnownFault& fault, const Failure& failure) {
  return !(beyond(fault.extents, failure.shown) & failure.symptom).empty();
}

bool strays_into(const KnownFault& fault, const Failure& failure, const Case& other) {
  if (fault.needs.needs.empty() || !fault.symptom.resembles(failure.symptom)) return false;
  return !is_in_reach(fault, failure.at) && is_in_reach(fault, other);
}

void excuse(KnownFault& fault, Failure& failure, const Space& space, const CheckCase& check) {
  const std::vector<Need>& needs = fault.needs.needs;
  if (needs.empty())
    failure.symptom = failure.symptom - (fault.symptom - beyond(fault.extents, failure.shown));
  if (!is_in_reach(fault, failure.at)) return;

  // A plain case may still show the fault without its first need, and then loses the others in turn.
  const bool has_all =
      std::ranges::all_of(needs, [&](const Need& need) { return need.is_met_by(failure.at); });
  Case without = failure.at;
  const ErrorExtents shown = failure.shown;
  for (const Need& need : needs) {
    if (answered(fault, failure.symptom, space, check).empty()) return;
    without = need.remove(without);
    if (!without.valid()) return;
    const CaseReport report = check(without);
    const Symptom cleared = failure.symptom.cleared_by(report) - beyond(fault.extents, shown, report);
    failure.symptom = failure.symptom - answered(fault, cleared, space, check);

    // What is left moves by one step only: a case stripped of more may be too bare for another entry to
    // judge.
    if (&need == &needs.front() && (failure.symptom - Symptom::of(report)).empty()) {
      failure.at = without;
      if (!need.may_only_reveal) failure.shown = extents_of(report);  // else it would show less of the same
    }
    if (!has_all) return;
  }
}

}  // namespace fla_verify
