// What the definition of a recurrence is given. Each of the six, in reference/operators/NAME/definition.cc,
// says what one token does to the state S, a K x V matrix. token_loop.h repeats that along a sequence.
#pragma once

#include "reference/recurrences/token_loop.h"

namespace fla_verify::recurrences {

// One token of one head, after any l2 norm, gate activation or sigmoid that the call asks for. Its gradients
// have the same form.
//
//   q, k   [K]
//   v      [V]
//   g      the log of the decay: [1] for a gate per head, or else one for each channel
//   beta   [1], or [K] in Oja's rule
template <class Scalar>
using Token = Vectors<Scalar, 5>;

// Advances S over the token and returns its output o. Scalar is double for values, and Complex for the
// derivatives that check the backward.
template <class Scalar>
using Forward = Vector<Scalar>(const Token<Scalar>& token, double scale, Matrix<Scalar>& S);

// Returns the token's gradients, given the states on either side of it and the cotangent of o. dS arrives as
// the cotangent of S_after, and leaves as that of S_before.
using Backward = Token<double>(const Token<double>& token, double scale, const Matrix<double>& S_before,
                               const Matrix<double>& S_after, const Vector<double>& d_o, Matrix<double>& dS);

struct Definition {
  Forward<double>* forward;
  Forward<Complex>* complex_forward;
  Backward* backward;
};

extern const Definition kGatedOjaRule, kDeltaRule, kGatedDeltaRule, kKda, kSimpleGla, kGla;

}  // namespace fla_verify::recurrences
