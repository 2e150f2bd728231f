// Sums of several values across lanes, in fewer shuffles than one warp_sum for each.
#pragma once

#include "gpu/device/numeric.cuh"

namespace fla_verify::gpu {

// Adds each of x[0 .. kCount) across the lanes that differ only in the bits from kHighMask down to kLowMask.
// Each exchange halves the values that a lane keeps: the upper half if it has that bit set, else the lower.
// The sums that it is left with are at the front of x. Once one is left, both partners keep it.
template <int kCount, int kHighMask, int kLowMask = 1>
FLA_DEVICE void fold_lanes(float* x) {
  if constexpr (kHighMask >= kLowMask) {
    if constexpr (kCount == 1) {
      x[0] += shuffle_xor(x[0], kHighMask);
    } else {
      const bool upper = (lane_index() & kHighMask) != 0;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float low = x[i], high = x[i + kCount / 2];
        x[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, kHighMask);
      }
    }
    fold_lanes<(kCount + 1) / 2, kHighMask / 2, kLowMask>(x);
  }
}

}  // namespace fla_verify::gpu
