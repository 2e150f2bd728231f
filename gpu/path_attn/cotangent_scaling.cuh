// The backward rounds  ds = p scale (do.v - do.o + dlse),  which can outgrow fp16 while every gradient fits.
// It is linear in do and dlse, so in fp16 it divides both by a scale factor, and multiplies its results by
// that. Each sequence and key head has its own, which is 1 unless ds could overflow.
#pragma once

#include "gpu/device/scaling.cuh"
#include "gpu/path_attn/problem.cuh"

namespace fla_verify::gpu::path_attention {

// A whole warp asks, with the key_entry of the sequence's first block.
FLA_DEVICE float cotangent_scale_factor(const Problem& p, int64_t first_entry, int blocks) {
  if (p.largest == nullptr) return 1.0F;
  LargestRows most{};
#pragma unroll 1
  for (int block = lane_index(); block < blocks; block += kWarpSize) {
    const LargestRows own = p.largest[first_entry + block];
    most = {fmaxf(most.v, own.v), fmaxf(most.d_o, own.d_o), fmaxf(most.dlse, own.dlse)};
  }
  // No row of o is longer than the longest of v.
  return scale_factor_for(
      fabsf(p.scale) * (2 * warp_largest(most.d_o) * warp_largest(most.v) + warp_largest(most.dlse)), 1.0F);
}

template <class T>
FLA_DEVICE float cotangent_scale_factor(const Problem& p, const Place& at) {
  return kNeedsScaling<T> ? cotangent_scale_factor(p, p.key_entry(at, 0), at.blocks) : 1.0F;
}

}  // namespace fla_verify::gpu::path_attention
