// The gradient of per-channel gates, as a sum in which nothing cancels.
//
// The loss is a sum of terms for pairs of tokens j < i, where the memory before the chunk counts as a first
// token and its cotangent after the chunk as a last. A term holds the decay of each token t with j < t <= i.
// So dg_t is the sum of the terms whose pair crosses t, and a steep gate's tiny gradient keeps its digits.
//
// The levels of level_decays.cuh sort those pairs. Either t is i, or t lies in a run of 2^L tokens that the
// pair spans, and whose sibling holds i or j. After its step at level L, a sum by Horner's rule holds just
// the pairs of higher levels. Their terms, summed over one sibling, are thus the share of every token of the
// other.
#pragma once

#include "gpu/recurrences/chunked/level_decays.cuh"

namespace fla_verify::gpu::chunked {

// Adds to dg of one block of tokens the pairs whose later token, or else whose earlier one, is in that block.
template <bool kLater>
class Crossings {
 public:
  FLA_DEVICE Crossings(const LevelDecays& decays, Accumulator& dg) : decays_(decays), dg_(dg) {}

  // Call it after each step, from level 3 down to 0. `terms` lack the factor in_level, or out_level.
  FLA_DEVICE void add(int level, const Accumulator& terms) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int even = 2 * pair, odd = even + 1;
      float& sum = spanning_[pair];
      if (level == 3) {
        sum = pair / 2 == int{kLater} ? 0.0F : decays_.share<kLater>(terms, pair ^ 2, level);
      } else if (level > 0) {
        const bool gives = ((lane_index() & level) != 0) == kLater;
        sum += shuffle_xor(gives ? sum + decays_.share<kLater>(terms, pair, level) : sum, level);
      } else {
        dg_.x[even] += kLater ? fmaf(decays_.own().x[odd], terms.x[odd], sum) : sum;
        dg_.x[odd] += kLater ? sum : sum + terms.x[even];
      }
    }
  }

 private:
  const LevelDecays& decays_;
  Accumulator& dg_;
  float spanning_[4];  // the lane's share of the pairs that span each of its pairs of tokens
};

// The pairs that span a whole block of tokens, for the lane's two channels.
class BlockCrossings {
 public:
  // `terms` are those of another block, and lack its factor in_4 or out_4, and `decay`.
  template <bool kLater>
  static FLA_DEVICE float2 share(const LevelDecays& decays, const Accumulator& terms,
                                 const Accumulator& decay) {
    const auto of = [&](int pair) { return decays.share<kLater>(terms, pair, kLevels); };
    return {(of(0) + of(2)) * decay.x[0], (of(1) + of(3)) * decay.x[2]};
  }

  FLA_DEVICE void add(int block, float2 share) {
    shares_[block][0] += share.x;
    shares_[block][1] += share.y;
  }

  FLA_DEVICE float sum(int block, int half) const { return warp_sum<4>(shares_[block][half]); }

 private:
  float shares_[kSide][2] = {};
};

}  // namespace fla_verify::gpu::chunked
