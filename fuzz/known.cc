#include "fuzz/known.h"

#include <algorithm>

#include "verify/cases/chunk.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"

namespace fla_verify {
namespace {

constexpr int64_t kRevealingSize = 16;
constexpr double kLoudestTrace = 3;  // its ratio over that of the fault's own tensors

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

Case with_options_of(Case c, const Case& other) {
  for (const CaseKey& key : case_keys(c.op())) {
    if (key.kind == CaseKey::Kind::option) c.set(key.name, other.text(key.name));
  }
  return with_needs(c);
}

// The listed case, and forms in which its error reaches further or shows more plainly. They have the inputs
// whose gradients are `wanted`.
std::vector<Case> revealing_forms(Case listed, const Symptom& wanted, const Space& space) {
  for (const OptionalTensor& tensor : optional_tensors(listed.op())) {
    if (wanted.marks.contains("d" + tensor.name)) listed.set_present(tensor.name, true);
  }
  const Case wide = with_needs(widened(listed));
  std::vector<Case> forms{wide, lengthened(wide), with_needs(listed)};
  if (find_key(listed.op(), "gate") != nullptr) {
    for (const char* gate : {"weak", "none"}) forms.push_back(lengthened(wide).set("gate", gate));
  }
  std::vector<Case> allowed;
  for (const std::string& dtype : {listed.text("dtype"), std::string("fp16"), std::string("fp32")}) {
    for (Case form : forms) {
      const std::optional<Case> fixed = within(space, form.set("dtype", dtype));
      if (fixed && std::ranges::count(allowed, *fixed) == 0) allowed.push_back(*fixed);
    }
  }
  return allowed;
}

// Adds to the fault's traces those of the `extra` marks that prove to be such: tensors that go wrong in a
// revealing form of `listed`, and by not much more than the fault's own. A gradient's fault explains no
// output.
void seek_traces(KnownFault& fault, const Case& listed, const Symptom& extra, const Space& space,
                 const CheckCase& check) {
  const Operator& op = listed.op();
  Symptom& foreign = fault.foreign[listed.line()];
  Symptom wanted = extra.tensors() - fault.traces - fault.unrecorded - foreign;
  if (fault.symptom.outputs(op).empty()) wanted = wanted - wanted.outputs(op);
  if (wanted.empty() || fault.symptom.tensors().empty()) return;

  double own = 0;  // the worst so far, since it may fade in a longer form
  for (const Case& form : revealing_forms(listed, wanted, space)) {
    if (wanted.empty()) break;
    const CaseReport report = check(form);
    own = std::max(own, fault.symptom.ratio_in(report));
    for (const std::string& mark : (wanted & Symptom::of(report)).marks) {
      if (Symptom{{mark}}.ratio_in(report) <= kLoudestTrace * own) fault.traces.marks.insert(mark);
    }
    wanted = wanted - fault.traces;
  }
  foreign.marks.merge(wanted.marks);
}

}  // namespace

bool shares_trigger(const KnownFault& fault, const Needs& needs) {
  const auto is_met = [&](const Need& need) { return need.remove(fault.listed) != fault.listed; };
  return !needs.needs.empty() && std::ranges::all_of(needs.needs, is_met);
}

bool strays_into(const KnownFault& fault, const Failure& failure, const Case& other) {
  if (fault.needs.needs.empty() || !fault.symptom.resembles(failure.symptom)) return false;
  const Need& need = fault.needs.needs.front();
  return need.remove(failure.at) == failure.at && need.remove(other) != other;
}

void excuse(KnownFault& fault, Failure& failure, const Space& space, const CheckCase& check) {
  const bool wrong_values = !fault.symptom.tensors().empty() && !failure.symptom.tensors().empty();
  if (!wrong_values && (fault.symptom & failure.symptom).empty()) return;

  if (fault.needs.needs.empty()) {
    failure.symptom = failure.symptom - fault.symptom;
    return;
  }

  const Case without = fault.needs.needs.front().remove(failure.at);
  if (without == failure.at || !without.valid()) return;
  const CaseReport report = check(without);
  const Symptom gone = failure.symptom.cleared_by(report);
  for (const Case& listed : {fault.listed, with_options_of(fault.listed, failure.at)})
    seek_traces(fault, listed, gone - fault.symptom, space, check);
  failure.symptom = failure.symptom - (gone & fault.symptom) - (gone & fault.traces);
  if ((failure.symptom - Symptom::of(report)).empty()) failure.at = without;
}

}  // namespace fla_verify
