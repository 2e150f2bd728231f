// scaled_dot_kkt: for tokens j < i of one chunk of C tokens,
//
//   A[i, j mod C] = beta_i (k_i . k_j) exp(g_{j+1} + ... + g_i),
//
// and 0 for j >= i. With `invert` the result is solve_tril of that. See docs/kernels/triangular.md.
#pragma once

#include "gpu/error.h"
#include "gpu/tensor.h"

namespace fla_verify::gpu {

struct KktArgs {
  Input k;              // [B, T, H, K], K <= 256
  Input beta;           // [B, T, HV]
  Input g;              // [B, T, HV], optional: each token's log decay, from -inf to 0
  Input cu_seqlens;     // [N + 1], optional
  Output A;             // [B, T, HV, C] of any float type; C is 16, 32 or 64
  bool invert = false;  // A then receives (I + A)^-1
};

// Each has the shape of the tensor that it is named for. dk has k's type; the others may have any float type.
struct KktGradients {
  Input dA;  // optional: absent means zero
  Output dk, dbeta;
  Output dg;  // needed if g is present
};

// These throw the Error that the call would, without launching anything.
void check(const KktArgs& args);
void check(const KktArgs& args, const KktGradients& gradients);

// Neither needs a workspace. The backward reads only the shape of args.A.
void scaled_dot_kkt(const KktArgs& args, Stream stream);
void scaled_dot_kkt_backward(const KktArgs& args, const KktGradients& gradients, Stream stream);

}  // namespace fla_verify::gpu
