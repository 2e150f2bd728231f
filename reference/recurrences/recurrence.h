// This folder holds what the six recurrences share: their spec, their activations, the oracle's loop over
// tokens and one noise model. Each has its own definition, in reference/operators/NAME/.
//
// The noise model treats the six as one. For each token a memory M decays, learns to answer an address x with
// a target y, and is read:
//
//   M <- M diag(exp g)
//   u  = y   or   beta (y - M x)
//   M <- M + u x^T
//
//   rule     operators                            M     x   y   u                o
//   linear   simple_gla, gla                      S^T   k   v   y                M (scale q)
//   delta    delta_rule, gated_delta_rule, kda    S^T   k   v   beta (y - M x)   M (scale q)
//   oja      gated_oja_rule                       S     v   k   beta (y - M x)   M^T (scale q)
//
// So a gate per channel always acts on M's columns, and a beta per channel on its rows.
#pragma once

#include <string>

#include "reference/recurrences/definition.h"

namespace fla_verify::recurrences {

enum class Rule { linear, delta, oja };

inline std::string gate_name(Rule rule) { return rule == Rule::oja ? "gv" : "g"; }

// A Token in each row. Their gradients have the same form.
template <class Scalar>
struct Tokens {
  Matrix<Scalar> q, k, v, g, beta;
};

// What the oracle does to the inputs before the recurrence proper. An absent gate becomes 0, and an absent
// beta 1.
template <class Scalar>
Tokens<Scalar> activate(Rule rule, const Head<Scalar>& head);

// The inputs' gradients by name, from the gradients `d` of the activated `tokens`.
Matrices<double> activate_backward(Rule rule, const Head<double>& head, const Tokens<double>& tokens,
                                   Tokens<double> d);

Matrices<double> oracle(Rule rule, const Definition& definition, const Head<double>& head);
Matrices<Complex> complex_forward(Rule rule, const Definition& definition, const Head<Complex>& head);

Matrices<double> chunked(Rule rule, const Head<double>& head, Tape& tape);

}  // namespace fla_verify::recurrences
