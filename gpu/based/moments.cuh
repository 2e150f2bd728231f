// The part of a state that belongs to no value column: that of the 1 beside v, or of the e beside do. It is a
// quadratic form in the own side's x, so it needs no features:
//
//   sum_t c_t (s_t + s_t^2 / 2) = scale x.first + scale^2 / 2  x^T second x          s_t = scale x.y_t
//
// with c = 1 going forward, and c = r e in reverse.
#pragma once

#include "gpu/based/features.cuh"

namespace fla_verify::gpu::based_attention {

struct alignas(16) Moments {
  Tile<float, kChannels, kChannels, 0> second;  // sum of c y y^T
  float first[kChannels];                       // sum of c y

  // From the sum of c times one feature.
  FLA_DEVICE void set(int slot, int channel, float sum) {
    if (slot == 0) {
      first[channel] = sum;
    } else if (!is_constant(slot, channel)) {
      const int partner = partner_channel(slot, channel);
      second(channel, partner) = sum;
      second(partner, channel) = sum;
    }
  }

  // scale first + factor scale^2 x second. With factor = 1 it is the form's gradient, and with 1/2 its
  // product with x is the form's value.
  FLA_DEVICE Accumulator slope(const Pieces<1, Fp16>& x, float scale, float factor) const {
    return slope(split<2>(join(x)), scale, factor);
  }

  template <int kPieces>
  FLA_DEVICE Accumulator slope(const Pieces<kPieces>& x, float scale, float factor) const {
    constexpr int kOwnPieces = kPieces > 2 ? kPieces : 2;
    const Pieces<kOwnPieces> matrix = split<kOwnPieces>(load_block(second, 0, 0));
    Accumulator product = {};
    for_each_pair<kOwnPieces>([&](int i, int j) {
      if (i < kPieces) mma(product, x.piece[i], to_b(matrix.piece[j]));
    });
    const Accumulator linear = broadcast_columns(first);
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i)
      product.x[i] = scale * fmaf(product.x[i], factor * scale, linear.x[i]);
    return product;
  }
};

}  // namespace fla_verify::gpu::based_attention
