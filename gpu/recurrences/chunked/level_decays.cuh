// Per-channel decays between tokens, in a form that tensor cores can use and that no gate can overflow.
//
// A product needs the decay from token j to token i > j as a factor for i times a factor for j. Split at the
// start of the chunk, one of the two grows without bound. So each pair is split at a boundary between them:
// if bit L is the highest in which i and j differ, at the multiple of 2^L that starts i's run of 2^L tokens.
// Then
//
//   decay(j -> i) = in_L(i) out_L(j)       in_L:   from the start of a token's run of 2^L through the token
//                                          out_L:  from after a token through the end of its run
//
// and one masked product for each level L covers every pair once. All factors are products of exp(g) <= 1.
// No gates are summed or subtracted, so nothing needs clamping and -inf is simply a zero.
#pragma once

#include "gpu/recurrences/chunked/gate_tile.cuh"
#include "gpu/recurrences/chunked/problem.cuh"

namespace fla_verify::gpu::chunked {

inline constexpr int kLevels = 4;  // within a block of 16 tokens

// The steps from level to level, for a block of 16 channels (rows) and 16 tokens (columns). in_0 is a token's
// own decay and out_0 is 1. Operands take the steps on the way up. Sums take them on the way down, by
// Horner's rule, so all levels share one accumulator.
class LevelDecays {
 public:
  explicit FLA_DEVICE LevelDecays(const Accumulator& log2_decays) {
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) decays_.x[e] = fast_exp2(log2_decays.x[e]);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      totals_[pair] = decays_.x[2 * pair] * decays_.x[2 * pair + 1];
#pragma unroll
      for (int level = 1; level <= 2; ++level) {
        neighbours_[level - 1][pair] = shuffle_xor(totals_[pair], level);
        totals_[pair] *= neighbours_[level - 1][pair];
      }
    }
  }

  FLA_DEVICE const Accumulator& own() const { return decays_; }  // in_0

  // Multiply by in_(level + 1) / in_level, and the same for out.
  FLA_DEVICE void step_in(Accumulator& block, int level) const { step(block, level, true); }
  FLA_DEVICE void step_out(Accumulator& block, int level) const { step(block, level, false); }

  // Each channel's decay over all 16 tokens.
  FLA_DEVICE Accumulator whole() const { return by_row(totals_[0] * totals_[2], totals_[1] * totals_[3]); }

  // The sum of `terms` times in_level, or out_level, over one of the lane's pairs of tokens. The level is
  // from 1 to 4.
  template <bool kIn>
  FLA_DEVICE float share(const Accumulator& terms, int pair, int level) const {
    const float *term = terms.x + 2 * pair, *decay = decays_.x + 2 * pair;
    float sum = kIn ? decay[0] * fmaf(decay[1], term[1], term[0]) : fmaf(decay[1], term[0], term[1]);
#pragma unroll
    for (int lower = 1; lower <= 2; ++lower) {
      if (lower < level) multiply_if(((lane_index() & lower) != 0) == kIn, sum, neighbours_[lower - 1][pair]);
    }
    return level == kLevels && pair / 2 == int{kIn} ? sum * totals_[pair ^ 2] : sum;
  }

 private:
  // The later or the earlier run of each two takes the other's decay.
  FLA_DEVICE void step(Accumulator& block, int level, bool later) const {
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      if (level == 0) {
        if (e % 2 == int{later}) block.x[e] *= decays_.x[e ^ 1];
      } else if (level == 3) {
        if (e / 4 == int{later}) block.x[e] *= totals_[e / 2 ^ 2];
      } else {
        multiply_if(((lane_index() & level) != 0) == later, block.x[e], neighbours_[level - 1][e / 2]);
      }
    }
  }

  // One instruction, where the compiler would multiply and then select.
  static FLA_DEVICE void multiply_if(bool condition, float& x, float factor) {
#ifdef FLA_EMULATED
    if (condition) x *= factor;
#else
    asm("{.reg .pred p; setp.ne.s32 p, %1, 0; @p mul.f32 %0, %0, %2;}"
        : "+f"(x)
        : "r"(int{condition}), "f"(factor));
#endif
  }

  Accumulator decays_;
  float neighbours_[2][4];  // for each of the lane's pairs, at levels 1 and 2
  float totals_[4];         // over the 8 tokens around it
};

// Whether two tokens of one block meet at this level. Level -1 pairs each token with itself.
FLA_DEVICE bool meet_at(int level, int i, int j) { return level < 0 ? i == j : (i ^ j) >> level == 1; }

// Those pairs, among the lane's two elements of a quarter on the diagonal.
FLA_DEVICE uint32_t level_mask(int level) {
  const int row = Accumulator::row(0), column = Accumulator::column(0);
  return (meet_at(level, row, column) ? 0xffffU : 0) | (meet_at(level, row, column + 1) ? 0xffff0000U : 0);
}

// sums += a weights^T, over the pairs of a diagonal block that meet at this level. The weights are a lower
// triangle if the sums are of the later tokens, else an upper one.
template <bool kToLater, class T>
FLA_DEVICE void add_level(Accumulator& sums, const OperandA<T>& a, const OperandB<T>& weights, int level) {
  if (level == 3) {
    if (kToLater) mma_16x8x16<T>(sums.x + 4, {a.r[0], a.r[1], 0, 0}, weights.r[2], 0);
    if (!kToLater) mma_16x8x16<T>(sums.x, {0, 0, a.r[2], a.r[3]}, 0, weights.r[1]);
    return;
  }
  const uint32_t mask = level_mask(level);
  mma(sums, a, OperandB<T>{{weights.r[0] & mask, 0, 0, weights.r[3] & mask}});
}

}  // namespace fla_verify::gpu::chunked
