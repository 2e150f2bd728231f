#pragma once

#include "reference/recurrences/activations.h"
#include "reference/recurrences/bands.h"

namespace fla_verify::recurrences {

// What the forward keeps of a span of tokens. The backward recomputes the rest.
template <class Scalar>
struct Checkpoint {
  std::span<Tile<Scalar>> M;  // its bands before the first token
  AlongRows<Scalar> errors;   // y - M x after forgetting, or y under the linear rule
};

// The gradients of a span's tokens. dM arrives as the cotangent of the memory after them, and leaves as that
// of the memory before.
Tokens<double> backward(Rule rule, const Tokens<double>& tokens, Checkpoint<double> kept,
                        const Matrix<double>& d_o, Bands<double>& dM);

}  // namespace fla_verify::recurrences
