// Per-channel decays between tokens, for gates that are not too steep, at half the cost of level_decays.cuh.
//
// With G the running sum of the gates as log2, each block of 16 tokens has an anchor m: the integer nearest
// to the middle of the block's range of G. For tokens j and i in blocks J <= I,
//
//   decay(j -> i) = 2^(G_i - m_I)   2^(m_I - m_J)   2^(m_J - G_j)
//                   since_anchor    the steps       until_anchor
//
// so one product covers all pairs of two blocks, or of one, and the steps multiply a rounded operand exactly.
// The outer factors may exceed 1, so they need bf16's range, and a bound on a block's decay.
#pragma once

#include "gpu/device/product.cuh"
#include "gpu/recurrences/chunked/problem.cuh"

namespace fla_verify::gpu::chunked {

// As log2. Sixteen gates at the usual lower bound of -5 fit, and the outer factors lie within 2^59 of 1.
inline constexpr float kSteepestBlock = -116.0F;

// Operands and sums at an anchor are divided by this, since gates make far more values tiny than huge. Under
// the steepest block, terms from 2^-103 to 2^32 then keep their digits.
inline constexpr float kAnchorScaleFactor = 0x1p-36F;

// The running sums along the rows of a block, from its first column up or from its last one down.
template <bool kUp>
class RunningSums {
 public:
  explicit FLA_DEVICE RunningSums(const Accumulator& terms) : terms_(terms) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      totals_[pair] = terms.x[2 * pair] + terms.x[2 * pair + 1];
      passed_[pair] = 0.0F;
#pragma unroll
      for (int mask = 1; mask <= 2; ++mask) {
        const float other = shuffle_xor(totals_[pair], mask);
        if (((lane_index() & mask) != 0) == kUp) passed_[pair] = mask == 1 ? other : passed_[pair] + other;
        totals_[pair] += other;
      }
    }
  }

  FLA_DEVICE float total(int half) const { return totals_[half] + totals_[half + 2]; }

  // Each includes its own term.
  FLA_DEVICE Accumulator starting_from(const float (&start)[2]) const {
    Accumulator sums;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int first = 2 * pair + int{!kUp};
      const float before = pair / 2 == int{kUp} ? start[pair % 2] + totals_[pair ^ 2] : start[pair % 2];
      sums.x[first] = before + passed_[pair] + terms_.x[first];
      sums.x[first ^ 1] = sums.x[first] + terms_.x[first ^ 1];
    }
    return sums;
  }

 private:
  Accumulator terms_;
  float totals_[4], passed_[4];  // over the 8 columns around each of the lane's pairs, and those before it
};

// Of a warp's 16 channels (rows) over a chunk's tokens (columns).
class AnchoredDecays {
 public:
  explicit FLA_DEVICE AnchoredDecays(const Fragment& log2_decays) {
    float start[2] = {};  // G - m at a block's start, and then at its end
#pragma unroll
    for (int block = 0; block < kSide; ++block) {
      const RunningSums<true> sums(log2_decays[block]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float step = rintf(fmaf(0.5F, sums.total(half), start[half]));
        steps_[block][half] = fast_exp2(step);
        start[half] -= step;
        fits_ &= sums.total(half) >= kSteepestBlock;
      }
      exponents_[block] = sums.starting_from(start);
#pragma unroll
      for (int half = 0; half < 2; ++half) start[half] += sums.total(half);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) steps_[kSide][half] = fast_exp2(start[half]);
  }

  // Whether the lane's gates allow them. If not, nothing else here has a meaning.
  FLA_DEVICE bool fit() const { return fits_; }

  FLA_DEVICE Accumulator since_anchor(int block) const { return exp2_of(exponents_[block]); }
  FLA_DEVICE Accumulator until_anchor(int block) const { return exp2_of(exponents_[block] * -1.0F); }

  // To this block's anchor from the one before. The chunk's two ends count as those of blocks -1 and 4. Apply
  // steps one at a time to whatever meets an outer factor later: their product may underflow too soon.
  FLA_DEVICE Accumulator step_to(int block) const { return by_row(steps_[block][0], steps_[block][1]); }

 private:
  static FLA_DEVICE Accumulator exp2_of(Accumulator block) {
#pragma unroll
    for (float& x : block.x) x = fast_exp2(x);
    return block;
  }

  Fragment exponents_;  // G - m
  float steps_[kSide + 1][2];
  bool fits_ = true;
};

}  // namespace fla_verify::gpu::chunked
