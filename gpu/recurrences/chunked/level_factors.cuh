// The factors of channel_scores.cuh for any gates, by the levels of level_decays.cuh.
//
// A warpgroup takes 32 channels in a pass.
//   Warp:  16 tokens, and its share of the scores.
//   Lane:  one channel of the warp's tokens. It goes through the levels alone, with one multiplication for
//          each token and level, and each level's operands reach the tensor cores through shared memory.
//
// Rounding to 16 bits: each level's decayed operands, which have their norm by then; X+, X~ and Z.
#pragma once

#include "gpu/recurrences/chunked/channel_scores.cuh"
#include "gpu/recurrences/chunked/level_decays.cuh"

namespace fla_verify::gpu::chunked {

// Of the eight tokens of a block that read at this level, or of those that are read.
FLA_DEVICE constexpr int nth_token(int level, bool later, int n) {
  return n + (n >> level << level) + (int{later} << level);
}

template <class T>
FLA_DEVICE uint4 round_tokens(const Channel& values, int level, bool later, float factor = 1.0F) {
  const auto pair = [&](int n) {
    return pack<T>(values[nth_token(level, later, n)] * factor,
                   values[nth_token(level, later, n + 1)] * factor);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Eight tokens of a pass, as [channel, token].
struct Octet {
  uint4 channels[kWarpSize];
};

// A block of tokens.
struct Octets {
  Octet halves[2];

  template <class T>
  FLA_DEVICE void put(const Channel& values, float factor = 1.0F) {
    halves[0].channels[lane_index()] = round_tokens<T>(values, kLevels - 1, false, factor);
    halves[1].channels[lane_index()] = round_tokens<T>(values, kLevels - 1, true, factor);
  }
};

// The same, to the warp's tokens and the pass's channels of a Square.
template <class T>
FLA_DEVICE void put_tokens(Square& square, int channel, const Channel& values, float factor) {
  uint32_t* row = square.at(0, own_block_row()).quarter(channel / 8, 0) + channel % 8 * 4;
  as_vector<uint4>(row) = round_tokens<T>(values, kLevels - 1, false, factor);
  as_vector<uint4>(row + kQuarterWords) = round_tokens<T>(values, kLevels - 1, true, factor);
}

// The left factor of a pass's scores: one octet, or two, the second in the lower rows.
struct Readers {
  uint32_t first[4], second[4];

  template <int kCount>
  explicit FLA_DEVICE Readers(const Octet (&octets)[kCount]) {
    const int lane = lane_index();
    const uint4* row = octets[lane / 8 % kCount].channels + (lane % 8 + lane / 16 * 8);
    load_matrices<true>(first, row);
    load_matrices<true>(second, row + 16);
  }
};

// The right factor.
struct Written {
  uint32_t b[4];

  explicit FLA_DEVICE Written(const Octet& octet) { load_matrices<true>(b, octet.channels + lane_index()); }
};

// Adds to half an accumulator.
template <class T>
FLA_DEVICE void add_scores(float* sums, const Readers& readers, const Written& written) {
  mma_16x8x16<T>(sums, readers.first, written.b[0], written.b[1]);
  mma_16x8x16<T>(sums, readers.second, written.b[2], written.b[3]);
}

// Where the operands of a pass meet.
template <class T, int kKinds>
struct LevelOperands {
  struct Level {
    Octet readers[kKinds], written;
  };

  union {
    Level level;
    DiagonalBlock diagonal;
  } own[kSide];
  Octets near[kKinds][kSide], far[kKinds][kSide];  // levels 4 and 5; a block that is read has kind 0 alone
  float totals[kSide][kWarpSize];                  // each channel's decay over each block of tokens
};

// The scores within a warp's block of tokens, as the levels give them.
template <int kKinds>
struct LevelScores {
  float by_level[kLevels][4];  // readers by written tokens, the last kind in the lower rows

  FLA_DEVICE DiagonalScores<kKinds> in_order(DiagonalBlock& scratch) const {
    DiagonalScores<kKinds> scores;
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
      sync_warp();
#pragma unroll
      for (int e = 0; e < 2 * kLevels; ++e) {
        const int level = e / 2, row = Accumulator::row(0), column = Accumulator::column(e % 2);
        if (row >> level != column >> level) continue;
        scratch(nth_token(level, true, row), nth_token(level, false, column)) =
            by_level[level][2 * kind + e % 2];
      }
      sync_warp();
      scores.blocks[kind] = load_block(scratch, 0, 0);
    }
    return scores;
  }
};

// A lane's channel on its way from level to level: the readers times in, and X times out.
template <class T, bool kAddresses, bool kProbes>
class ChannelLevels {
  static constexpr int kKinds = int{kAddresses} + int{kProbes};
  using Shared = LevelOperands<T, kKinds>;

 public:
  // `norms` is null unless X or A has one.
  FLA_DEVICE ChannelLevels(const OperandTiles<T, kProbes>& operands, const Channel& decays,
                           const Norms* norms, int channel) {
    Channel& probes = readers_[kKinds - 1];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int block = 2 * own_block_row() + i / 8;
      const auto operand = [&](int n) {
        return to_float(operands[n].at(i % 8, channel)[8 * kChunk * block]);
      };
      totals_[i] = decays[i];
      written_[i] = operand(0);
      if constexpr (kProbes) probes[i] = operand(1);
    }
    if (norms != nullptr) {
      normalize(written_, norms->keys);
      normalize(probes, norms->queries);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if constexpr (kAddresses) readers_[0][i] = written_[i] * totals_[i];
      if constexpr (kProbes) probes[i] *= totals_[i];
    }
  }

  // Returns the decay over the whole block.
  FLA_DEVICE float score_block(LevelScores<kKinds>& scores, typename Shared::Level& operands) {
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind)
        operands.readers[kind].channels[lane_index()] = round_tokens<T>(readers_[kind], level, true);
      operands.written.channels[lane_index()] = round_tokens<T>(written_, level, false);
      sync_warp();
      const Readers readers(operands.readers);
      const Written written(operands.written);
      next_level(level);
      add_scores<T>(scores.by_level[level], readers, written);
      sync_warp();
    }
    return totals_[0];
  }

  // Leaves the operands of the two levels that span blocks, and writes out those that span the chunk.
  FLA_DEVICE void leave_block(Shared& shared, Addresses* addresses, Square* decayed, int channel) const {
    const int warp = own_block_row();
    const auto over = [&](int block, bool counts) {
      return counts ? shared.totals[block][lane_index()] : 1.0F;
    };
    const float before = over(0, warp > 0) * over(1, warp > 1) * over(2, warp > 2);
    const float after = over(1, warp < 1) * over(2, warp < 2) * over(3, warp < 3);
    put_level(shared.near, warp % 2 == 1, 1.0F);
    put_level(shared.far, warp >= 2, over(1, warp == 0) * over(2, warp == 3));
    if constexpr (kAddresses) {
      put_tokens<T>(addresses->read, channel, readers_[0], before);
      put_tokens<T>(addresses->write, channel, written_, after);
      if (warp == 0) addresses->decay[channel] = totals_[0] * after;
    }
    if constexpr (kProbes) put_tokens<T>(*decayed, channel, readers_[kKinds - 1], before);
  }

 private:
  static FLA_DEVICE void normalize(Channel& values, const float* norms) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const float4 r = as_vector<float4>(norms + 16 * own_block_row() + i);
      values[i] *= r.x;
      values[i + 1] *= r.y;
      values[i + 2] *= r.z;
      values[i + 3] *= r.w;
    }
  }

  FLA_DEVICE void next_level(int level) {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int run = n >> level;
      written_[nth_token(level, false, n)] *= totals_[2 * run + 1];
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) readers_[kind][nth_token(level, true, n)] *= totals_[2 * run];
    }
