// What the two kernels of path_fwd_stage share.
#pragma once

#include "gpu/device/sequences.cuh"

namespace fla_verify::gpu::path_stage {

inline constexpr int kMaxHeadSize = 128;

struct StageParams {
  GlobalTensor q, k, v, w1, w2, o, L, M, g_cumsum, o_new, L_new;
  Sequences sequences;
  int group;  // HQ / H
  int block_size;
  float logit_scale;  // scale log2(e)

  // A block's queries. Late ones have the most keys to visit, so they start first.
  FLA_DEVICE Chunk queries(int tile) const {
    return sequences.chunk((static_cast<int>(gridDim.x) - 1 - block_index()) / q.rows, tile);
  }
  FLA_DEVICE int query_head() const { return block_index() % q.rows; }
  int64_t blocks(int tile) const { return sequences.chunk_slots(tile) * q.rows; }
};

// The running maximum to resume from. A small L is moved into it, or weights that matter beside L could
// underflow. L and o are then to be multiplied by 2^(M - maximum).
FLA_DEVICE float resumed_maximum(float L, float M) {
  return L < 0x1p-4F ? M + fmaxf(floorf(fast_log2(L)), -120.0F) : M;
}

void launch_tensor_stage(const StageParams& params, Stream stream);
void launch_plain_stage(const StageParams& params, Stream stream);

}  // namespace fla_verify::gpu::path_stage
