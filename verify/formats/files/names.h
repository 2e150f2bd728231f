// What the names in a dump mean to an operator.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/core/operator.h"

namespace fla_verify {

// The last part of a nested name: "q" for "kwargs.q" and for "layer3/q".
std::string leaf_of(std::string_view name);

// The operator's name for a dump's tensor, if it has one. It knows the description's aliases in any case,
// the spellings of a gradient (dq, d_q, grad_q, q_grad, q.grad, grads.q), and the members of a returned
// tuple (output.0, grad_output.1). Positional arguments have none: their order differs between kernels.
std::optional<std::string> tensor_meaning(const Operator& op, std::string_view name);

// The options that a name sets. use_qk_l2norm_in_kernel sets two.
std::vector<const OptionSpec*> option_meaning(const Operator& op, std::string_view name);

// Every tensor name of the operator: inputs, outputs, cotangents and gradients.
std::vector<std::string> tensor_names(const Operator& op);

// An argument of other people's kernels that stands for several of an operator's options.
struct SharedArgument {
  std::string name;  // the first alias that these options share: "use_qk_l2norm_in_kernel"
  std::vector<const OptionSpec*> options;
};

std::vector<SharedArgument> shared_arguments(const Operator& op);

}  // namespace fla_verify
