// The scores of a chunk whose head has one gate for each token, in a thread block of four warps. A decay
// between two tokens is then one number, and so is a token's norm. Both scale a product after the tensor
// cores have formed it, so q and k are not rounded again.
#pragma once

#include "gpu/recurrences/chunked/head_gates.cuh"
#include "gpu/recurrences/chunked/products.cuh"
#include "gpu/recurrences/chunked/solver.cuh"

namespace fla_verify::gpu::chunked {

// A warp's row of blocks of X X^T and of A X^T.
struct TokenScores {
  Fragment gram = {}, weights = {};

  // Starts the sums over one tile of channels.
  template <class T>
  FLA_DEVICE void start(const TokenTile<T>& x, const TokenTile<T>& a, bool add) {
    start_product<T, Over::kColumns, Over::kColumns>(gram, x, x, add);
    start_product<T, Over::kColumns, Over::kColumns>(weights, a, x, add);
  }

  // Moves the blocks up until the diagonal one is the last.
  FLA_DEVICE void align_diagonal() {
#pragma unroll
    for (int turn = kSide - 1; turn > 0; --turn) {
      if (warp_index() >= turn) break;
#pragma unroll
      for (int j = kSide - 1; j > 0; --j) {
        gram[j] = gram[j - 1];
        weights[j] = weights[j - 1];
      }
    }
  }

  // The column of block n after that; negative for those that do not count.
  static FLA_DEVICE int column(int n) { return warp_index() - (kSide - 1 - n); }

  FLA_DEVICE void normalize(const Norms& norms) {
    const Accumulator keys = own_rows(norms.keys), queries = own_rows(norms.queries);
#pragma unroll
    for (int n = 0; n < kSide; ++n) {
      if (column(n) < 0) continue;
      const Accumulator columns = broadcast_columns(norms.keys + 16 * column(n));
      gram[n] = gram[n] * columns * keys;
      weights[n] = weights[n] * columns * queries;
    }
  }

  FLA_DEVICE float largest_weight() const {
    float largest = 0.0F;
#pragma unroll
    for (int n = 0; n < kSide; ++n) largest = fmaxf(largest, column(n) < 0 ? 0.0F : lane_largest(weights[n]));
    return largest;
  }

  // Stores one head's W, and its A if the rule corrects. Below the diagonal a block's decays are a factor for
  // each column times one for each row.
  template <class T>
  FLA_DEVICE void put(Triangle& target, ScoreMatrix<T>& matrix, const HeadGates& head, bool corrects) const {
    const int warp = warp_in_group(), row = 16 * warp + lane_row(0);
    const Accumulator beta = own_rows(head.kept.beta), own = head.kept.decays(warp, warp);
    target.at(warp, warp).put(to_a<T>(weights[kSide - 1] * own));
    if (corrects) store_block(matrix.diagonal[warp], 0, 0, gram[kSide - 1] * own * beta);
#pragma unroll
    for (int n = kSide - 2; n >= 0; --n) {
      const int j = warp - (kSide - 1 - n);
      if (j < 0) break;
      const GateSums& gates = head.kept.gates;
      const Accumulator decays = broadcast_columns(head.to_block_end + 16 * j) *
                                 by_row(gates.decay(row, 16 * j + 15), gates.decay(row + 8, 16 * j + 15));
      target.at(warp, j).put(to_a<T>(weights[n] * decays));
      if (corrects) matrix.put_below(warp, j, gram[n] * decays * beta);
    }
  }

  static FLA_DEVICE Accumulator own_rows(const float* by_token) {
    const float* upper = by_token + 16 * warp_index() + lane_row(0);
    return by_row(upper[0], upper[8]);
  }
};

}  // namespace fla_verify::gpu::chunked
