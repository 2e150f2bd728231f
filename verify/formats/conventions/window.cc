#include "verify/formats/conventions/window.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/core/evaluate.h"
#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

constexpr int kColumns = 2;  // the axis
constexpr const char* kShortAxis = "W-1";

Tensors edited(const Operator& op, Tensors tensors, const auto& edit) {
  for (const OutputSpec& output : op.outputs) {
    if (output.resumes.empty()) continue;
    for (const std::string& name : {output.name, output.resumes, "d" + output.name, "d" + output.resumes}) {
      if (const auto found = tensors.find(name); found != tensors.end())
        found->second = edit(name, found->second);
    }
  }
  return tensors;
}

Tensor joined_columns(const Tensor& oldest, const Tensor& others) {
  const Tensor parts[] = {oldest.cast(others.dtype()), others};
  return concatenate(parts, kColumns);
}

Tensor zero_column(const Tensor& state) { return {state.dtype(), {state.shape()[0], state.shape()[1], 1}}; }

}  // namespace

bool is_convolution(const Operator& op) {
  const InputSpec* state = op.find_input(Role::state);
  return state != nullptr && state->axes.size() == kColumns + 1 && !is_head_axis(state->axes[1]) &&
         std::ranges::any_of(op.inputs, [&](const InputSpec& input) {
           return input.axes == std::vector(state->axes.begin() + 1, state->axes.end());
         });
}

bool has_short_window(const Operator& op, const Convention& convention) {
  return convention.has("conv_state=short") && is_convolution(find_operator(op.name));
}

int64_t window_width(const Call& call) {
  return call.size(find_operator(call.op().name).find_input(Role::state)->axes.back());
}

void require_short_window(const Call& spelled) {
  if (spelled.size(kShortAxis) == window_width(spelled) - 1) return;
  throw InputError(fmt::format("the states have {} columns, and the weight has {}", spelled.size(kShortAxis),
                               window_width(spelled)),
                   "under conv_state=short a state has one column fewer than the weight.",
                   "add conv_state=full to the convention if it has as many, or save only its last columns.");
}

void shorten_window(Operator& description) {
  description.sizes.push_back({.name = kShortAxis, .option = kShortWindowOption});
  description.options.push_back(
      {.name = kShortWindowOption, .kind = OptionKind::integer, .default_of = [](const Call& call) {
         return static_cast<double>(window_width(call) - 1);
       }});
  for (InputSpec& input : description.inputs) {
    if (input.role == Role::state) input.axes.back() = kShortAxis;
  }
  for (OutputSpec& output : description.outputs) {
    if (!output.resumes.empty()) output.axes.back() = kShortAxis;
  }
}

Tensors without_oldest_column(const Operator& op, Tensors tensors) {
  return edited(op, std::move(tensors), [](const std::string&, const Tensor& state) {
    return state.slice(kColumns, 1, state.shape()[kColumns]);
  });
}

Tensors with_oldest_column_of_zeros(const Operator& op, Tensors tensors) {
  return edited(op, std::move(tensors), [](const std::string&, const Tensor& state) {
    return joined_columns(zero_column(state), state);
  });
}

Tensors with_exact_oldest_column(const Call& call, Tensors results) {
  return edited(call.op(), std::move(results), [&](const std::string& name, const Tensor& state) {
    if (call.op().find_output(name) == nullptr) return joined_columns(zero_column(state), state);
    return joined_columns(evaluate_oracle(call.forward_only()).at(name).slice(kColumns, 0, 1), state);
  });
}

}  // namespace fla_verify
