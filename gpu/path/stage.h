// path_fwd_stage: PaTH's pass over earlier blocks. Query i starts with x = q_i, acc = o_i and l = L_i. For
// each block before its own, latest first, with j over that block:
//
//   p_j  = 2^(scale log2(e) (x.k_j + g_cumsum_i - g_cumsum_j) - M_i)
//   acc += sum_j p_j v_j          l += sum_j p_j          x -= sum_j (x.w1_j) w2_j
//
// Then o_new = acc / l and L_new = log2(l) + M_i. See docs/kernels/path.md.
#pragma once

#include <optional>

#include "gpu/error.h"
#include "gpu/tensor.h"

namespace fla_verify::gpu {

// Any mix of float types works. The tensor cores are used when k and v share a 16-bit type, and w1 and w2
// both have that type or are both fp16.
struct PathStageArgs {
  Input q;                     // [B, T, HQ, K], K <= 128
  Input k;                     // [B, T, H, K]
  Input v;                     // [B, T, H, V], V <= 128
  Input w1, w2;                // [B, T, H, K]
  Input o;                     // [B, T, HQ, V], fp32
  Input L, M;                  // [B, T, HQ], fp32; L > 0
  Input g_cumsum;              // [B, T, HQ], optional
  Input cu_seqlens;            // [N + 1], optional
  Output o_new;                // [B, T, HQ, V], of v's type
  Output L_new;                // [B, T, HQ], fp32
  std::optional<float> scale;  // K^-1/2 if absent
  int block_size = 64;         // 32 or 64
};

// Throws the Error that the call would, without launching anything.
void check(const PathStageArgs& args);

// Needs no workspace.
void path_fwd_stage(const PathStageArgs& args, Stream stream);

}  // namespace fla_verify::gpu
