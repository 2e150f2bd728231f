// Products of scalar decays over a tile of 64 tokens, to fp32 accuracy for any gates down to -inf.
//
// exp(G_i - G_j) from a plain fp32 running sum G loses the small gates that follow a large one. So each gate
// is clamped where its exponential is already zero, and split into a multiple of 2^-8, whose sums are exact,
// and a remainder below 2^-9.
#pragma once

#include "gpu/device/global.cuh"

namespace fla_verify::gpu {

struct GateSums {
  static constexpr int kTokens = 2 * kWarpSize;
  static constexpr float kLowestGate = -128.0F;

  float2 sums[kTokens];  // the coarse part and the remainder

  // One warp calls this, lane l with the gates of tokens 2l and 2l + 1.
  FLA_DEVICE void fill(float even_gate, float odd_gate) {
    const float2 even = split(even_gate), odd = split(odd_gate);
    const float2 total = {warp_prefix_sum(even.x + odd.x), warp_prefix_sum(even.y + odd.y)};
    sums[2 * lane_index()] = {total.x - odd.x, total.y - odd.y};
    sums[2 * lane_index() + 1] = total;
  }

  // The decay from token j to token i >= j.
  FLA_DEVICE float decay(int i, int j) const {
    return fast_exp2(((sums[i].x - sums[j].x) + (sums[i].y - sums[j].y)) * kLog2E);
  }

  // From before the first token through token i.
  FLA_DEVICE float decay_through(int i) const { return fast_exp2((sums[i].x + sums[i].y) * kLog2E); }

  static FLA_DEVICE float2 split(float gate) {
    const float clamped = gate < kLowestGate ? kLowestGate : gate;
    const float coarse = rintf(clamped * 256.0F) * (1.0F / 256.0F);
    return {coarse, clamped - coarse};
  }
};

}  // namespace fla_verify::gpu
