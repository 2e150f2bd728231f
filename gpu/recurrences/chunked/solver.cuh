// From a chunk's scores to its Solver. The inverse is found in fp32, with products at least 3 bits finer than
// the 16-bit type that it is then rounded to.
#pragma once

#include "gpu/recurrences/chunked/problem.cuh"
#include "gpu/triangular/inverse.cuh"

namespace fla_verify::gpu::chunked {

// W's scale factor, from a bound on each lane's share of it. All four warps call it.
template <class T>
FLA_DEVICE float choose_weight_scale_factor(float largest, float (&shares)[kSide]) {
  return kNeedsScaling<T> ? usual_scale_factor_for(block_largest(largest, shares, [] { sync_block(); }))
                          : 1.0F;
}

// One block of scores(X, X), with its rows scaled by beta.
FLA_DEVICE void store_scores(gpu::Square& matrix, const float* beta, int row, int column,
                             const Accumulator& block) {
  const float* own = beta + 16 * row + Accumulator::row(0);
  store_block(matrix, 16 * row, 16 * column, block * by_row(own[0], own[8]));
}

// All four warps call it once they have stored their blocks, each its own diagonal one among them.
template <class T>
FLA_DEVICE void solve(Solver& solver, gpu::Square& matrix, const float* beta) {
  if (thread_index() < kChunk) solver.beta[thread_index()] = beta[thread_index()];
  // The warp that had the most blocks to store now gets the fewest to find.
  const int row = kSide - 1 - warp_index();
  BlockRow inverse;
  sync_warp();
  invert_block_row<std::is_same_v<T, Fp16>>(inverse, matrix, 0, [] { sync_block(); }, row);
#pragma unroll
  for (int j = 0; j < kSide; ++j) {
    if (j <= row) solver.inverse.at(row, j).put(to_a<T>(inverse[j]));
  }
}

}  // namespace fla_verify::gpu::chunked
