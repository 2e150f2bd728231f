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

// An online softmax in base 2. A lane has two rows, and its own share of their totals.
template <int kTiles>
struct Softmax {
  HeadRows<kTiles> sum;
  float total[2];
  float maximum[2];

  // Turns dots into weights. The logit of (i, j) is  row_scale_i dots_ij + row_bias_i + column_bias_j;  a row
  // bias of -inf leaves that row as it is. No product may be writing `sum`.
  template <int kBlocks>
  FLA_DEVICE void weigh(Accumulator (&dots)[kBlocks], const float (&row_scale)[2], const float (&row_bias)[2],
                        const float* column_bias) {
    float keep[2];
    find_logits(dots, dots, row_scale, column_bias);
    exponentiate(dots, row_bias, keep);
    rescale(keep);
  }

  // The part of `weigh` that leaves `sum` alone. `rescale` must follow, with the factors given in `keep`.
  template <int kBlocks>
  FLA_DEVICE void exponentiate(Accumulator (&dots)[kBlocks], const float (&row_bias)[2], float (&keep)[2]) {
    float top[2] = {-INFINITY, -INFINITY}, shift[2];
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) top[row_half(i)] = fmaxf(top[row_half(i)], dots[n].x[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(maximum[half], warp_max<4>(top[half]) + row_bias[half]);
      keep[half] = fast_exp2(maximum[half] - raised);
      maximum[half] = raised;
      shift[half] = raised - row_bias[half];
    }
    float added[2] = {};
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) {
        dots[n].x[i] = fast_exp2(dots[n].x[i] - shift[row_half(i)]);
        added[row_half(i)] += dots[n].x[i];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) total[half] = fmaf(total[half], keep[half], added[half]);
  }

  FLA_DEVICE void rescale(const float (&keep)[2]) {
    if (ballot(keep[0] != 1.0F || keep[1] != 1.0F) != 0) scale_rows(sum, keep);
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
};

}  // namespace fla_verify::gpu
