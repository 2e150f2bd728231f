// solve_tril: (I + A)^-1 for each chunk of C tokens, and zero elsewhere. Only the strictly lower part of each
// chunk of A counts. See docs/kernels/triangular.md.
#pragma once

#include "gpu/error.h"
#include "gpu/tensor.h"

namespace fla_verify::gpu {

struct SolveArgs {
  Input A;           // [B, T, H, C] of any float type; C is 16, 32 or 64
  Input cu_seqlens;  // [N + 1], optional
  Output A_inv;      // [B, T, H, C] of any float type; the backward does not use it
};

struct SolveGradients {
  Input dA_inv;  // [B, T, H, C], optional: absent means zero
  Output dA;     // [B, T, H, C]; zero outside the strictly lower parts
};

// These throw the Error that the call would, without launching anything.
void check(const SolveArgs& args);
void check(const SolveArgs& args, const SolveGradients& gradients);

// Neither needs a workspace.
void solve_tril(const SolveArgs& args, Stream stream);
void solve_tril_backward(const SolveArgs& args, const SolveGradients& gradients, Stream stream);

}  // namespace fla_verify::gpu
