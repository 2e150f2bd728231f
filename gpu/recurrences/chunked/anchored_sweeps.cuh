// The sweeps of gradients.cu for the gates that anchored_decays.cuh takes. Sums go from anchor to anchor by
// Horner's rule, and
//
//   dg_t = sum_{i >= t} (A O - beta X R - X E)_i + the terms of all pairs that end with the chunk.
//
// Each pair of tokens from t on comes twice in that sum, and cancels. Both copies are products of the same
// rounded operands, and a token's pair with itself is left out, so only fp32's error remains.
//
// Rounding to bf16: X, beta X and A, each once with its norm and its decay.
#pragma once

#include "gpu/recurrences/chunked/anchored_decays.cuh"
#include "gpu/recurrences/chunked/gradient_sums.cuh"

namespace fla_verify::gpu::chunked {

// As log2. The terms that cancel in a token's dg are larger than it by as much as the token decays.
inline constexpr float kSteepestGate = -20.0F;

// Whether the warp may take these sweeps.
FLA_DEVICE bool can_anchor_sweeps(const Fragment& log2_decays, const AnchoredDecays& decays) {
  bool fits = decays.fit();
#pragma unroll
  for (int i = 0; i < kSide * Accumulator::kSize; ++i)
    fits &= log2_decays[i / Accumulator::kSize].x[i % Accumulator::kSize] >= kSteepestGate;
  return ballot(!fits) == 0;
}

template <bool kCorrects>
class AnchoredSweeps {
 public:
  FLA_DEVICE AnchoredSweeps(const SweepInputs<Bf16, kCorrects>& in, const AnchoredDecays& decays)
      : in_(in), sums_(in.sums), decays_(decays) {}

  // Calls put(i, O) for each block. In place of (D M)^T it leaves dx, less the pairs with later tokens.
  template <class Put>
  FLA_DEVICE void up(Put put) {
#pragma unroll
    for (int half = 0; half < 2; ++half) ending_[half] = sums_.carried_share(half);
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      const Accumulator x = in_.x.at(j, kUp), step = decays_.step_to(j) * (j == 0 ? kUp : 1.0F);
      until_anchor_[j] = decays_.until_anchor(j);
      written_[j] = to_a<Bf16>(x * until_anchor_[j]);
#pragma unroll
      for (int i = j; i < kSide; ++i) {
        sums_.probed[i] = sums_.probed[i] * step;
        mma(sums_.probed[i], written_[j], without_diagonal(weights(kP, i, j).template b<Bf16>(), i == j));
        if constexpr (kCorrects) {
          sums_.read[i] = sums_.read[i] * step;
          mma(sums_.read[i], written_[j], weights(kN, i, j).template b<Bf16>());
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) ending_[half] *= step.x[2 * half];
      add_dots(ending_, to_accumulator(written_[j]), sums_.written[j]);
      put(j, finish_reading(j, x) * kAnchorScaleFactor);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      ending_[half] = warp_sum<4>(ending_[half] * (decays_.step_to(kSide).x[2 * half] * kUp));
    if constexpr (kCorrects) in_.subtract_from_dbeta(read_dots_);
  }

  // Calls put(j, dx) for each block.
  template <class Put>
  FLA_DEVICE void down(Put put) {
#pragma unroll
    for (int i = kSide - 1; i >= 0; --i) {
#pragma unroll
      for (int j = i; j >= 0; --j) {
        Accumulator& sums = sums_.written[j];
        sums = sums * (decays_.step_to(i + 1) * (i + 1 == kSide ? kUp : 1.0F));
        mma(sums, probes_[i], without_diagonal(weights(kP, i, j).template b_transposed<Bf16>(), i == j));
        if constexpr (kCorrects) mma(sums, erased_[i], weights(kN, i, j).template b_transposed<Bf16>());
      }
      add_product(sums_.read[i], sums_.written[i], until_anchor_[i]);
      put(i, sums_.read[i] * kAnchorScaleFactor);

      add_product(dg_[i], to_accumulator(written_[i]) * -1.0F, sums_.written[i]);
      const RunningSums<false> later(dg_[i]);
      dg_[i] = later.starting_from(ending_);
#pragma unroll
      for (int half = 0; half < 2; ++half) ending_[half] += later.total(half);
    }
  }

  // After both.
  FLA_DEVICE void gate_gradient(Fragment& dg) const {
#pragma unroll
    for (int j = 0; j < kSide; ++j) dg[j] = dg_[j] * kProductScaleFactor;
  }

 private:
  // The operands lack kAnchorScaleFactor, and so do the sums. A product of the two lacks it twice.
  static constexpr float kUp = 1.0F / kAnchorScaleFactor;
  static constexpr float kProductScaleFactor = kAnchorScaleFactor * kAnchorScaleFactor;

  FLA_DEVICE auto weights(Weights kind, int row, int column) const {
    return in_.shared.weights[kind].at(row, column);
  }

  // From a block's sums at its anchor. Returns its O.
  FLA_DEVICE Accumulator finish_reading(int i, const Accumulator& x) {
    const Accumulator a = in_.a.at(i, kUp), since_anchor = decays_.since_anchor(i);
    probes_[i] = to_a<Bf16>(a * since_anchor);
    dg_[i] = to_accumulator(probes_[i]) * sums_.probed[i];
    if constexpr (kCorrects) {
      const Accumulator erasing = since_anchor * in_.minus_beta(i);
      erased_[i] = to_a<Bf16>(x * erasing);
      add_product(dg_[i], to_accumulator(erased_[i]), sums_.read[i]);
      const Accumulator read = sums_.read[i] * since_anchor;
      read_dots_[i] = sum_over_channels(x * read) * kProductScaleFactor;
      sums_.read[i] = sums_.read[i] * erasing;
    }
    const OperandB<Bf16> own = weights(kP, i, i).template b<Bf16>();
    Accumulator reading = sums_.probed[i] * since_anchor;
    add_level<true>(reading, to_a<Bf16>(x), own, -1);
    add_level<true>(sums_.read[i], to_a<Bf16>(a), own, -1);
    return reading;
  }

  const SweepInputs<Bf16, kCorrects>& in_;
  ContentSums<Bf16, kCorrects>& sums_;
  const AnchoredDecays& decays_;
  OperandFragment<Bf16> written_, probes_, erased_;  // X, A and -beta X, each decayed to or from its anchor
  Fragment until_anchor_, dg_;
  float read_dots_[kSide];  // X . R
  float ending_[2];         // the terms of the pairs that cross the end of the block at hand
};

}  // namespace fla_verify::gpu::chunked
