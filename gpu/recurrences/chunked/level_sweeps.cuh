// The sweeps of gradients.cu for any gates, by the levels of level_decays.cuh. crossings.cuh takes dg from
// the sums as they are formed.
//
// Rounding to 16 bits: X and A after their norms, and each level's decayed X, beta X and A.
#pragma once

#include "gpu/recurrences/chunked/crossings.cuh"
#include "gpu/recurrences/chunked/gradient_sums.cuh"

namespace fla_verify::gpu::chunked {

// A warp's two sweeps over its 16 channels. All sums lack the weights' scale factor.
template <class T, bool kCorrects>
class LevelSweeps {
 public:
  FLA_DEVICE LevelSweeps(const SweepInputs<T, kCorrects>& in, const Fragment& log2_decays, Fragment& local)
      : in_(in),
        gates_(local),
        sums_(in.sums),
        shared_(in.shared),
        scale_factor_(shared_.scale_factor(shared_.weight_scale_factor)) {
#pragma unroll
    for (int j = 0; j < kSide; ++j) gates_[j] = log2_decays[j];
  }

  // Calls put(i, O) for each block, and leaves -beta R in place of (D M)^T.
  template <class Put>
  FLA_DEVICE void up(Put put) {
    EarlierTokens<T> earlier;
    Accumulator from_start = by_row(1.0F, 1.0F);
#pragma unroll kUnroll
    for (int i = 0; i < kSide; ++i) {
      const LevelDecays decays(gates_[i]);
      const OperandA<T> stored_x = in_.x.rounded(i);
      const Accumulator a = to_accumulator(in_.a.rounded(i)), erased = erased_at(i, stored_x);
      Accumulator readings[kReadings] = {sums_.probed[0]}, dg{};
      if constexpr (kCorrects) readings[kN] = sums_.read[0];
      const auto terms = [&] {
        Accumulator products = a * readings[kP];
        if constexpr (kCorrects) add_product(products, erased, readings[kN]);
        return products;
      };

      const float2 share = BlockCrossings::share<true>(decays, terms(), from_start);
#pragma unroll
      for (int block = 0; block < kSide - 1; ++block) {
        if (block < i) spanning_.add(block, share);
      }
      Crossings<true> crossings(decays, dg);
      earlier.gather(readings, shared_.weights, i, decays, stored_x,
                     [&](int level) { crossings.add(level, terms()); });
      dg += terms();
      rotate<true>(dg_, dg);
      rotate<true>(sums_.probed, sums_.probed[kSide - 1]);
      from_start = from_start * decays.whole();

      add_own_token(readings[kP], shared_.weights[kP], i, stored_x);
      put(i, readings[kP] * scale_factor_);
      if constexpr (kCorrects) {
        in_.subtract_from_dbeta({sum_over_channels(to_accumulator(stored_x) * readings[kN]) * scale_factor_},
                                i);
        rotate<true>(sums_.read, in_.minus_beta(i) * readings[kN]);
      }
    }
    const float2 carried{from_start.x[0] * sums_.carried_share(0), from_start.x[2] * sums_.carried_share(1)};
#pragma unroll
    for (int block = 0; block < kSide; ++block) spanning_.add(block, carried);
  }

  // Calls put(j, dx) for each block. It mirrors EarlierTokens for two sources: A under P, and -beta X under
  // N.
  template <class Put>
  FLA_DEVICE void down(Put put) {
    OperandA<T> later[kReadings][kSide] = {};
    Accumulator totals[kSide] = {};
#pragma unroll kUnroll
    for (int j = kSide - 1; j >= 0; --j) {
      const LevelDecays decays(gates_[j]);
      const OperandA<T> stored_x = in_.x.rounded(j), stored_a = in_.a.rounded(j);
      const Accumulator x = to_accumulator(stored_x);
      const auto weights = [&](int n, int i) {
        return shared_.weights[n].at(i, j).template b_transposed<T>();
      };

      Accumulator sums = sums_.written[kSide - 1], dg = dg_[kSide - 1];
#pragma unroll
      for (int i = kSide - 1; i > 0; --i) {
        if (i <= j) continue;
        sums = sums * totals[i];
        spanning_.add(i, BlockCrossings::share<false>(decays, x * sums, decay_between(totals, j, i)));
#pragma unroll
        for (int n = 0; n < kReadings; ++n) mma(sums, later[n][i], weights(n, i));
      }

      OperandA<T> levels[kReadings][kLevels];
      OperandB<T> own[kReadings];
#pragma unroll
      for (int n = 0; n < kReadings; ++n) {
        const OperandA<T> whole =
            round_levels(levels[n], decays, n == kP ? to_accumulator(stored_a) : erased_at(j, stored_x));
#pragma unroll
        for (int i = 1; i < kSide; ++i) {
          if (i <= j) later[n][i] = whole;
        }
        own[n] = weights(n, j);
      }
      Crossings<false> crossings(decays, dg);
#pragma unroll
      for (int level = kLevels - 1; level >= 0; --level) {
        decays.step_out(sums, level);
        crossings.add(level, x * sums);
#pragma unroll
        for (int n = 0; n < kReadings; ++n) add_level<false>(sums, levels[n][level], own[n], level);
      }
      add_level<false>(sums, stored_a, own[kP], -1);
#pragma unroll
      for (int i = 1; i < kSide; ++i) {
        if (i <= j) totals[i] = decays.whole();
      }
      if constexpr (kCorrects) sums += sums_.read[kSide - 1];
      rotate<false>(dg_, dg);
      rotate<false>(sums_.written, sums_.written[0]);
      rotate<false>(sums_.read, sums_.read[0]);
      sync_warp();
      put(j, sums * scale_factor_);
    }
  }

  // After both.
  FLA_DEVICE void gate_gradient(Fragment& dg) const {
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      dg[j] = dg_[j] * scale_factor_;
      add_product(dg[j], by_row(spanning_.sum(j, 0), spanning_.sum(j, 1)),
                  by_row(scale_factor_, scale_factor_));
    }
  }

 private:
  static constexpr int kReadings = kCorrects ? 2 : 1;
  static constexpr int kUnroll = kNeedsScaling<T> ? 2 : 1;  // as the instruction cache allows

  FLA_DEVICE Accumulator erased_at(int block, const OperandA<T>& x) const {
    return kCorrects ? to_accumulator(x) * in_.minus_beta(block) : Accumulator{};
  }

  // Over the blocks strictly between j and i.
  static FLA_DEVICE Accumulator decay_between(const Accumulator (&totals)[kSide], int j, int i) {
    Accumulator decay = by_row(1.0F, 1.0F);
#pragma unroll
    for (int block = 1; block < i; ++block) {
      if (block > j) decay = decay * totals[block];
    }
    return decay;
  }

  // Rounds readers times in_L for each level L within the block, and returns the next.
  static FLA_DEVICE OperandA<T> round_levels(OperandA<T> (&levels)[kLevels], const LevelDecays& decays,
                                             Accumulator readers) {
    readers = readers * decays.own();
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      levels[level] = to_a<T>(readers);
      decays.step_in(readers, level);
    }
    return to_a<T>(readers);
  }

  const SweepInputs<T, kCorrects>& in_;
  Fragment& gates_;  // indexed, and so in local memory
  ContentSums<T, kCorrects>& sums_;
  SweepShared<T>& shared_;
  const float scale_factor_;
  Fragment dg_ = {};
  BlockCrossings spanning_;
};

}  // namespace fla_verify::gpu::chunked
