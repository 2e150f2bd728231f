// PaTH: softmax attention whose position encoding is a product of Householder transforms. For j <= i,
//
//   H_t  = I - beta_t w_t w_t^T
//   s_ij = scale (k_j^T H_{j+1} ... H_i q_i + sum of g_t over j < t <= i)
//   o_i  = sum_j softmax_j(s_ij) v_j        lse_i = ln sum_j exp(s_ij)
//   k_cache_j = H_last ... H_{j+1} k_j
#pragma once

#include "reference/core/head.h"

namespace fla_verify::path {

Matrices<double> oracle(const Head<double>& head);
Matrices<Complex> complex_forward(const Head<Complex>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::path
