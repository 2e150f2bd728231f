#include "fuzz/known.h"

#include <algorithm>
#include <set>

#include "verify/cases/chunk.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"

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
Case lengthened(Case c) {
  std::vector<int64_t> lengths = c.lengths();
  for (int64_t& length : lengths) {
    if (length > 0) length += kUsualChunk - 1 - length % kUsualChunk;
  }
  set_sequences(c, lengths);
  return c;
}

// The case with one more option or optional input, through which an error may reach another gradient.
std::vector<Case> with_one_more(const Case& c) {
  std::vector<Case> forms;
  for (const CaseKey& key : case_keys(c.op())) {
    if (key.kind == CaseKey::Kind::option && c.is_default(key.name) && !key.choices.empty())
      forms.push_back(with_needs(Case(c).set(key.name, key.choices.back())));
  }
  for (const OptionalTensor& tensor : optional_tensors(c.op()))
    forms.push_back(with_needs(Case(c).set_present(tensor.name, true)));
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
  std::ranges::copy(with_one_more(wide), std::back_inserter(forms));
  return forms;
}

// A case must have the first need, and under a record every other that is surely part of the fault.
bool is_in_reach(const KnownFault& fault, const Case& c) {
  const std::vector<Need>& needs = fault.needs.needs;
  return std::ranges::all_of(needs, [&](const Need& need) {
    const bool counts = &need == &needs.front() || (fault.recorded && !need.may_only_reveal);
    return !counts || need.is_met_by(c);
  });
}

// What an entry answers for, of these marks. With no record that is all of them, provided that its fault has
// one of them, and spoils an output if they do.
Symptom answered(KnownFault& fault, const Symptom& marks, const Space& space, const CheckCase& check) {
  const Operator& op = fault.listed.op();
  const auto covers = [&](const Symptom& own) {
    return !(own & marks).empty() && (marks.outputs(op).empty() || !own.outputs(op).empty());
  };
  if (fault.recorded) return marks & fault.symptom;
  if (covers(fault.symptom)) return marks;
  if (fault.symptom.tensors().empty() || marks.tensors().empty()) return marks & fault.symptom;
  if (!fault.revealed) fault.revealed = wrong_when_revealed(fault.listed, space, false, check);
  return covers(fault.symptom | *fault.revealed) ? marks : marks & fault.symptom;
}

}  // namespace

Symptom wrong_when_revealed(const Case& failing, const Space& space, bool few_shapes,
                            const CheckCase& check) {
  Symptom wrong;
  std::set<std::string> seen{failing.line()};
  for (const Case& form : revealing_forms(failing, few_shapes)) {
    const std::optional<Case> fixed = within(space, form);
    if (fixed && seen.insert(fixed->line()).second)
      wrong.marks.merge(Symptom::of(check(*fixed)).tensors().marks);
  }
  return wrong;
}

bool strays_into(const KnownFault& fault, const Failure& failure, const Case& other) {
  if (fault.needs.needs.empty() || !fault.symptom.resembles(failure.symptom)) return false;
  return !is_in_reach(fault, failure.at) && is_in_reach(fault, other);
}

void excuse(KnownFault& fault, Failure& failure, const Space& space, const CheckCase& check) {
  const std::vector<Need>& needs = fault.needs.needs;
  if (needs.empty()) failure.symptom = failure.symptom - fault.symptom;
  if (!is_in_reach(fault, failure.at)) return;

  // A plain case may still show the fault without its first need, and then loses the others in turn.
  const bool has_all =
      std::ranges::all_of(needs, [&](const Need& need) { return need.is_met_by(failure.at); });
  Case without = failure.at;
  for (const Need& need : needs) {
    if (answered(fault, failure.symptom, space, check).empty()) return;
    without = need.remove(without);
    if (!without.valid()) return;
    const CaseReport report = check(without);
    failure.symptom = failure.symptom - answered(fault, failure.symptom.cleared_by(report), space, check);

    // What is left moves by one step only: a case stripped of more may be too bare for another entry to
    // judge.
    if (&need == &needs.front() && (failure.symptom - Symptom::of(report)).empty()) failure.at = without;
    if (!has_all) return;
  }
}

}  // namespace fla_verify
