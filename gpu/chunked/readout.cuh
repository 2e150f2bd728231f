// Reading the memory along Y, as it stands after each token of a chunk. For probes B,
//
//   read(B)_i = exp(G_i) (B M)_i + sum_{j <= i} (B_i . U_j) X_j exp(G_i - G_j).
//
// With D for B and j < i it is also a part of the addresses' gradient. A warp holds 16 channels of all 64
// tokens, as [channel, token].
#pragma once

#include "gpu/chunked/ladder.cuh"
#include "gpu/chunked/products.cuh"
#include "gpu/device/units.cuh"

namespace fla_verify::gpu::chunked {

// Of the tensors that a reading takes, and of its result.
struct ReadMaps {
  PanelMap b, x, gates, reading;

  explicit ReadMaps(const Problem& p)
      : b(map_panels(p.b.tensor, p.sequences)),
        x(map_panels(p.x.tensor, p.sequences)),
        gates(map_gates(p.gates, p.sequences)),
        reading(map_panels(p.along_y, p.sequences)) {}
};

// P or N. They grow with the state and may not fit fp16, so there each row of blocks is stored in a unit: the
// least power of two, from 1 up, that makes it fit. Whatever a row multiplies makes up for it.
template <class T>
struct PairWeights {
  Triangle blocks;
  RowUnits units;

  FLA_DEVICE float unit(int row) const { return kNeedsUnits<T> ? units.of[row] : 1.0F; }
};

// Where in the workspace a copy goes, if anywhere.
struct KeptWeights {
  Triangle* blocks = nullptr;
  RowUnits* units = nullptr;
};

FLA_DEVICE KeptWeights kept_weights(const Problem& p, int64_t record) {
  return {p.y_weights == nullptr ? nullptr : p.y_weights + record,
          p.y_units == nullptr ? nullptr : p.y_units + record};
}

// B is a TokenPanel, or a Square as [y, token].
template <class Probes>
inline constexpr Over kOverY = std::is_same_v<Probes, Square> ? Over::kRows : Over::kColumns;

// These start on one panel of Y's channels: for (B M)^T, and for blocks of columns of B U^T from `first` on.
template <class T, class Probes>
FLA_DEVICE void start_recall(Strip& sums, const Probes& b, const Square& memory, bool add) {
  start_product<T, Over::kRows, kOverY<Probes>>(sums, memory, b, add);
}

template <class T, int kBlocks, class Probes>
FLA_DEVICE void start_weights(Accumulator (&weights)[kBlocks], const Probes& b, const Square& u, bool add,
                              int first = 0) {
  start_product<T, kOverY<Probes>, Over::kRows>(weights, b, u, add, first);
}

// Rounds those blocks to scale lower(B U^T), with or without its diagonal.
template <bool kWithDiagonal, class T, int kBlocks>
FLA_DEVICE void store_weights(PairWeights<T>& target, const KeptWeights& copy,
                              const Accumulator (&weights)[kBlocks], float scale, int first = 0) {
  const int row = warp_in_group();
  const auto lower = [&](int n) {
    Accumulator block = weights[n] * scale;
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      const int lead = Accumulator::row(e) - Accumulator::column(e) + int{kWithDiagonal};
      if (first + n == row && lead <= 0) block.x[e] = 0.0F;
    }
    return block;
  };
  if constexpr (kNeedsUnits<T>) {
    static_assert(kBlocks == kSide, "a unit needs the whole row");
    float peak = 0.0F;
#pragma unroll
    for (int n = 0; n < kSide; ++n) {
      if (n > row) continue;
      for (const float weight : lower(n).x) peak = fmaxf(peak, fabsf(weight));
    }
    const Lift lift = Lift::to_top(warp_max(peak));
    scale *= fminf(lift.up, 1.0F);
    if (lane_index() == 0) {
      target.units.of[row] = fmaxf(lift.down, 1.0F);
      if (copy.units != nullptr) copy.units->of[row] = fmaxf(lift.down, 1.0F);
    }
  }
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) {
    if (first + n > row) continue;
    const OperandA<T> rounded = to_a<T>(lower(n));
    target.blocks.at(row, first + n).put(rounded);
    if (copy.blocks != nullptr) copy.blocks->at(row, first + n).put(rounded);
  }
}

// Turns (B M)^T in `sums` into read(B)^T. Earlier blocks of tokens join by Horner's rule, and a token's own
// block by the ladder.
template <bool kWithDiagonal, class T>
FLA_DEVICE void add_earlier_tokens(Strip& sums, const PairWeights<T>& weights, const GatePanel& gates,
                                   const TokenPanel<T>& addresses) {
  const int channels = warp_in_group();
  OperandA<T> written[kSide];
  Accumulator totals[kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    sums[i] = sums[i] * inverse(weights.unit(i));
#pragma unroll
    for (int j = 0; j < i; ++j) {
      sums[i] = sums[i] * totals[j];
      mma(sums[i], written[j], weights.blocks.at(i, j).template b<T>());
    }
    const Ladder ladder(gates, i, channels);
    OperandA<T> levels[kLevels + 1] = {get_block<true>(addresses, i, channels)};
    Accumulator x = to_accumulator(levels[0]);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      ladder.step_out(x, level);
      levels[level + 1] = to_a<T>(x);
    }
    const OperandB<T> own = weights.blocks.at(i, i).template b<T>();
#pragma unroll
    for (int level = kLevels - 1; level >= 0; --level) {
      ladder.step_in(sums[i], level);
      add_level<true>(sums[i], levels[level], own, level);
    }
    sums[i] = sums[i] * ladder.decays();
    if constexpr (kWithDiagonal) add_level<true>(sums[i], levels[0], own, -1);
    sums[i] = sums[i] * weights.unit(i);
    written[i] = levels[kLevels];
    totals[i] = ladder.whole();
  }
}

// From (B M)^T to scale read(B), which the caller may then put in the warp's channels of X.
template <class T>
FLA_DEVICE void finish_reading(Strip& sums, float scale, const PairWeights<T>& weights,
                               const GatePanel& gates, const TokenPanel<T>& x) {
#pragma unroll
  for (int i = 0; i < kSide; ++i) sums[i] = sums[i] * scale;
  add_earlier_tokens<true>(sums, weights, gates, x);
  sync_warp();
}

}  // namespace fla_verify::gpu::chunked
