#include "verify/formats/conventions/translate.h"

#include <algorithm>

#include "verify/formats/conventions/descriptions.h"
#include "verify/formats/conventions/gates.h"
#include "verify/formats/conventions/slots.h"
#include "verify/formats/conventions/window.h"
#include "verify/plugin/strided.h"

namespace fla_verify {
namespace {

enum class Way { spell, read };

const std::string kScale = scale_option().name;

// A query that the kernel normalises cannot carry the scale, which is then simply 1.
Call with_folded_scale(const Call& call) {
  const InputSpec* query = call.op().find_input(Role::query);
  if (query == nullptr || !call.holds(kScale)) return call;
  const double scale = !query->raw_when.empty() && call.holds(query->raw_when) ? 1 : call.number(kScale);
  return call.with({{query->name, map_values(call.tensor(query->name), [=](double q) { return scale * q; })}})
      .with_option(kScale, "1");
}

// The kernel's wide head j reads narrow head j mod H, as our wide head (j mod H) ratio + j / H does.
Tensor reorder_heads(const Call& call, const Field& field, const Tensor& tensor, Way way) {
  const int64_t narrow = call.size("H"), ratio = call.group_size();
  const int axis = field.axis(call.op().wide_heads);
  if (axis < 0 || ratio == 1) return tensor;
  std::vector<int64_t> order(call.wide_heads());
  for (int64_t h = 0; h < std::ssize(order); ++h) {
    order[h] = way == Way::spell ? h % narrow * ratio + h / narrow : h % ratio * narrow + h / ratio;
  }
  return tensor.take(axis, order);
}

// Exchanges the two neighbouring axes that the convention has the other way round, if there are any.
Tensor reorder_axes(const Operator& op, const Field& field, const Tensor& tensor,
                    const Convention& convention) {
  const auto axes_in = [&](const Operator& description) -> const std::vector<std::string>& {
    return field.input != nullptr ? description.find_input(field.input->name)->axes
                                  : description.find_output(field.output->name)->axes;
  };
  const std::vector<std::string>& own = axes_in(find_operator(op.name));
  const auto differing = std::ranges::mismatch(own, axes_in(kernel_description(op, convention))).in1;
  if (own.end() - differing < 2) return tensor;  // a short window only renames the last
  return exchange_axes(tensor, static_cast<int>(differing - own.begin()));
}

Tensors rearranged(const Call& call, Tensors tensors, const Convention& convention, Way way) {
  for (auto& [name, tensor] : tensors) {
    const Field& field = *call.find_field(name);
    if (way == Way::read) tensor = reorder_axes(call.op(), field, tensor, convention);
    if (convention.has("heads=tiled")) tensor = reorder_heads(call, field, tensor, way);
    if (way == Way::spell) tensor = reorder_axes(call.op(), field, tensor, convention);
  }
  return tensors;
}

Tensors with_gate_gradient(const Call& call, Tensors results, const Convention& convention, Way way) {
  const Field* gate = respelled_gate(call, convention);
  const auto found = gate == nullptr ? results.end() : results.find("d" + gate->name);
  if (found == results.end()) return results;
  const auto convert = way == Way::spell ? spell_gate_gradient : read_gate_gradient;
  found->second = convert(call, call.tensor(gate->name), found->second, convention);
  return results;
}

}  // namespace

Call expressible(const Call& given, const Convention& convention) {
  Call call = described_by(judged_description(given.op(), convention), given.tensors(), given.options());
  if (convention.has("scale=folded")) call = with_folded_scale(call);
  if (uses_reserved_slot(call, convention)) call = with_spare_slot(call);
  if (has_short_window(call.op(), convention))
    call =
        call.with(with_oldest_column_of_zeros(call.op(), without_oldest_column(call.op(), call.tensors())));
  const Field* gate = respelled_gate(call, convention);
  if (gate == nullptr) return call;
  return call.with({{gate->name, expressible_gate(call, call.tensor(gate->name), convention)}});
}

std::string obstacle(const Call& call, const Convention& convention) {
  if (const OptionSpec* scale = call.op().find_option(kScale); scale != nullptr && call.holds(kScale)) {
    const double value = call.number(kScale);
    if (convention.has("scale=fixed") && scale->default_of != nullptr && value != scale->default_of(call))
      return "the convention fixes the scale";
    if (convention.has("scale=folded") && value != 1) return "the convention has no scale";
  }
  if (has_short_window(call.op(), convention) && window_width(call) == 1)
    return "the convention has no state for a width of 1";
  return uses_reserved_slot(call, convention) ? "the convention reserves slot 0" : "";
}

Call spell_call(const Call& call, const Convention& convention) {
  Tensors tensors = spell_slots(call, convention);
  if (const Field* gate = respelled_gate(call, convention)) {
    tensors[gate->name] = spell_gate(call, tensors[gate->name], convention);
  }
  if (has_short_window(call.op(), convention)) tensors = without_oldest_column(call.op(), tensors);
  return described_by(kernel_description(call.op(), convention),
                      rearranged(call, tensors, convention, Way::spell), call.options());
}

Call read_spelled_call(const Call& spelled, const Convention& convention) {
  Tensors tensors = read_slots(spelled, convention);
  for (auto& [name, tensor] : tensors)
    tensor = reorder_axes(spelled.op(), *spelled.find_field(name), tensor, convention);
  if (has_short_window(spelled.op(), convention)) {
    require_short_window(spelled);
    tensors = with_oldest_column_of_zeros(spelled.op(), tensors);
  }
  const Call call = described_by(judged_description(spelled.op(), convention), tensors, spelled.options());
  for (auto& [name, tensor] : tensors) {
    if (convention.has("heads=tiled"))
      tensor = reorder_heads(call, *call.find_field(name), tensor, Way::read);
  }
  if (const Field* gate = respelled_gate(call, convention)) {
    tensors[gate->name] = read_gate(call, tensors[gate->name], convention);
  }
  return call.with(tensors);
}

Tensors spell_results(const Call& call, const Tensors& results, const Convention& convention) {
  const Tensors kept =
      has_short_window(call.op(), convention) ? without_oldest_column(call.op(), results) : results;
  return rearranged(call, with_gate_gradient(call, kept, convention, Way::spell), convention, Way::spell);
}

Tensors read_results(const Call& call, const Tensors& spelled, const Convention& convention) {
  const Tensors whole =
      has_short_window(call.op(), convention) ? with_exact_oldest_column(call, spelled) : spelled;
  const Tensors results = without_scratch(call, rearranged(call, whole, convention, Way::read), convention);
  return with_gate_gradient(call, results, convention, Way::read);
}

bool same_arguments(const Call& a, const Call& b) {
  const auto same = [](const auto& x, const auto& y) {
    return x.first == y.first && x.second.identical(y.second);
  };
  return a.options() == b.options() && std::ranges::equal(a.tensors(), b.tensors(), same);
}

}  // namespace fla_verify
