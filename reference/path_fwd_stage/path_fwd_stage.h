// PaTH's pass over earlier blocks. It resumes an online softmax that has so far seen each query's own block.
// Query i starts with x = q_i, acc = o_i and l = L_i. For each block before its own, latest first:
//
//   p_j  = 2^(scale log2(e) (x.k_j + g_cumsum_i - g_cumsum_j) - M_i)      for j in the block
//   acc += sum_j p_j v_j        l += sum_j p_j        x -= sum_j (x.w1_j) w2_j
//
// Then o_new = acc / l and L_new = log2(l) + M_i. The largest exponent stands in for M_i, so nothing
// overflows.
#pragma once

#include "reference/core/head.h"

namespace fla_verify::path_stage {

Matrices<double> oracle(const Head<double>& head);
Matrices<Complex> complex_forward(const Head<Complex>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::path_stage
