// The online softmax of a warpgroup's 64 queries.
#pragma once

#include "gpu/device/product.cuh"
#include "gpu/device/rows.cuh"

namespace fla_verify::gpu {

// The queries' rows of a head that is kTiles x 64 channels wide.
template <int kTiles>
using HeadRows = Fragment[kTiles];

// logits_ij = row_scale_i dots_ij + column_bias_j
template <int kBlocks>
FLA_DEVICE void find_logits(Accumulator (&logits)[kBlocks], const Accumulator (&dots)[kBlocks],
                            const float (&row_scale)[2], const float* column_bias) {
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) {
    const Accumulator bias = broadcast_columns(column_bias + 16 * n);
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i)
      logits[n].x[i] = fmaf(dots[n].x[i], row_scale[row_half(i)], bias.x[i]);
  }
}

FLA_DEVICE void round_to(Accumulator& rounded, const Accumulator& block) { rounded = block; }

template <class T>
FLA_DEVICE void round_to(OperandA<T>& rounded, const Accumulator& block) {
  rounded = to_a<T>(block);
}

// An online softmax in base 2. A lane has two rows, and its own share of their totals. The logit of (i, j) is
// logits_ij + row_bias_i;  a row bias of -inf leaves that row as it is.
//
// Few blocks of keys raise a row's maximum by much, so none is searched for it at first. Only a row whose
// weights then come out too large gets a new maximum, and is weighed again.
template <int kTiles>
struct Softmax {
  HeadRows<kTiles> sum;
  float total[2];
  float maximum[2];

  // Starts with the first block of keys.
  template <class Weight, int kBlocks>
  FLA_DEVICE void begin(Weight (&weights)[kBlocks], const Accumulator (&logits)[kBlocks],
                        const float (&row_bias)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) maximum[half] = largest(logits, half) + row_bias[half];
    exponentiate(weights, total, logits, row_bias);
  }

  // Finds a later block's weights. No product may be writing `sum`.
  template <class Weight, int kBlocks>
  FLA_DEVICE void weigh(Weight (&weights)[kBlocks], const Accumulator (&logits)[kBlocks],
                        const float (&row_bias)[2]) {
    float added[2];
    exponentiate(weights, added, logits, row_bias);
    accept(weights, added, logits, row_bias);
  }

  // The part of `weigh` that leaves `sum` alone, and the rest.
  template <class Weight, int kBlocks>
  FLA_DEVICE void exponentiate(Weight (&weights)[kBlocks], float (&added)[2],
                               const Accumulator (&logits)[kBlocks], const float (&row_bias)[2]) const {
    const float shift[2] = {maximum[0] - row_bias[0], maximum[1] - row_bias[1]};
    powers_of_two(weights, added, [&](int n, int i) { return logits[n].x[i] - shift[row_half(i)]; });
  }

  template <class Weight, int kBlocks>
  FLA_DEVICE void accept(Weight (&weights)[kBlocks], float (&added)[2], const Accumulator (&logits)[kBlocks],
                         const float (&row_bias)[2]) {
    if (any_too_large(added)) [[unlikely]]
      weigh_again(weights, added, logits, row_bias);
    total[0] += added[0];
    total[1] += added[1];
  }

  // The same two for logits that are `scale` times `dots`, in one instruction fewer for each weight. Both
  // change `dots`. Its first block is scaled beforehand, so that ptxas can move it out of the weights' way.
  template <class Weight, int kBlocks>
  FLA_DEVICE void exponentiate_dots(Weight (&weights)[kBlocks], float (&added)[2],
                                    Accumulator (&dots)[kBlocks], float scale,
                                    const float (&row_bias)[2]) const {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) dots[0].x[i] = fmaf(dots[0].x[i], scale, 0.0F);
    powers_of_two(weights, added, [&](int n, int i) {
      return fmaf(dots[n].x[i], n > 0 ? scale : 1.0F, row_bias[row_half(i)] - maximum[row_half(i)]);
    });
  }

  // A row that keeps its maximum keeps its exponents too, and so its bits.
  template <class Weight, int kBlocks>
  FLA_DEVICE void accept_dots(Weight (&weights)[kBlocks], float (&added)[2], Accumulator (&dots)[kBlocks],
                              float scale, const float (&row_bias)[2]) {
    if (any_too_large(added)) [[unlikely]] {
      float shift[2], bias[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool raised = is_too_large(added[half]);
        shift[half] = raised ? 0.0F : row_bias[half] - maximum[half];
        bias[half] = raised ? row_bias[half] : maximum[half];
      }
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) {
#pragma unroll
        for (int i = 0; i < Accumulator::kSize; ++i)
          dots[n].x[i] = fmaf(dots[n].x[i], n > 0 ? scale : 1.0F, shift[row_half(i)]);
      }
      weigh_again(weights, added, dots, bias);
    }
    total[0] += added[0];
    total[1] += added[1];
  }

  // Divides `sum` by the totals, and gives the logarithms of the rows' whole weights.
  FLA_DEVICE void finish(float (&log_total)[2]) {
    float inverse[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float whole = warp_sum<4>(total[half]);
      inverse[half] = 1.0F / whole;
      log_total[half] = log2f(whole) + maximum[half];
    }
    scale_rows(sum, inverse);
  }

 private:
  static constexpr float kMostAdded = 32.0F;  // twice that of 16 logits at the maximum

  static FLA_DEVICE bool is_too_large(float added) { return warp_max<4>(added) > kMostAdded; }
  static FLA_DEVICE bool any_too_large(const float (&added)[2]) {
    return ballot(fmaxf(added[0], added[1]) > kMostAdded) != 0;
  }

  // weights = 2^exponent, and their sums.
  template <class Weight, int kBlocks, class Exponent>
  static FLA_DEVICE void powers_of_two(Weight (&weights)[kBlocks], float (&added)[2], Exponent exponent) {
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      Accumulator block;
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) {
        block.x[i] = fast_exp2(exponent(n, i));
        added[row_half(i)] = n == 0 && i == 2 * row_half(i) ? block.x[i] : added[row_half(i)] + block.x[i];
      }
      round_to(weights[n], block);
    }
  }

  template <class Weight, int kBlocks>
  FLA_DEVICE void weigh_again(Weight (&weights)[kBlocks], float (&added)[2],
                              const Accumulator (&logits)[kBlocks], const float (&row_bias)[2]) {
    float keep[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = largest(logits, half) + row_bias[half];
      const float raised = is_too_large(added[half]) ? top : maximum[half];
      keep[half] = fast_exp2(maximum[half] - raised);
      maximum[half] = raised;
      total[half] *= keep[half];
    }
    scale_rows(sum, keep);
    exponentiate(weights, added, logits, row_bias);
  }

  template <int kBlocks>
  static FLA_DEVICE float largest(const Accumulator (&logits)[kBlocks], int half) {
    float top = -INFINITY;
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      const float* x = logits[n].x + 2 * half;
      top = fmaxf(top, fmaxf(fmaxf(x[0], x[1]), fmaxf(x[4], x[5])));
    }
    return warp_max<4>(top);
  }
};

}  // namespace fla_verify::gpu
