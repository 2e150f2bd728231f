// Reading the memory along Y, as it stands after each token of a chunk. For probes B,
//
//   read(B)_i = exp(G_i) (B M)_i + sum_{j <= i} (B_i . U_j) X_j exp(G_i - G_j).
//
// With D for B and j < i it is also a part of the addresses' gradient. A warp holds 16 channels of all 64
// tokens, as [channel, token].
#pragma once

#include "gpu/device/tensor_map.cuh"
#include "gpu/recurrences/chunked/level_decays.cuh"
#include "gpu/recurrences/chunked/products.cuh"

namespace fla_verify::gpu::chunked {

// Of the tensors that a reading takes, and of its result.
struct ReadMaps {
  TensorMap b, x, gates, reading;

  explicit ReadMaps(const Problem& p)
      : b(map_tensor(p.b.tensor, p.sequences)),
        x(map_tensor(p.x.tensor, p.sequences)),
        gates(map_tensor(p.gates, p.sequences)),
        reading(map_tensor(p.along_y, p.sequences)) {}
};

// P for a reading. In fp16 each row of blocks has a scale factor, which the sums of its tokens take on.
struct ReadWeights {
  Triangle blocks;
  float scale_factors[kSide];
};

// B is a TokenTile, or a Square as [y, token].
template <class Probes>
inline constexpr Over kOverY = std::is_same_v<Probes, Square> ? Over::kRows : Over::kColumns;

// These start on one tile of Y's channels: for (B M)^T, and for blocks of columns of B U^T from `first` on.
template <class T, class Probes>
FLA_DEVICE void start_recall(Fragment& sums, const Probes& b, const Square& memory, bool add) {
  start_product<T, Over::kRows, kOverY<Probes>>(sums, memory, b, add);
}

template <class T, int kBlocks, class Probes>
FLA_DEVICE void start_weights(Accumulator (&weights)[kBlocks], const Probes& b, const Square& u, bool add,
                              int first = 0) {
  start_product<T, kOverY<Probes>, Over::kRows>(weights, b, u, add, first);
}

// The warp's block in this column of lower(B U^T), with or without the diagonal.
template <bool kWithDiagonal>
FLA_DEVICE Accumulator lower_block(Accumulator block, int column) {
#pragma unroll
  for (int e = 0; e < Accumulator::kSize; ++e) {
    const int lead = Accumulator::row(e) - Accumulator::column(e) + int{kWithDiagonal};
    if (column == warp_in_group() && lead <= 0) block.x[e] = 0.0F;
  }
  return block;
}

// The largest magnitude among the lane's elements of those blocks.
template <bool kWithDiagonal>
FLA_DEVICE float lower_largest(const Fragment& weights) {
  float largest = 0.0F;
#pragma unroll
  for (int n = 0; n < kSide; ++n) {
    if (n <= warp_in_group())
      largest = fmaxf(largest, lane_largest(lower_block<kWithDiagonal>(weights[n], n)));
  }
  return largest;
}

// Rounds them, from column `first` on, times a factor.
template <bool kWithDiagonal, class T, int kBlocks>
FLA_DEVICE void store_lower(Triangle& target, const Accumulator (&weights)[kBlocks], float factor,
                            int first = 0) {
  const int row = warp_in_group();
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) {
    if (first + n <= row)
      target.at(row, first + n).put(to_a<T>(lower_block<kWithDiagonal>(weights[n] * factor, first + n)));
  }
}

// P, from B U^T. In fp16 the blocks must be a whole row.
template <class T, int kBlocks>
FLA_DEVICE void store_weights(ReadWeights& target, const Accumulator (&weights)[kBlocks], float scale,
                              int first = 0) {
  if constexpr (kNeedsScaling<T>) {
    const float scale_factor =
        usual_scale_factor_for(warp_largest(lower_largest<true>(weights)) * fabsf(scale));
    if (lane_index() == 0) target.scale_factors[warp_in_group()] = scale_factor;
    scale *= inverse(scale_factor);
  }
  store_lower<true, T>(target.blocks, weights, scale, first);
}

