// Reading the memory along Y, as it stands after each token of a chunk. For probes B,
//
//   read(B)_i = exp(G_i) (B M)_i + sum_{j <= i} (B_i . U_j) X_j exp(G_i - G_j).
//
// With D for B and j < i it is also a part of the addresses' gradient. A warp holds 16 channels of all 64
// tokens, as [channel, token].
#pragma once

#include "gpu/chunked/ladder.cuh"

namespace fla_verify::gpu::chunked {

template <class T>
struct Readout {
  Accumulator sums[kSide] = {};
  Accumulator weights[kSide] = {};  // (B U^T)^T, for this warp's block of j

  // Block k of a panel of Y's channels: probes(i) gives block i of B.
  template <class Probes>
  FLA_DEVICE void add(Probes probes, const OperandA<T>& memory, const Square& u, int k, bool with_weights) {
    OperandB<T> b[kSide];
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      b[i] = probes(i);
      mma(sums[i], memory, b[i]);
    }
    if (!with_weights) return;
    const OperandA<T> own = u.at(k, warp_index()).a_transposed<T>();
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if (i >= warp_index()) mma(weights[i], own, b[i]);
    }
  }

  // Rounds scale lower(B U^T), with or without its diagonal.
  FLA_DEVICE void store_weights(Triangle& target, float scale, bool with_diagonal) const {
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if (i < warp_index()) continue;
      Accumulator block = weights[i] * scale;
#pragma unroll
      for (int e = 0; e < Accumulator::kSize; ++e) {
        const int lead = Accumulator::column(e) - Accumulator::row(e) + (with_diagonal ? 1 : 0);
        if (i == warp_index() && lead <= 0) block.x[e] = 0.0F;
      }
      target.at(i, warp_index()).put(transposed(to_a<T>(block)));
    }
  }
};

// Turns (B M)^T in `sums` into read(B)^T. Earlier blocks of tokens join by Horner's rule, and a token's own
// block by the ladder.
template <bool kWithDiagonal, class T>
FLA_DEVICE void add_earlier_tokens(Accumulator (&sums)[kSide], const Triangle& weights, const GateTile& gates,
                                   const Tile<T, kChunk, kChunk>& addresses) {
  const int channel = 16 * warp_index();
  OperandA<T> written[kSide];
  Accumulator totals[kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
#pragma unroll
    for (int j = 0; j < i; ++j) {
      sums[i] = sums[i] * totals[j];
      mma(sums[i], written[j], weights.at(i, j).b<T>());
    }
    const OperandA<T> stored = load_a_transposed(addresses, 16 * i, channel);
    const OperandB<T> own = weights.at(i, i).b<T>();
    const Accumulator x = to_accumulator(stored);
    Ladder ladder(gates, 16 * i, channel);
    Accumulator result{};
    if constexpr (kWithDiagonal) mma(result, stored, at_level(own, -1));
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      Accumulator part{};
      mma(part, level == 0 ? stored : to_a<T>(x * ladder.out), at_level(own, level));
      add_product(result, ladder.in, part);
      ladder.climb(level);
    }
    add_product(result, ladder.in, sums[i]);
    sums[i] = result;
    written[i] = to_a<T>(x * ladder.out);
    totals[i] = ladder.whole();
  }
}

}  // namespace fla_verify::gpu::chunked
