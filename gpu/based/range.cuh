// Whether the fused kernels can be trusted with a call in fp16.
//
// Their scale factors keep every feature's error below about 2^-36 of the largest feature. So a weight a_ij
// errs by that times (scale max|q| max|k|)^2, while it is at least 1/2 itself. That bound is far above every
// real score if q and k are large in different channels. Where it is too high, the segment kernels, whose
// operands have fp32's range, make the results again. The host cannot see the values, so they are always
// launched.
#pragma once

#include "gpu/device/scaling.cuh"
#include "gpu/device/sequences.cuh"

namespace fla_verify::gpu::based_attention {

// The largest magnitudes in q and in k, each in parts.
struct Peaks {
  static constexpr int kParts = 128;
  float q[kParts], k[kParts];

  // A whole warp asks. The floor also bounds scale times either tensor alone, as scale_factors_of_chunk
  // needs.
  FLA_DEVICE bool suit_fusion(float scale) const {
    constexpr float kFloor = 0x1p-9F, kLargestScore = 0x1p7F;
    float of_q = kFloor, of_k = kFloor;
#pragma unroll
    for (int part = 0; part < kParts; part += kWarpSize) {
      of_q = fmaxf(of_q, q[part + lane_index()]);
      of_k = fmaxf(of_k, k[part + lane_index()]);
    }
    return fabsf(scale) * warp_largest(of_q) * warp_largest(of_k) <= kLargestScore;
  }
};

void launch_peaks(const Input& q, const Input& k, const Sequences& sequences, Peaks* peaks, Stream stream);

}  // namespace fla_verify::gpu::based_attention