// The sweep up a chunk, for readings that share their X. Earlier blocks of tokens join by Horner's rule, and
// a token's own block level by level.
template <class T>
class EarlierTokens {
 public:
  // Turns block i of each (B M)^T into that of read(B)^T over j < i. Call it for i = 0, 1, 2, 3. It calls
  // stepped(level) after the step at each level.
  template <int kReadings, class Stepped>
  FLA_DEVICE void gather(Accumulator (&sums)[kReadings], const Triangle* weights, int i,
                         const LevelDecays& decays, const OperandA<T>& stored_x, Stepped stepped) {
    OperandA<T> levels[kLevels + 1] = {stored_x};
    Accumulator x = to_accumulator(stored_x);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      decays.step_out(x, level);
      levels[level + 1] = to_a<T>(x);
    }
    OperandB<T> own[kReadings];
#pragma unroll
    for (int j = 0; j < kSide - 1; ++j) {
      if (j >= i) continue;
#pragma unroll
      for (int n = 0; n < kReadings; ++n) {
        sums[n] = sums[n] * totals_[j];
        mma(sums[n], written_[j], weights[n].at(i, j).template b<T>());
      }
    }
#pragma unroll
    for (int n = 0; n < kReadings; ++n) own[n] = weights[n].at(i, i).template b<T>();
#pragma unroll
    for (int level = kLevels - 1; level >= 0; --level) {
#pragma unroll
      for (int n = 0; n < kReadings; ++n) decays.step_in(sums[n], level);
      stepped(level);
#pragma unroll
      for (int n = 0; n < kReadings; ++n) add_level<true>(sums[n], levels[level], own[n], level);
    }
#pragma unroll
    for (int n = 0; n < kReadings; ++n) sums[n] = sums[n] * decays.own();
#pragma unroll
    for (int j = 0; j < kSide - 1; ++j) {
      if (j < i) continue;  // and not j != i, of which the compiler would make an index
      written_[j] = levels[kLevels];
      totals_[j] = decays.whole();
    }
  }

 private:
  OperandA<T> written_[kSide - 1] = {};
  Accumulator totals_[kSide - 1] = {};
};

// A block of P for a reading with anchors, which leaves each token's pair with itself to add_own_token.
FLA_DEVICE OperandB<Bf16> without_diagonal(const OperandB<Bf16>& block, bool has_one) {
  const uint32_t mask = has_one ? ~level_mask(-1) : ~0U;
  return {{block.r[0] & mask, block.r[1], block.r[2], block.r[3] & mask}};
}

// Completes a reading's block i with each token's pair with itself.
template <class T>
FLA_DEVICE void add_own_token(Accumulator& sums, const Triangle& weights, int i,
                              const OperandA<T>& stored_x) {
  add_level<true>(sums, stored_x, weights.at(i, i).template b<T>(), -1);
}

// From (B M)^T, which lacks `factor`, to scale read(B). It fills the warp's channels of `reading`, which may
// be X's tile.
template <class T>
FLA_DEVICE void finish_reading(const Fragment& recalled, float factor, const ReadWeights& weights,
                               const GateTile& gates, float to_log2, const TokenTile<T>& x,
                               TokenTile<T>& reading) {
  const int channels = warp_in_group();
  EarlierTokens<T> earlier;
  OperandA<T> results[kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    const float scale_factor = kNeedsScaling<T> ? weights.scale_factors[i] : 1.0F;
    const OperandA<T> stored_x = get_block<true>(x, i, channels);
    Accumulator sums[] = {recalled[i] * (factor * inverse(scale_factor))};
    const LevelDecays decays(gates.get_transposed<float>(i, channels) * to_log2);
    earlier.gather(sums, &weights.blocks, i, decays, stored_x, [](int /*level*/) {});
    add_own_token(sums[0], weights.blocks, i, stored_x);
    results[i] = to_a<T>(sums[0] * scale_factor);
  }
  sync_warp();
#pragma unroll
  for (int i = 0; i < kSide; ++i) put_block<true>(reading, i, channels, results[i]);
}

}  // namespace fla_verify::gpu::chunked
