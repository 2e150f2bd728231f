// Based: causal linear attention with a second-order Taylor kernel. For j <= i,
//
//   s_ij = scale q_i.k_j        a_ij = 1 + s_ij + s_ij^2 / 2
//   z_i  = sum_j a_ij           o_i  = sum_j a_ij v_j,  divided by z_i + 1e-6 if use_norm.
//
// See docs/kernels/based.md.
#pragma once

#include <optional>

#include "gpu/error.h"
#include "gpu/tensor.h"

namespace fla_verify::gpu {

struct BasedArgs {
  Input q;                     // [B, T, HQ, K], K <= 16; bf16, fp16 or fp32
  Input k;                     // [B, T, H, K], of q's type
  Input v;                     // [B, T, H, V], V <= 256, of q's type
  Input cu_seqlens;            // [N + 1], optional
  Output o;                    // [B, T, HQ, V], of q's type
  Output z;                    // [B, T, HQ], fp32; optional, but the backward needs it with use_norm
  std::optional<float> scale;  // K^-1/2 if absent
  bool use_norm = true;
};

// Each has the shape and type of the tensor that it is named for.
struct BasedGradients {
  Input d_o, dz;  // optional: absent means zero
  Output dq, dk, dv;
};

// These throw the Error that the call would, without launching anything.
void check(const BasedArgs& args);
void check(const BasedArgs& args, const BasedGradients& gradients);

// For the current device.
size_t workspace_bytes(const BasedArgs& args);
size_t backward_workspace_bytes(const BasedArgs& args);

void based(const BasedArgs& args, const Workspace& workspace, Stream stream);

// With use_norm, args.o and args.z must hold the forward's results. `saved` is the forward's workspace,
// unchanged since; or it is empty, and the backward takes a little longer to find its contents again.
void based_backward(const BasedArgs& args, const BasedGradients& gradients, const Workspace& saved,
                    const Workspace& workspace, Stream stream);

}  // namespace fla_verify::gpu
