// What the oracle does to a recurrence's inputs before the recurrence proper, and that step's backward.
#pragma once

#include "reference/core/tape.h"
#include "reference/recurrences/recurrence.h"

namespace fla_verify::recurrences {

// Some tokens of one head, a row each, in the terms of recurrence.h. Their gradients have the same form.
template <class Scalar>
struct Tokens {
  Matrix<Scalar> q;     // normalised if asked for, and scaled
  Matrix<Scalar> x, y;  // address and target
  Matrix<Scalar> g;     // the log decay: one column, or as many as x
  Matrix<Scalar> beta;  // one column, or as many as y
};

// Repeats a single column.
template <class Scalar>
Matrix<Scalar> widened(Matrix<Scalar> values, Index columns) {
  if (values.cols() == columns) return values;
  Matrix<Scalar> wide(values.rows(), columns);
  for (Index t = 0; t < wide.rows(); ++t) wide.row(t).setConstant(values(t, 0));
  return wide;
}

// exp g, for every column of M.
template <class Scalar>
Matrix<Scalar> decays_of(const Tokens<Scalar>& tokens) {
  return widened<Scalar>(tokens.g.array().exp(), tokens.x.cols());
}

template <class Scalar>
Tokens<Scalar> activate(Rule rule, const Head<Scalar>& head, const Chunk& span);

// Adds to `gradients` what the inputs receive from the gradients `d` of the activated `tokens`.
void activate_backward(Rule rule, const Head<double>& head, const Chunk& span, const Tokens<double>& tokens,
                       const Tokens<double>& d, Matrices<double>& gradients);

}  // namespace fla_verify::recurrences
