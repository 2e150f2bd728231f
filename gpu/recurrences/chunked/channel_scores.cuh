// What a chunk with a gate for each channel can work out before the scan: T, X+ and X~ from scores(X, X), and
// W and Z from scores(A, X). Where both are wanted at once they share the loads and the decays. See
// problem.cuh. anchored_factors.cuh or level_factors.cuh sums the scores, and this file stores them.
//
// Each tile of channels takes its own way and is summed from zero, and the tiles' sums are then added. So the
// kernels that take the tiles in turn and side by side give the same bits.
//
// X and A are the two kinds of reader. An array over the wanted kinds has X's item first and A's last.
#pragma once

#include "gpu/recurrences/chunked/solver.cuh"
#include "gpu/recurrences/chunked/transfer.cuh"

namespace fla_verify::gpu::chunked {

// One tile of channels: X, and then A if it is wanted.
template <class T, bool kProbes>
using OperandTiles = TokenTile<T>[kProbes ? 2 : 1];

// Of k and q, from tiles in shared memory that hold all their channels. A barrier must follow.
template <class T, int kTiles>
FLA_DEVICE void find_norms(Norms& norms, const TokenTile<T> (&tiles)[kTiles][2], const Problem& p) {
#pragma unroll 1
  for (int n = 0; n < 2; ++n) {
    Accumulator squares{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      add_squares(squares, tiles[tile][n]);
    }
    put_norms(n == 0 ? norms.keys : norms.queries, squares, (n == 0 ? p.x : p.a).normalized);
  }
}

// A warp's block on the diagonal of A X^T. Its diagonal is W's, which no decay then rounds.
template <class T>
FLA_DEVICE void add_undecayed(Accumulator& sums, const OperandTiles<T, true>& operands) {
  const int warp = own_block_row();
#pragma unroll
  for (int c = 0; c < kSide; ++c)
    mma(sums, get_block(operands[1], warp, c), to_b(get_block(operands[0], warp, c)));
}

// A warp's block on the diagonal of each kind of scores.
template <int kKinds>
struct DiagonalScores {
  Accumulator blocks[kKinds];  // only the strictly lower part has a meaning

  FLA_DEVICE void operator+=(const DiagonalScores& other) {
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) blocks[kind] += other.blocks[kind];
  }

  // W's block. `norms` is null unless X or A has one.
  FLA_DEVICE Accumulator weights(const Accumulator& undecayed, const Norms* norms) const {
    Accumulator block;
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      const int lead = Accumulator::row(e) - Accumulator::column(e);
      const int token = 16 * own_block_row() + Accumulator::row(e);
      const float own =
          norms == nullptr ? undecayed.x[e] : undecayed.x[e] * norms->keys[token] * norms->queries[token];
      block.x[e] = lead > 0 ? blocks[kKinds - 1].x[e] : e % 6 < 2 && lead == 0 ? own : 0.0F;
    }
    return block;
  }

  template <class T>
  FLA_DEVICE void store_gram(ScoreMatrix<T>& matrix, const float* beta) const {
    const float* own = beta + 16 * own_block_row() + Accumulator::row(0);
    store_block(matrix.diagonal[own_block_row()], 0, 0, blocks[0] * by_row(own[0], own[8]));
  }
};

// A warp's share of the six blocks below the diagonal: one of the four whose tokens are in different halves
// of the chunk, and of one kind also one of the other two.
template <int kKinds>
struct LowerScores {
  Accumulator far[kKinds], near;

  static FLA_DEVICE int far_row() { return 2 + own_block_row() / 2; }
  static FLA_DEVICE int far_column() { return own_block_row() % 2; }
  static FLA_DEVICE int near_kind() { return own_block_row() / 2 % kKinds; }
  static FLA_DEVICE int near_column() { return own_block_row() % 2 * 2; }

  FLA_DEVICE void operator+=(const LowerScores& other) {
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) far[kind] += other.far[kind];
    near += other.near;
  }

  // A bound on the lane's share of W.
  FLA_DEVICE float largest_weight() const {
    return fmaxf(has_near(kKinds - 1) ? lane_largest(near) : 0.0F, lane_largest(far[kKinds - 1]));
  }

  template <class T>
  FLA_DEVICE void store_weights(Triangle& weights, float factor) const {
    for_each_block(kKinds - 1, [&](int row, int column, const Accumulator& block) {
      weights.at(row, column).put(to_a<T>(block * factor));
    });
  }

  template <class T>
  FLA_DEVICE void store_gram(ScoreMatrix<T>& matrix, const float* beta) const {
    for_each_block(0, [&](int row, int column, const Accumulator& block) {
      const float* own = beta + 16 * row + Accumulator::row(0);
      matrix.put_below(row, column, block * by_row(own[0], own[8]));
    });
  }

 private:
  static FLA_DEVICE bool has_near(int kind) { return own_block_row() / 2 == kind; }

  template <class Use>
  FLA_DEVICE void for_each_block(int kind, Use use) const {
    use(far_row(), far_column(), far[kind]);
    if (has_near(kind)) use(near_column() + 1, near_column(), near);
  }
};

}  // namespace fla_verify::gpu::chunked
