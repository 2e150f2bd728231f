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

#include <algorithm>
#include <string>

#include "reference/recurrences/definition.h"

namespace fla_verify::recurrences {

enum class Rule { linear, delta, oja };

inline std::string gate_name(Rule rule) { return rule == Rule::oja ? "gv" : "g"; }

// Turns a state S into M, or back.
template <class Scalar>
Matrix<Scalar> oriented(Rule rule, const Matrix<Scalar>& state) {
  if (rule == Rule::oja) return state;
  constexpr Index kStrip = 8;  // rows at a time, so that both matrices are visited in whole cache lines
  Matrix<Scalar> turned(state.cols(), state.rows());
  for (Index first = 0; first < state.rows(); first += kStrip) {
    const Index last = std::min(first + kStrip, state.rows());
    for (Index j = 0; j < state.cols(); ++j) {
      for (Index i = first; i < last; ++i) turned(j, i) = state(i, j);
    }
  }
  return turned;
}

// M from the named state, or zero if that is absent.
template <class Scalar>
Matrix<Scalar> memory_from(Rule rule, const Head<Scalar>& head, const std::string& state) {
  if (head.has(state)) return oriented(rule, head[state]);
  const Index K = head.call.size("K"), V = head.call.size("V");
  return rule == Rule::oja ? Matrix<Scalar>::Zero(K, V) : Matrix<Scalar>::Zero(V, K);
}

// Room for `o` and for the gradients of all inputs but the state, filled with zeros.
template <class Scalar>
Matrices<Scalar> zero_results(const Head<Scalar>& head) {
  Matrices<Scalar> results;
  results["o"].setZero(head.length, head.call.size("V"));
  if (!head.call.backward()) return results;
  for (const InputSpec& input : head.call.op().inputs) {
    if (!head.has(input.name) || input.role == Role::state) continue;
    results["d" + input.name].setZero(head[input.name].rows(), head[input.name].cols());
  }
  return results;
}

Matrices<double> oracle(Rule rule, const Definition& definition, const Head<double>& head);
Matrices<Complex> complex_forward(Rule rule, const Definition& definition, const Head<Complex>& head);

Matrices<double> chunked(Rule rule, const Head<double>& head, Tape& tape);

}  // namespace fla_verify::recurrences
