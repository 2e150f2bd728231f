// Dumps of the calls that a layer makes around its recurrence: a convolution, or a norm.
#include <fmt/format.h>

#include "verify/formats/conventions/window.h"
#include "verify/formats/files/binding_steps.h"

namespace fla_verify {
namespace {

void reshape(Bound& bound, const std::string& name, const Shape& shape) {
  Tensor& tensor = bound.contents.tensors.at(name);
  bound.notes.push_back(
      fmt::format("{} has shape {}, and is read as {}", name, to_string(tensor.shape()), to_string(shape)));
  tensor = tensor.reshaped(shape);
}

// A depthwise Conv1d keeps its weight as [D, 1, W].
void squeeze_weights(Bound& bound) {
  for (const auto& [name, tensor] : bound.contents.tensors) {
    const Shape shape = tensor.shape();
    if (shape.size() != 3 || shape[1] != 1 || axes_of(*bound.op, name, 2).empty()) continue;
    reshape(bound, name, {shape[0], shape[2]});
  }
}

// Only the weight tells the channels from the tokens, and the width of a full state.
void infer_convolution_convention(Bound& bound) {
  const Tensors& tensors = bound.contents.tensors;
  Shape x, weight;
  for (const auto& [name, tensor] : tensors) {
    const std::vector<std::string> axes = axes_of(*bound.op, name, tensor.rank());
    if (axes.size() == 2) weight = tensor.shape();
    if (axes.size() == 3 && axes[1] == "T") x = tensor.shape();
  }
  if (x.empty() || weight.empty()) return;
  const auto infer = [&](const char* setting) {
    const Convention stated = convention_of(bound.contents.metadata);
    if (stated.has(setting)) return;
    bound.contents.metadata[kConventionKey] = stated.with(setting).text();
    bound.notes.push_back(fmt::format("by their shapes, the tensors are read with {}", setting));
  };
  if (x[1] == weight[0] && x[2] != weight[0]) infer("channels=first");
  for (const auto& [name, tensor] : tensors) {
    const std::vector<std::string> axes = axes_of(*bound.op, name, tensor.rank());
    if (axes.size() == 3 && axes[0] == "N" && tensor.shape()[2] == weight[1] - 1) infer("conv_state=short");
  }
}

// A norm is called on [B, T, heads, D], and takes each head for one more row.
void merge_heads_into_tokens(Bound& bound) {
  for (const auto& [name, tensor] : bound.contents.tensors) {
    const Shape shape = tensor.shape();
    const std::vector<std::string> axes = axes_of(*bound.op, name, 3);
    if (shape.size() == 4 && !axes.empty() && axes[1] == "T")
      reshape(bound, name, {shape[0], shape[1] * shape[2], shape[3]});
  }
}

}  // namespace

void restore_layer_shapes(Bound& bound) {
  const Operator& op = *bound.op;
  if (is_convolution(op)) {
    squeeze_weights(bound);
    infer_convolution_convention(bound);
  } else if (!op.has_axis("H") && !op.has_axis("N") && op.find_input(Role::offsets) == nullptr) {
    merge_heads_into_tokens(bound);
  }
}

}  // namespace fla_verify
