// The factors of channel_scores.cuh, for X or for both kinds of reader, and for the gates that
// anchored_decays.cuh takes. For one kind alone the levels are as fast, unless a reading shares the decays.
//
// A warp makes the operands of 16 channels, over all tokens, in registers. After a barrier each warp sums its
// share of the scores over the tile's channels.
//
// Rounding to bf16: X and A since their anchor, of which X+ and Z are exact multiples; X until its anchor;
// and X~. All have their norm by then.
#pragma once

#include "gpu/recurrences/chunked/anchored_decays.cuh"
#include "gpu/recurrences/chunked/channel_scores.cuh"

namespace fla_verify::gpu::chunked {

// Of two pairs of bf16.
FLA_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
#ifdef FLA_EMULATED
  return pack<Bf16>(unpack<Bf16>(a).x * unpack<Bf16>(b).x, unpack<Bf16>(a).y * unpack<Bf16>(b).y);
#else
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000U));
  return a;
#endif
}

// The factors are powers of two.
FLA_DEVICE OperandA<Bf16> times_rows(OperandA<Bf16> block, const Accumulator& factors) {
  const OperandA<Bf16> rounded = to_a<Bf16>(factors);
#pragma unroll
  for (int m = 0; m < 4; ++m) block.r[m] = multiply_pairs(block.r[m], rounded.r[m]);
  return block;
}

// One tile of channels, as [channel, token].
template <int kKinds>
struct AnchoredOperands {
  static constexpr bool kProbes = kKinds == 2;

  Square readers[kKinds], written;  // the last lacks kAnchorScaleFactor

  // [to which block, block of channels, lane % 4], as the lane's elements of a right factor need them. Those
  // to block 0 are ones.
  alignas(8) Bf16 steps[kSide][kSide][4][4];

  // Also leaves X+, X~ and Z, in shared memory or in global. `norms` is null unless X or A has one.
  template <bool kToShared>
  FLA_DEVICE void put(const OperandTiles<Bf16, kProbes>& given, const AnchoredDecays& decays,
                      const Norms* norms, Addresses* addresses, Square* decayed) {
    const int channels = own_block_row();
    Accumulator before[kSide],
        after[kSide];  // from the chunk's start to the last anchor; from the next to its end
    before[0] = after[kSide - 1] = by_row(1.0F, 1.0F);
#pragma unroll
    for (int i = 1, j = kSide - 2; i < kSide; ++i, --j) {
      before[i] = before[i - 1] * decays.step_to(i - 1);
      after[j] = after[j + 1] * decays.step_to(j + 2);
    }
    const auto leave = [&](Square& square, int i, const OperandA<Bf16>& block) {
      if constexpr (kToShared) square.at(channels, i).put_shared(block);
      if constexpr (!kToShared) square.at(channels, i).put(block);
    };
    const auto put_reader = [&](int kind, Square& from_chunk_start, int i, const Accumulator& values) {
      const OperandA<Bf16> block = to_a<Bf16>(values), stepped = times_rows(block, decays.step_to(i));
      readers[kind].at(channels, i).put_shared(block);
      leave(from_chunk_start, i, i == 0 ? stepped : times_rows(stepped, before[i]));
    };
    // Compiled with and without norms, so that no branch separates the blocks.
    const auto put_blocks = [&](bool has_norms) {
      OperandA<Bf16> stored[kSide][kKinds];  // loads cannot pass the stores
#pragma unroll
      for (int i = 0; i < kKinds * kSide; ++i)
        stored[i / kKinds][i % kKinds] = get_block<true>(given[i % kKinds], i / kKinds, channels);
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        Accumulator x = to_accumulator(stored[i][0]), a = to_accumulator(stored[i][kKinds - 1]);
        if (has_norms) {
          x = x * broadcast_columns(norms->keys + 16 * i);
          a = a * broadcast_columns(norms->queries + 16 * i);
        }
        const Accumulator since_anchor = decays.since_anchor(i), until_anchor = x * decays.until_anchor(i);
        written.at(channels, i)
            .put_shared(
                times_rows(to_a<Bf16>(until_anchor), by_row(1.0F, 1.0F) * (1.0F / kAnchorScaleFactor)));
        leave(addresses->write, i, to_a<Bf16>(until_anchor * decays.step_to(i + 1) * after[i]));
        put_reader(0, addresses->read, i, x * since_anchor);
        if constexpr (kProbes) put_reader(1, *decayed, i, a * since_anchor);
      }
    };
    if (norms != nullptr) {
      put_blocks(true);
    } else {
      put_blocks(false);
    }

    put_steps(decays);
    const Accumulator whole = before[kSide - 1] * after[kSide - 3];
    if (const int half = lane_index() % 4; half < 2)
      addresses->decay[16 * channels + lane_row(half)] = half == 0 ? whole.x[0] : whole.x[2];
  }

  FLA_DEVICE DiagonalScores<kKinds> diagonal_scores() const {
    DiagonalScores<kKinds> scores{};
    const int i = own_block_row();
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      const OperandB<Bf16> right = written_at(c, i);
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) mma(scores.blocks[kind], readers_at(kind, c, i), right);
    }
#pragma unroll
    for (Accumulator& block : scores.blocks) block = block * kAnchorScaleFactor;
    return scores;
  }

  FLA_DEVICE LowerScores<kKinds> lower_scores() const {
    LowerScores<kKinds> scores{};
    const int i = scores.far_row(), j = scores.far_column(), near = scores.near_column();
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      OperandB<Bf16> right = written_at(c, j);
#pragma unroll
      for (int block = 1; block < kSide; ++block) right = step(right, c, j < block && block <= i ? block : 0);
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) mma(scores.far[kind], readers_at(kind, c, i), right);
      mma(scores.near, readers_at(scores.near_kind(), c, near + 1), step(written_at(c, near), c, near + 1));
    }
#pragma unroll
    for (Accumulator& block : scores.far) block = block * kAnchorScaleFactor;
    scores.near = scores.near * kAnchorScaleFactor;
    return scores;
  }

 private:
  FLA_DEVICE void put_steps(const AnchoredDecays& decays) {
    const int own = lane_index() % 4, row = lane_row(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float value = 1.0F;
#pragma unroll
      for (int block = 1; block < kSide; ++block)
        value = block == own ? decays.step_to(block).x[2 * half] : value;
      steps[own][own_block_row()][row / 2][2 * half + row % 2] = from_float<Bf16>(value);
    }
  }

  FLA_DEVICE OperandA<Bf16> readers_at(int kind, int channels, int tokens) const {
    return readers[kind].at(channels, tokens).template a_transposed<Bf16>();
  }
  FLA_DEVICE OperandB<Bf16> written_at(int channels, int tokens) const {
    return written.at(channels, tokens).b_transposed<Bf16>();
  }

  FLA_DEVICE OperandB<Bf16> step(const OperandB<Bf16>& right, int channels, int to_block) const {
    const uint2 factors = as_vector<uint2>(steps[to_block][channels][lane_index() % 4]);
    return {{multiply_pairs(right.r[0], factors.x), multiply_pairs(right.r[1], factors.y),
             multiply_pairs(right.r[2], factors.x), multiply_pairs(right.r[3], factors.y)}};
  }
};

}  // namespace fla_verify::gpu::chunked
