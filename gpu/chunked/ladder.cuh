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

#include "gpu/chunked/problem.cuh"

namespace fla_verify::gpu::chunked {

using GateTile = Tile<float, kChunk, kChunk>;  // [token, channel]

// Starts loading a panel of the gates. A single gate, or none, is repeated for every channel.
FLA_DEVICE void load_gates(GateTile& tile, const Problem& p, const Record& record, int panel) {
  const int thread = pinned(thread_index());
  if (p.gates.columns > 1) {
    load_tile<kChunkThreads>(tile, record.of(p.gates, panel), thread);
    return;
  }
  const float gate = record.of(p.gates).load(thread % kChunk);
  float* half_row = tile.at(thread % kChunk, thread / kChunk * (kChunk / 2));
#pragma unroll
  for (int c = 0; c < kChunk / 2; c += 4) as_vector<float4>(half_row + c) = {gate, gate, gate, gate};
}

inline constexpr int kLevels = 4;  // within a block of 16 tokens

// The factors of 16 channels (rows) and 16 tokens (columns), at level 0 to begin with.
struct Ladder {
  Accumulator in, out;
  float total[4];  // over the run that holds each of the lane's pairs

  FLA_DEVICE Ladder(const GateTile& gates, int token, int channel) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      in.x[i] = fast_exp2(kLog2E * gates(token + Accumulator::column(i), channel + Accumulator::row(i)));
      out.x[i] = 1.0F;
    }
  }

  // Whether element i's token has this bit set, and so reads at this level; if not, it is read.
  static FLA_DEVICE bool is_later(int level, int i) { return (Accumulator::column(i) >> level & 1) != 0; }

  // From `level` to the next.
  FLA_DEVICE void climb(int level) {
    float other[4];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      if (level == 0) {
        out.x[2 * pair] = in.x[2 * pair + 1];
        total[pair] = in.x[2 * pair + 1] *= in.x[2 * pair];
      } else {
        other[pair] = level == 3 ? total[pair ^ 2] : shuffle_xor(total[pair], level);
      }
    }
    if (level == 0) return;
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      const bool later = level == 3 ? i >= 4 : (lane_index() & level) != 0;
      if (later) in.x[i] *= other[i / 2];
      if (!later) out.x[i] *= other[i / 2];
    }
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) total[pair] *= other[pair];
  }

  // At the top: each channel's decay over all 16 tokens.
  FLA_DEVICE Accumulator whole() const { return by_row(total[0], total[1]); }
};

// Whether two tokens of one block meet at this level. Level -1 pairs each token with itself.
FLA_DEVICE bool meet_at(int level, int i, int j) { return level < 0 ? i == j : (i ^ j) >> level == 1; }

// The weights of a diagonal block that belong to one level, with zeros for the others.
template <class T>
FLA_DEVICE OperandB<T> at_level(const OperandB<T>& weights, int level) {
  if (level == 3) return {{0, weights.r[1], weights.r[2], 0}};
  const int row = Accumulator::row(0), column = Accumulator::column(0);
  const uint32_t mask =
      (meet_at(level, row, column) ? 0xffffU : 0) | (meet_at(level, row, column + 1) ? 0xffff0000U : 0);
  return {{weights.r[0] & mask, 0, 0, weights.r[3] & mask}};
}

}  // namespace fla_verify::gpu::chunked
