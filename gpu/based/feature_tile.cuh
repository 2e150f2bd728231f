// What one chunk of the other side adds to a running state, as a factor for the tensor cores.
#pragma once

#include "gpu/based/sweep.cuh"

namespace fla_verify::gpu::based_attention {

// A column for each token: r phi(y), and below it in reverse c y and c, with c = r e.
enum FeatureRow { kRowsCY = kFeatures, kRowsC = kRowsCY + kChannels, kFeatureRows = kRowsC + kChannels };

template <class T>
using FeatureTile = SwizzledTile<T, kFeatureRows>;

// Going forward r and c are 1, and y is in range as it is.
template <class T, bool kReverse>
FLA_DEVICE constexpr bool is_scaled(Part part) {
  return kNeedsScaling<T> && (kReverse || part == kQuadratic);
}

template <bool kReverse>
FLA_DEVICE void post_maxima(Maxima& maxima, const Accumulator& y, const float (&r)[2], const float (&c)[2]) {
  ScaleFactors largest = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float weight = fabsf(r[half]), size = lane_largest(y, half);
    const ScaleFactors own = {
        {weight, weight * size, weight * size * size, fabsf(c[half]) * fmaxf(size, 1.0F)}};
#pragma unroll
    for (int part = 0; part < kParts; ++part) largest.of[part] = fmaxf(largest.of[part], own.of[part]);
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (is_scaled<Fp16, kReverse>(Part(part))) maxima.post(Part(part), largest.of[part]);
  }
}

// The floors keep a state of 2^31 tokens finite in any chunk's scale factors. What they flush is too small
// for any fp16 result while scale times the own side stays below 2^17.
template <bool kReverse>
FLA_DEVICE ScaleFactors scale_factors_of_chunk(const Maxima& maxima) {
  constexpr ScaleFactors kLeast = {{0x1p-78F, 0x1p-62F, 0x1p-46F, 0x1p-46F}};
  ScaleFactors scale_factors = no_scaling();
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (is_scaled<Fp16, kReverse>(Part(part)))
      scale_factors.of[part] = coarse_scale_factor_for(maxima.read(Part(part)), kLeast.of[part]);
  }
  return scale_factors;
}

template <class T>
FLA_DEVICE void store_slots(FeatureTile<T> (&target)[1], const RoundedFeatures<1, T>& features) {
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot)
    store_pieces<true>(target, 16 * slot, first_row(), features.slot(slot));
}

// By a warpgroup, of which each warp has the y of its 16 tokens. Only fp16 uses the scale factors and the
// barrier.
template <bool kReverse, class T>
FLA_DEVICE void store_features(FeatureTile<T> (&target)[1], ScaleFactors& scale_factors,
                               const Pieces<1, T>& y, const Others<1, 1, T>& others, Maxima& maxima,
                               int barrier) {
  Accumulator values = join(y);
  float r[2], c[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    r[half] = kReverse ? others.r[first_row() + lane_row(half)] : 1.0F;
    c[half] = kReverse ? r[half] * others.e[first_row() + lane_row(half)] : 0.0F;
  }
  if constexpr (kNeedsScaling<T>) {
    post_maxima<kReverse>(maxima, values, r, c);
    RoundedFeatures<1, T> features(values, {row_largest(values, 0), row_largest(values, 1)});
    sync_named(barrier, kWarpgroupSize);
    const ScaleFactors chosen = scale_factors_of_chunk<kReverse>(maxima);
    if (thread_index() % kWarpgroupSize == 0) scale_factors = chosen;
    float weight[kDegrees][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int degree = 0; degree < kDegrees; ++degree)
        weight[degree][half] = r[half] * inverse(chosen.of[degree]);
      c[half] *= inverse(chosen.of[kMoments]);
    }
    features.weigh_degrees(values, weight);
    store_slots(target, features);
  } else {
    store_slots(target, kReverse ? RoundedFeatures<1, T>(y, r) : RoundedFeatures<1, T>(y));
  }
  if constexpr (kReverse) {
    scale_rows(values, c);
    store_pieces<true>(target, kRowsCY, first_row(), split<1, T>(values));
    const uint32_t upper = pack<T>(c[0], c[0]), lower = pack<T>(c[1], c[1]);
    store_pieces<true>(target, kRowsC, first_row(), Pieces<1, T>{{{{upper, lower, upper, lower}}}});
  }
}

}  // namespace fla_verify::gpu::based_attention
