// From a chunk's scores A to its Solver, with T = (I + A)^-1. The 16 x 16 diagonal blocks D are inverted by
// substitution in fp32. Then (I + A) T = I gives the others, each column of blocks from the top down:
//
//   T_ic = -D_i^-1 sum_{c <= k < i} A_ik T_kc.
//
// A warp finds one column, transposed, so that A's blocks are factors in the layout in which they were made.
// Those products are at least 3 bits finer than the 16-bit type that T is then rounded to.
#pragma once

#include "gpu/device/tf32.cuh"
#include "gpu/recurrences/chunked/problem.cuh"

namespace fla_verify::gpu::chunked {

// W's scale factor, from a bound on each lane's share of it. All four warps call it.
template <class T>
FLA_DEVICE float choose_weight_scale_factor(float largest, float (&shares)[kSide]) {
  return kNeedsScaling<T> ? usual_scale_factor_for(block_largest(largest, shares, [] { sync_block(); }))
                          : 1.0F;
}

using DiagonalBlock = Tile<float, 16, 16>;

// A = strict_lower(beta scores(X, X)), in shared memory.
template <class T>
struct ScoreMatrix {
  static constexpr bool kExact = std::is_same_v<T, Fp16>;

  DiagonalBlock diagonal[kSide];                     // only the strictly lower part matters
  float4 below[kSide - 1][kSide - 1][2][kWarpSize];  // -A, as each lane's registers; in bf16 rounded to tf32

  FLA_DEVICE void put_below(int row, int column, const Accumulator& block) {
    float x[Accumulator::kSize];
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) x[e] = kExact ? -block.x[e] : round_tf32(-block.x[e]);
    below[row - 1][column][0][lane_index()] = {x[0], x[1], x[2], x[3]};
    below[row - 1][column][1][lane_index()] = {x[4], x[5], x[6], x[7]};
  }

  // sums -= left A_(row, column)^T
  FLA_DEVICE void subtract_product(Accumulator& sums, const Tf32Operand<kExact>& left, int row,
                                   int column) const {
    const float4 a = below[row - 1][column][0][lane_index()], b = below[row - 1][column][1][lane_index()];
    const Accumulator block{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    if constexpr (kExact) {
      mma(sums, left, Tf32Operand<true>(block));
    } else {
      mma_tf32(sums, left.high, block);
    }
  }
};

// One warp replaces a diagonal block by the transpose of its inverse, and leaves scratch in its lower left
// quarter. In quarters, T_21 = -(T_22 A_21) T_11, and one substitution finds the three factors side by side,
// a column in each lane.
FLA_DEVICE void invert_diagonal(DiagonalBlock& block) {
  const int lane = thread_in_group() % kWarpSize, factor = lane / 8, column = lane % 8,
            corner = factor == 0 ? 0 : 8;
  float x[8];
  sync_warp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    alignas(16) float a[8];
#pragma unroll
    for (int k = 0; k < i; k += 4)
      as_vector<float4>(a + k) = as_vector<float4>(block.at(corner + i, corner + k));
    const float given = block(8 + i, column);
    x[i] = factor >= 2 ? given : i == column ? 1.0F : 0.0F;
#pragma unroll
    for (int k = 0; k < i; ++k) x[i] = fmaf(-a[k], x[k], x[i]);
  }
  sync_warp();
  if (factor < 3) {
    float* own = block.at(corner + column, factor == 1 ? 8 : 0);
    as_vector<float4>(own) = {x[0], x[1], x[2], x[3]};
    as_vector<float4>(own + 4) = {x[4], x[5], x[6], x[7]};
  }
  sync_warp();
  alignas(16) float first[8];
  as_vector<float4>(first) = as_vector<float4>(block.at(Accumulator::row(0), 0));
  as_vector<float4>(first + 4) = as_vector<float4>(block.at(Accumulator::row(0), 4));
  float2 sums{0.0F, 0.0F};
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const float2 product = as_vector<float2>(block.at(8 + k, Accumulator::column(0)));
    sums = {fmaf(-first[k], product.x, sums.x), fmaf(-first[k], product.y, sums.y)};
  }
  as_vector<float2>(block.at(Accumulator::row(0), Accumulator::column(4))) = sums;
}

// Of a block that invert_diagonal has left: the inverse, or its transpose.
template <bool kTransposed>
FLA_DEVICE Accumulator load_inverse(const DiagonalBlock& block) {
  Accumulator inverse = kTransposed ? load_block(block, 0, 0) : load_block_transposed(block, 0, 0);
  inverse.x[kTransposed ? 2 : 4] = inverse.x[kTransposed ? 3 : 5] = 0.0F;
  return inverse;
}

// One warp finds a column of T's blocks, once it sees all of A with its diagonal blocks inverted.
template <class T>
FLA_DEVICE void solve_column(Triangle& inverse, const ScoreMatrix<T>& matrix, int column) {
  using Operand = Tf32Operand<ScoreMatrix<T>::kExact>;
  Accumulator sums[kSide] = {};  // from the diagonal down
#pragma unroll
  for (int n = 0; n < kSide; ++n) {
    const int row = column + n;
    if (row >= kSide) break;
    Accumulator block = n == 0 ? load_inverse<true>(matrix.diagonal[row]) : Accumulator{};
    if (n > 0) mma(block, Operand(sums[n]), Operand(load_inverse<false>(matrix.diagonal[row])));
    const Operand solved(block);
#pragma unroll
    for (int later = n + 1; later < kSide; ++later) {
      if (column + later < kSide) matrix.subtract_product(sums[later], solved, column + later, row);
    }
    inverse.at(row, column).put(transposed(to_a<T>(block)));
  }
}

FLA_DEVICE void put_beta(Solver& solver, const float* beta) {
  if (thread_in_group() < kChunk) solver.beta[thread_in_group()] = beta[thread_in_group()];
}

// A thread block of four warps calls it once each has stored its blocks, its own diagonal one among them.
template <class T>
FLA_DEVICE void solve(Solver& solver, ScoreMatrix<T>& matrix, const float* beta) {
  put_beta(solver, beta);
  invert_diagonal(matrix.diagonal[warp_in_group()]);
  sync_block();
  solve_column(solver.inverse, matrix, warp_in_group());
}

}  // namespace fla_verify::gpu::chunked
