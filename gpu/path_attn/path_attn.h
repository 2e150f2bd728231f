// path_attn: softmax attention whose position encoding is a product of Householder transforms. For j <= i,
//
//   H_t  = I - beta_t w_t w_t^T
//   s_ij = scale (k_j^T H_{j+1} ... H_i q_i + sum of g_t over j < t <= i)
//   o_i  = sum_j softmax_j(s_ij) v_j        lse_i = ln sum_j exp(s_ij)
//   k_cache_j = H_last ... H_{j+1} k_j
//
// Reruns match bit for bit, in both directions. See docs/kernels/path-attention.md.
#pragma once

#include <optional>

#include "gpu/error.h"
#include "gpu/tensor.h"

namespace fla_verify::gpu {

struct PathAttnArgs {
  Input q;                     // [B, T, HQ, K], K <= 128
  Input k;                     // [B, T, H, K], of q's type
  Input v;                     // [B, T, H, V], of q's type, V <= 128
  Input w;                     // [B, T, H, K], fp32, unit rows
  Input beta;                  // [B, T, H], in [0, 2]
  Input g;                     // [B, T, HQ], optional
  Input cu_seqlens;            // [N + 1], optional
  Output o;                    // [B, T, HQ, V], of q's type
  Output lse;                  // [B, T, HQ], fp32; optional unless a backward follows
  Output k_cache;              // [B, T, H, K], of q's type, optional
  std::optional<float> scale;  // K^-1/2 if absent
};

// Each gradient has the shape and the type of its tensor. An absent cotangent is zero, and an absent gradient
// is not written.
struct PathAttnGradients {
  Input d_o, dlse;
  Output dq, dk, dv, dw, dbeta, dg;
};

// These throw the Error that the call would, without launching anything.
void check(const PathAttnArgs& args);
void check(const PathAttnArgs& args, const PathAttnGradients& gradients);

size_t workspace_bytes(const PathAttnArgs& args);
size_t backward_workspace_bytes(const PathAttnArgs& args);

void path_attn(const PathAttnArgs& args, const Workspace& workspace, Stream stream);

// Reads the inputs, `o` and `lse`; nothing else is kept from the forward.
void path_attn_backward(const PathAttnArgs& args, const PathAttnGradients& gradients,
                        const Workspace& workspace, Stream stream);

}  // namespace fla_verify::gpu
