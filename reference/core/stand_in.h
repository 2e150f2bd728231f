// For operators that are defined again and again in one process, as in a notebook.
#pragma once

#include <vector>

#include "reference/core/operator.h"

namespace fla_verify {

// As register_operator, but the operator takes the place of any that answers to its name.
const Operator& stand_in(Operator op);

// Goes back to what operators() was earlier. References to the others stay valid.
void restore_operators(std::vector<const Operator*> earlier);

}  // namespace fla_verify
