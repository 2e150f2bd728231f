// An operator's description as a convention changes it. The copies live as long as the program.
#pragma once

#include <string>
#include <vector>

#include "reference/core/call.h"
#include "verify/formats/conventions/convention.h"

namespace fla_verify {

// The first of the two neighbouring axes that head_first=true or state=vk exchanges in a tensor, or -1.
// `stored_states` is whether it is a serving output, such as the state after each token.
int exchanged_axis(const std::vector<std::string>& axes, bool stored_states, bool head_first, bool v_first);

// What the oracle evaluates: the registry's, with the convention's l2 norm.
const Operator& judged_description(const Operator& op, const Convention& convention);

// What the kernel is called with: its axes in the convention's order, its scale, its padding index, and
// the values that stand for absent inputs.
const Operator& kernel_description(const Operator& op, const Convention& convention);

// A call of one description, from the tensors and options of a call of another.
Call described_by(const Operator& description, const Tensors& tensors, Options options);

// A name for any description, by which another process finds the same one.
std::string description_key(const Operator& op);
const Operator& find_description(const std::string& key);

}  // namespace fla_verify
