// The parts of the recurrences' specs that other operators have too. Each adds its inputs and options.
#pragma once

#include <string>
#include <vector>

#include "reference/recurrences/recurrence.h"

namespace fla_verify::recurrences {

enum class Gate { none, per_head, per_channel };

// q, k and v, with their heads and sizes, the scale and the l2 norms.
void add_tokens(Operator& op, Rule rule);

// The gate, and the weights that activate a raw one.
void add_gate(Operator& op, Rule rule, Gate gate);

struct StateSpec {
  std::vector<std::string> axes;
  std::string like;                                // the main input whose type it has; it is fp32 without one
  std::vector<std::string> aliases, slot_aliases;  // besides the usual ones
};

// initial_state and final_state, packing, and a pool. The operator must have its main output already.
void add_state(Operator& op, const StateSpec& state);

// The output o and a K x V state, with all that serving engines do to it.
void add_matrix_state(Operator& op, Rule rule);

}  // namespace fla_verify::recurrences
