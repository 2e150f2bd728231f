// For tokens j < i of one chunk, A_ij = beta_i (k_i . k_j) exp(g_{j+1} + ... + g_i); the rest of A is zero.
// With `invert`, the output is solve_tril's of that.
#pragma once

#include "reference/solve_tril/solve_tril.h"

namespace fla_verify::kkt {

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::kkt
