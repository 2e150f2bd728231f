// scaled_dot_kkt: for tokens j < i of one chunk of C tokens,
//
//   A[i, j mod C] = beta_i (k_i . k_j) exp(g_{j+1} + ... + g_i),
//
// and 0 for j >= i. See docs/kernels/triangular.md.
#pragma once

#include "gpu/error.h"
#include "gpu/tensor.h"

namespace fla_verify::gpu {

struct KktArgs {
  Input k;           // [B, T, H, K], K <= 256
  Input beta;        // [B, T, HV]
  Input g;           // [B, T, HV], optional: each token's log decay, from -inf to 0
  Input cu_seqlens;  // [N + 1], optional
  Output A;          // [B, T, HV, C] of any float type; C is 16, 32 or 64
};

// Throws the Error that the call would, without touching the GPU.
void check(const KktArgs& args);

// Needs no workspace.
void scaled_dot_kkt(const KktArgs& args, Stream stream);

}  // namespace fla_verify::gpu
