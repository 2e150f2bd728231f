// Based: linear attention whose kernel is the second-order Taylor series of exp. For j <= i,
//
//   s_ij = scale q_i.k_j        a_ij = 1 + s_ij + s_ij^2 / 2
//   z_i  = sum_j a_ij           o_i  = sum_j a_ij v_j, divided by z_i + 1e-6 if use_norm
#pragma once

#include "reference/core/head.h"

namespace fla_verify::taylor {

inline constexpr double kEpsilon = 1e-6;

Matrices<double> oracle(const Head<double>& head);
Matrices<Complex> complex_forward(const Head<Complex>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::taylor
