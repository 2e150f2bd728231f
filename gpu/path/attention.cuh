// The steps of PaTH's attention loop, for one warpgroup and its 64 queries. A kernel orders them and owns the
// pipeline that feeds them; a `start_` step only issues its products, so that other steps can overlap it.
//
// A head is kPanels x 64 channels wide, and a block of keys is one panel for each.
#pragma once

#include "gpu/device/rows.cuh"
#include "gpu/device/warpgroup.cuh"

namespace fla_verify::gpu::path {

template <int kPanels>
using HeadRows = Accumulator[kPanels][kPanelBlocks];

template <class T, int kBlocks>
FLA_DEVICE void round_rows(OperandA<T> (&rounded)[kBlocks], const Accumulator (&rows)[kBlocks]) {
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) rounded[n] = to_a<T>(rows[n]);
}

template <class T, int kPanels>
FLA_DEVICE void round_rows(OperandA<T> (&rounded)[kPanels][kPanelBlocks], const HeadRows<kPanels>& rows) {
#pragma unroll
  for (int p = 0; p < kPanels; ++p) round_rows(rounded[p], rows[p]);
}

// dots[i, j] = x_i . block_j
template <class T, int kPanels, int kKeys>
FLA_DEVICE void start_dots(Accumulator (&dots)[kKeys / 16], OperandA<T> (&x)[kPanels][kPanelBlocks],
                           const Panel<T, kKeys> (&block)[kPanels]) {
  begin_products(x);
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n)
      warpgroup_mma<Over::kColumns>(dots, x[p][n], block[p], 0, 16 * n, p + n > 0);
  }
  commit_products();
}

// sum_i += sum_j weights[i, j] block_j
template <class T, int kPanels, int kKeys>
FLA_DEVICE void start_mix(HeadRows<kPanels>& sum, OperandA<T> (&weights)[kKeys / 16],
                          const Panel<T, kKeys> (&block)[kPanels]) {
  begin_products(sum, weights);
#pragma unroll
  for (int n = 0; n < kKeys / 16; ++n) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p)
      warpgroup_mma<Over::kRows>(sum[p], weights[n], block[p], 16 * n, 0, true);
  }
  commit_products();
}

// Scales each query by a power of two, so that its largest channel lies in [8, 16) and fp16 operands neither
// overflow nor underflow. `undo` gets the inverse factors.
template <int kPanels>
FLA_DEVICE void normalize_rows(HeadRows<kPanels>& x, float (&undo)[2]) {
  float largest[2] = {}, factor[2];
#pragma unroll
  for (int n = 0; n < kPanels * kPanelBlocks; ++n) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      largest[row_half(i)] = fmaxf(largest[row_half(i)], fabsf(x[n / kPanelBlocks][n % kPanelBlocks].x[i]));
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t exponent = max(__float_as_uint(warp_max<4>(largest[half])) >> 23, 32U) - 3;
    undo[half] = __uint_as_float(exponent << 23);
    factor[half] = __uint_as_float((254 - exponent) << 23);
  }
  scale_rows(x, factor);
}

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
template <int kPanels>
struct Softmax {
  HeadRows<kPanels> sum;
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

}  // namespace fla_verify::gpu::path
