#pragma once

#include "reference/recurrences/activations.h"

namespace fla_verify::recurrences {

// The gradients of some tokens, given the memory M before them and the cotangent of what they read. dM enters
// as the cotangent of the memory after them, and leaves as that of M.
Tokens<double> backward(Rule rule, const Tokens<double>& tokens, const Matrix<double>& M,
                        const Matrix<double>& d_o, Matrix<double>& dM);

}  // namespace fla_verify::recurrences
