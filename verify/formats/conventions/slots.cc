#include "verify/formats/conventions/slots.h"

#include <algorithm>

#include "reference/core/serving.h"
#include "verify/plugin/strided.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

std::vector<Field> slot_tensors(const Call& call) {
  return filtered(call.arguments(),
                  [](const Field& f) { return f.input != nullptr && holds_slots(*f.input); });
}

bool has_slot(const Call& call, bool (*is_wanted)(double)) {
  return std::ranges::any_of(slot_tensors(call), [&](const Field& field) {
    return std::ranges::any_of(call.tensor(field.name).values(), is_wanted);
  });
}

Tensors with_each_slot(const Call& call, double (*change)(double)) {
  Tensors tensors = call.tensors();
  for (const Field& field : slot_tensors(call)) tensors[field.name] = map_values(tensors[field.name], change);
  return tensors;
}

}  // namespace

bool holds_slots(const InputSpec& input) {
  return input.role == Role::slots ||
         (input.serving && (input.name == kFinalStateIndices || input.name == kTokenStateIndices));
}

bool uses_reserved_slot(const Call& call, const Convention& convention) {
  return convention.value("padding") != "negative" && has_slot(call, [](double n) { return n == 0; });
}

Call with_spare_slot(const Call& call) {
  Tensors changed = with_each_slot(call, [](double n) { return n < 0 ? n : n + 1; });
  for (const Field& pool : call.arguments()) {
    if (!pool.per_sequence() || !is_floating(pool.dtype)) continue;
    const Tensor parts[] = {call.tensor(pool.name).slice(0, 0, 1), call.tensor(pool.name)};
    changed[pool.name] = concatenate(parts, 0);
  }
  return call.with(changed);
}

Tensors spell_slots(const Call& call, const Convention& convention) {
  if (!convention.has("padding=zero")) return call.tensors();
  return with_each_slot(call, [](double n) { return std::max(n, 0.0); });
}

Tensors read_slots(const Call& spelled, const Convention& convention) {
  if (!convention.has("padding=zero")) return spelled.tensors();
  return with_each_slot(spelled, [](double n) { return n > 0 ? n : -1; });
}

Tensors without_scratch(const Call& call, Tensors results, const Convention& convention) {
  if (!convention.has("padding=scratch") || uses_reserved_slot(call, convention) ||
      !has_slot(call, [](double n) { return n < 0; }))
    return results;
  for (const OutputSpec& output : call.op().outputs) {
    if (output.resumes.empty() || !results.contains(output.name)) continue;
    Tensor& pool = results.at(output.name);
    if (pool.size() == 0) continue;
    const Tensor parts[] = {call.tensor(output.resumes).slice(0, 0, 1).cast(pool.dtype()),
                            pool.slice(0, 1, pool.shape()[0])};
    pool = concatenate(parts, 0);
  }
  return results;
}

}  // namespace fla_verify
