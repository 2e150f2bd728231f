// Keeps operands inside fp16's range. A scale factor is a power of two that a block of operands is divided by
// before it is rounded, and that their product's fp32 sums are multiplied by. That is exact. bf16 needs none.
#pragma once

#include <type_traits>

#include "gpu/device/rows.cuh"

namespace fla_verify::gpu {

template <class T>
inline constexpr bool kNeedsScaling = std::is_same_v<T, Fp16>;

FLA_DEVICE float inverse(float scale_factor) {
  return __uint_as_float(0x7f000000U - __float_as_uint(scale_factor));
}

// The scale factor that puts `largest`, which is not negative, just below 2^15, unless that is less than
// `least`. Elements down to 2^-28 of the largest then keep all their bits.
FLA_DEVICE float scale_factor_for(float largest, float least) {
  return fmaxf(__uint_as_float(__float_as_uint(largest) & 0x7f800000U) * 0x1p-14F, least);
}

// The same, but 1 for all that fp16 holds well, so that blocks of ordinary values agree on their scale
// factor.
FLA_DEVICE float usual_scale_factor_for(float largest) {
  return scale_factor_for(largest, largest >= 0x1p-6F ? 1.0F : largest >= 0x1p-18F ? 0x1p-12F : 0x1p-24F);
}

// Multiplies sums by a ratio of scale factors, which is 1 for a type that has none.
template <class T, class Blocks>
FLA_DEVICE void convert(Blocks& sums, float ratio) {
  if constexpr (kNeedsScaling<T>) scale_rows(sums, {ratio, ratio});
}

// The largest magnitude among the lane's elements of one of its rows.
FLA_DEVICE float lane_largest(const Accumulator& block, int half) {
  const float* x = block.x + 2 * half;
  return fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[4]), fabsf(x[5])));
}

template <class Blocks, int kCount>
FLA_DEVICE float lane_largest(const Blocks (&blocks)[kCount], int half) {
  float largest = lane_largest(blocks[0], half);
#pragma unroll
  for (int n = 1; n < kCount; ++n) largest = fmaxf(largest, lane_largest(blocks[n], half));
  return largest;
}

// Of both its rows.
template <class Blocks>
FLA_DEVICE float lane_largest(const Blocks& blocks) {
  return fmaxf(lane_largest(blocks, 0), lane_largest(blocks, 1));
}

// Of the whole row.
template <class Blocks>
FLA_DEVICE float row_largest(const Blocks& blocks, int half) {
  return warp_max<4>(lane_largest(blocks, half));
}

// As warp_max, in one instruction, for values that are neither negative nor NaN.
FLA_DEVICE float warp_largest(float value) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(value)));
#else
  return warp_max(value);
#endif
}

// The same over the first kWarps warps, which `barrier` joins. Another must come before `shares` is reused.
template <int kWarps, class Barrier>
FLA_DEVICE float block_largest(float value, float (&shares)[kWarps], Barrier barrier) {
  value = warp_largest(value);
  if (lane_index() == 0) shares[warp_index()] = value;
  barrier();
  return warp_largest(shares[lane_index() % kWarps]);
}

}  // namespace fla_verify::gpu
