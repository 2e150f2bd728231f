// What the oracle does to a recurrence's inputs before the recurrence proper, and that step's backward.
#pragma once

#include "reference/recurrences/recurrence.h"

namespace fla_verify::recurrences {

// A Token in each row. Their gradients have the same form.
template <class Scalar>
struct Tokens {
  Matrix<Scalar> q, k, v, g, beta;
};

// An absent gate becomes 0, and an absent beta 1.
template <class Scalar>
Tokens<Scalar> activate(Rule rule, const Head<Scalar>& head);

// The inputs' gradients by name, from the gradients `d` of the activated `tokens`.
Matrices<double> activate_backward(Rule rule, const Head<double>& head, const Tokens<double>& tokens,
                                   Tokens<double> d);

}  // namespace fla_verify::recurrences
