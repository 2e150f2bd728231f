
#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "verify/formats/files/binding_steps.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

// Leaves out the rate, and every tensor and option that needs it.
void drop_activation(Bound& bound, const std::string& rate) {
  const auto needs_rate = [&](const auto& spec) { return contains(spec.needs, rate); };
  std::vector<std::string> dropped;
  for (const InputSpec& spec : bound.op->inputs) {
    if (spec.name != rate && !needs_rate(spec)) continue;
    for (const std::string& name : {spec.name, "d" + spec.name}) {
      if (bound.contents.tensors.erase(name) > 0) dropped.push_back(name);
      bound.origins.erase(name);
    }
  }
  for (const OptionSpec& spec : bound.op->options) {
    if (needs_rate(spec) && bound.contents.metadata.erase(spec.name) > 0) dropped.push_back(spec.name);
  }
  if (!dropped.empty())
    bound.notes.push_back(
        fmt::format("{} is false, so these are not used: {}", kGateInKernel, quoted_list(dropped)));
}

// One for each head of the gate. Its bias, whose first axis counts them, is not asked: it may be flat.
Tensor zero_rate(const Bound& bound, const InputSpec& gate) {
  const Tensor& tensor = bound.contents.tensors.at(gate.name);
  const auto heads = std::ranges::find(gate.axes, bound.op->wide_heads) - gate.axes.begin();
  return {DType::fp32, {heads < tensor.rank() ? tensor.shape()[heads] : 1}};
}

}  // namespace

void apply_gate_flag(Bound& bound, bool rate_is_none) {
  const auto flag = bound.contents.metadata.extract(kGateInKernel);
  if (!flag) return;
  const std::string& rate = bound.op->find_input(Role::gate_rate)->name;
  if (flag.mapped() == "false") return drop_activation(bound, rate);
  const InputSpec& gate = *bound.op->find_input(Role::gate);
  if (bound.contents.tensors.contains(rate) || !bound.contents.tensors.contains(gate.name)) return;
  if (!rate_is_none) {
    throw InputError(fmt::format("{} is true, but there is no {}", kGateInKernel, rate),
                     fmt::format("the kernel activates {} with it.", gate.name),
                     fmt::format("save it too, or pass --map {}= if the call had none.", rate));
  }
  bound.contents.tensors[rate] = zero_rate(bound, gate);
  bound.notes.push_back(
      fmt::format("{} is true and the call had no {}, which is read as 0", kGateInKernel, rate));
}

void restore_gate_shapes(Bound& bound) {
  Tensors& tensors = bound.contents.tensors;
  const InputSpec* rate = bound.op->find_input(Role::gate_rate);
  if (rate == nullptr || !tensors.contains(rate->name)) return;
  const int64_t heads = tensors.at(rate->name).size();
  for (const InputSpec* spec : {rate, bound.op->find_input(Role::gate_bias)}) {
    if (spec == nullptr) continue;
    for (const std::string& name : {spec->name, "d" + spec->name}) {
      const auto found = tensors.find(name);
      if (found == tensors.end() || found->second.rank() == std::ssize(spec->axes)) continue;
      Tensor& tensor = found->second;
      if (heads == 0 || tensor.size() % heads != 0) continue;
      const Shape shape = spec->axes.size() == 1 ? Shape{tensor.size()} : Shape{heads, tensor.size() / heads};
      bound.notes.push_back(fmt::format("{} has shape {}, and is read as [{}] = {}", name,
                                        to_string(tensor.shape()), fmt::join(spec->axes, ", "),
                                        to_string(shape)));
      tensor = tensor.reshaped(shape);
    }
  }
}

}  // namespace fla_verify