#pragma unroll
    for (int run = 0; run < 8; ++run) totals_[run] = totals_[2 * run] * totals_[2 * run + 1];
  }

  FLA_DEVICE void put_level(Octets (&operands)[kKinds][kSide], bool later, float factor) const {
    if (later) {
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind)
        operands[kind][own_block_row()].template put<T>(readers_[kind], factor);
    } else {
      operands[0][own_block_row()].template put<T>(written_, factor);
    }
  }

  Channel readers_[kKinds], written_;
  Channel totals_;  // over each run of this level; the rest is unused
};

template <class T, int kKinds>
FLA_DEVICE void add_between_blocks(LowerScores<kKinds>& scores, const LevelOperands<T, kKinds>& shared) {
  const Octets &far = shared.far[0][scores.far_column()], &near = shared.near[0][scores.near_column()];
  const Written far_written[] = {Written(far.halves[0]), Written(far.halves[1])};
  const Readers far_readers[] = {Readers(shared.far[0][scores.far_row()].halves),
                                 Readers(shared.far[kKinds - 1][scores.far_row()].halves)};
  const Written near_written[] = {Written(near.halves[0]), Written(near.halves[1])};
  const Readers near_readers(shared.near[scores.near_kind()][scores.near_column() + 1].halves);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind)
      add_scores<T>(scores.far[kind].x + 4 * half, far_readers[kind], far_written[half]);
    add_scores<T>(scores.near.x + 4 * half, near_readers, near_written[half]);
  }
}

// One tile's scores. It also leaves X+, X~ and Z. read_decays(g, channel) gives those of the warp's tokens.
// `sync` is a barrier for the warpgroup. It calls done_reading() after the one that frees the tile's operands
// and gates.
template <bool kAddresses, bool kProbes, class T, int kKinds>
FLA_DEVICE void score_by_levels(DiagonalScores<kKinds>& diagonal, LowerScores<kKinds>& lower,
                                LevelOperands<T, kKinds>& shared, const OperandTiles<T, kProbes>& operands,
                                auto read_decays, const Norms* norms, Addresses* addresses, Square* decayed,
                                auto sync, auto done_reading) {
  const int warp = own_block_row();
  LevelScores<kKinds> within{};
  lower = {};
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const int channel = kWarpSize * half + lane_index();
    Channel g;
    read_decays(g, channel);
    ChannelLevels<T, kAddresses, kProbes> levels(operands, g, norms, channel);
    shared.totals[warp][lane_index()] = levels.score_block(within, shared.own[warp].level);
    sync();
    if (half == 1) done_reading();
    levels.leave_block(shared, addresses, decayed, channel);
    sync();
    add_between_blocks<T>(lower, shared);
  }
  diagonal = within.in_order(shared.own[warp].diagonal);
}

}  // namespace fla_verify::gpu::chunked
