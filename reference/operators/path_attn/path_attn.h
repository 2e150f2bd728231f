// What the files of path_attn share. The equations are in definition.cc.
#pragma once

#include "reference/core/head.h"

namespace fla_verify::path {

// One head of one sequence, with a row for each token.
template <class Scalar>
struct Inputs {
  Matrix<Scalar> q, k, v, w;
  Vector<Scalar> beta, g;
  double scale;
};

template <class Scalar>
Inputs<Scalar> inputs_of(const Head<Scalar>& head) {
  return {.q = head["q"],
          .k = head["k"],
          .v = head["v"],
          .w = head["w"],
          .beta = head["beta"],
          .g = head.get_or("g", head.length, 1, 0),
          .scale = head.call.number("scale")};
}

// p_j = exp(s_j) / sum_m exp(s_m), and lse = ln sum_m exp(s_m).
template <class Scalar>
struct Softmax {
  Vector<Scalar> p;
  Scalar lse;
};

// The largest logit is taken out first, so that nothing overflows.
template <class Scalar>
Softmax<Scalar> softmax_of(const Vector<Scalar>& s) {
  const double top = s.real().maxCoeff();
  const Vector<Scalar> weights = (s.array() - top).exp();
  const Scalar total = weights.sum();
  return {.p = weights / total, .lse = top + std::log(total)};
}

Matrices<double> oracle(const Head<double>& head);
Matrices<Complex> complex_forward(const Head<Complex>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::path
