// What a chunk with a gate for each channel can work out before the scan: T, X+ and X~ from scores(X, X), and
// W and Z from scores(A, X). Where both are wanted at once they share the loads and the decays. See
// problem.cuh and level_decays.cuh.
//
// Ownership
//   Block: one chunk of one head, 32 channels in a pass.
//   Warp:  16 tokens and their diagonal block of the scores, and one or two of the six blocks below those.
//   Lane:  one channel of the warp's tokens. It goes through the levels alone, with one multiplication for
//          each token and level, and each level's operands reach the tensor cores through shared memory.
//
// Shared memory: 38 kB for the addresses, 46 kB for the probes, 56 kB for both.
//
// Rounding to 16 bits: each level's decayed operands; X+, X~ and Z; T and W.
#include "gpu/core/runtime.h"
#include "gpu/device/rows.cuh"
#include "gpu/recurrences/chunked/level_decays.cuh"
#include "gpu/recurrences/chunked/solver.cuh"
#include "gpu/recurrences/chunked/transfer.cuh"

namespace fla_verify::gpu::chunked {
namespace {

struct FactorParams {
  TensorMap x, a, gates;
  Problem problem;
};

// A lane's channel of a block of tokens.
using Channel = float[16];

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
  uint32_t* row = square.at(0, warp_index()).quarter(channel / 8, 0) + channel % 8 * 4;
  store_vector(row, round_tokens<T>(values, kLevels - 1, false, factor));
  store_vector(row + kQuarterWords, round_tokens<T>(values, kLevels - 1, true, factor));
}

// The left factor of a pass's scores: one octet, or two, the second in the lower rows.
template <class T>
class Readers {
 public:
  template <int kCount>
  explicit FLA_DEVICE Readers(const Octet (&octets)[kCount]) {
    const int lane = lane_index();
    const uint4* row = octets[lane / 8 % kCount].channels + (lane % 8 + lane / 16 * 8);
    load_matrices<true>(first_, row);
    load_matrices<true>(second_, row + 16);
  }

  // Adds to half an accumulator.
  FLA_DEVICE void add_scores(float* sums, const Octet& written) const {
    uint32_t b[4];
    load_matrices<true>(b, written.channels + lane_index());
    mma_16x8x16<T>(sums, first_, b[0], b[1]);
    mma_16x8x16<T>(sums, second_, b[2], b[3]);
  }

 private:
  uint32_t first_[4], second_[4];
};

template <class T>
FLA_DEVICE void add_scores(Accumulator& sums, const Octets& readers, const Octets& written) {
  const Readers<T> left(readers.halves);
  left.add_scores(sums.x, written.halves[0]);
  left.add_scores(sums.x + 4, written.halves[1]);
}

// A kind of reader is X or A. Arrays have X's item first and A's last.
template <class T, bool kAddresses, bool kProbes>
struct FactorShared {
  static constexpr int kKinds = int{kAddresses} + int{kProbes};

  struct Inputs {
    GateTile gates;
    TokenTile<T> operands[kProbes ? 2 : 1];
  };
  struct Level {
    Octet readers[kKinds], written;
  };

  union {
    Inputs inputs;
    gpu::Square matrix;
  };
  union {
    Level level;
    Tile<T, 16, 16> diagonal;
  } own[kSide];
  Octets near[kKinds][kSide], far[kKinds][kSide];  // levels 4 and 5; a block that is read has kind 0 alone
  float totals[kSide][kWarpSize];                  // each channel's decay over each block of tokens
  float beta[kChunk];
  float largest[kSide];  // of each warp's share of W
  uint64_t loaded;
};

// This warp's share of the scores.
template <int kKinds>
struct Scores {
  float within[kLevels][4];  // readers by written tokens, the last kind in the lower rows
  Accumulator near[kKinds], far[kKinds];
  Accumulator same;  // A X^T, for its diagonal

  static FLA_DEVICE bool has_near() { return warp_index() < 2; }
  static FLA_DEVICE int near_column() { return 2 * warp_index(); }
  static FLA_DEVICE int far_row() { return 2 + warp_index() / 2; }
  static FLA_DEVICE int far_column() { return warp_index() % 2; }

  // Calls use(i, j, score) for this lane's pairs j < i within the warp's block.
  template <class Use>
  FLA_DEVICE void for_each_pair(int kind, Use use) const {
#pragma unroll
    for (int e = 0; e < 2 * kLevels; ++e) {
      const int level = e / 2, row = Accumulator::row(0), column = Accumulator::column(e % 2);
      if (row >> level != column >> level) continue;
      use(nth_token(level, true, row), nth_token(level, false, column), within[level][2 * kind + e % 2]);
    }
  }

  // A bound on the lane's scores of one kind.
  FLA_DEVICE float largest(int kind) const {
    float most = fmaxf(lane_largest(same), fmaxf(lane_largest(near[kind]), lane_largest(far[kind])));
#pragma unroll
    for (const auto& level : within)
      most = fmaxf(most, fmaxf(fabsf(level[2 * kind]), fabsf(level[2 * kind + 1])));
    return most;
  }

  // Calls use(row, column, block) for the others.
  template <class Use>
  FLA_DEVICE void for_each_block(int kind, Use use) const {
    use(far_row(), far_column(), far[kind]);
    if (has_near()) use(near_column() + 1, near_column(), near[kind]);
  }
};

// A lane's channel on its way from level to level: the readers times in, and X times out.
template <class T, bool kAddresses, bool kProbes>
class ChannelLevels {
  using Shared = FactorShared<T, kAddresses, kProbes>;
  static constexpr int kKinds = Shared::kKinds;

 public:
  FLA_DEVICE ChannelLevels(const typename Shared::Inputs& inputs, int channel) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int block = 2 * warp_index() + i / 8;
      const auto operand = [&](int n) {
        return to_float(inputs.operands[n].at(i % 8, channel)[8 * kChunk * block]);
      };
      totals_[i] = fast_exp2(kLog2E * *inputs.gates.at(i % 8, channel, block));
      written_[i] = operand(0);
      if constexpr (kAddresses) readers_[0][i] = written_[i] * totals_[i];
      if constexpr (kProbes) readers_[kKinds - 1][i] = operand(1) * totals_[i];
    }
  }

  // Returns the decay over the whole block.
  FLA_DEVICE float score_block(Scores<kKinds>& scores, typename Shared::Level& operands) {
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind)
        operands.readers[kind].channels[lane_index()] = round_tokens<T>(readers_[kind], level, true);
      operands.written.channels[lane_index()] = round_tokens<T>(written_, level, false);
      sync_warp();
      Readers<T>(operands.readers).add_scores(scores.within[level], operands.written);
      sync_warp();
      next_level(level);
    }
    return totals_[0];
  }

  // Leaves the operands of the two levels that span blocks, and writes out those that span the chunk.
  FLA_DEVICE void leave_block(Shared& shared, const Problem& p, int64_t index, int channel) const {
    const int warp = warp_index();
    const auto over = [&](int block, bool counts) {
      return counts ? shared.totals[block][lane_index()] : 1.0F;
    };
    const float before = over(0, warp > 0) * over(1, warp > 1) * over(2, warp > 2);
    const float after = over(1, warp < 1) * over(2, warp < 2) * over(3, warp < 3);
    put_level(shared.near, warp % 2 == 1, 1.0F);
    put_level(shared.far, warp >= 2, over(1, warp == 0) * over(2, warp == 3));
    if constexpr (kAddresses) {
      Addresses& addresses = p.addresses[index];
      put_tokens<T>(addresses.read, channel, readers_[0], before);
      put_tokens<T>(addresses.write, channel, written_, after);
      if (warp == 0) addresses.decay[channel] = totals_[0] * after;
    }
    if constexpr (kProbes) put_tokens<T>(p.decayed[index], channel, readers_[kKinds - 1], before);
  }

 private:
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
        operands[kind][warp_index()].template put<T>(readers_[kind], factor);
    } else {
      operands[0][warp_index()].template put<T>(written_, factor);
    }
  }

  Channel readers_[kKinds], written_;
  Channel totals_;  // over each run of this level; the rest is unused
};

template <class T, class Shared, int kKinds>
FLA_DEVICE void add_between_blocks(Scores<kKinds>& scores, const Shared& shared) {
#pragma unroll
  for (int kind = 0; kind < kKinds; ++kind) {
    add_scores<T>(scores.far[kind], shared.far[kind][scores.far_row()], shared.far[0][scores.far_column()]);
    if (!scores.has_near()) continue;
    const int first = scores.near_column();
    add_scores<T>(scores.near[kind], shared.near[kind][first + 1], shared.near[0][first]);
  }
}

template <class T, int kKinds>
FLA_DEVICE void store_weights(Triangle& weights, const Scores<kKinds>& scores, Tile<T, 16, 16>& tile,
                              float factor) {
  Accumulator diagonal;
#pragma unroll
  for (int e = 0; e < Accumulator::kSize; ++e)
    diagonal.x[e] = Accumulator::row(e) == Accumulator::column(e) ? scores.same.x[e] * factor : 0.0F;
  store_block(tile, 0, 0, diagonal);
  sync_warp();
  scores.for_each_pair(kKinds - 1,
                       [&](int i, int j, float score) { tile(i, j) = from_float<T>(score * factor); });
  sync_warp();
  weights.at(warp_index(), warp_index()).put(load_a(tile, 0, 0));
  scores.for_each_block(kKinds - 1, [&](int row, int column, const Accumulator& block) {
    weights.at(row, column).put(to_a<T>(block * factor));
  });
}

template <int kKinds>
FLA_DEVICE void store_gram(gpu::Square& matrix, const Scores<kKinds>& scores, const float* beta) {
  const int corner = 16 * warp_index();
  scores.for_each_pair(
      0, [&](int i, int j, float score) { matrix(corner + i, corner + j) = score * beta[corner + i]; });
  scores.for_each_block(0, [&](int row, int column, const Accumulator& block) {
    store_scores(matrix, beta, row, column, block);
  });
}

template <class T, bool kAddresses, bool kProbes>
__global__ void __launch_bounds__(kChunkThreads, kAddresses&& kProbes ? 3 : 4)
    factor_kernel(const __grid_constant__ FactorParams launch) {
  using Shared = FactorShared<T, kAddresses, kProbes>;
  const Problem& p = launch.problem;
  auto& shared = tile_memory<Shared>();
  const Record record(p);
  if (record.idle()) return;
  const int warp = warp_index();

  auto& [gates, operands] = shared.inputs;
  OwnLoads loads(shared.loaded);
  const auto fetch_tile = [&](int tile) {
    loads.load(operands[0], p.x.tensor, launch.x, record.place(tile, p.x.group));
    if constexpr (kProbes) loads.load(operands[1], p.a.tensor, launch.a, record.place(tile, p.a.group));
    loads.load(gates, p.gates, launch.gates, record.place(tile));
  };
  fetch_tile(0);
  if (kAddresses && thread_index() < kChunk)
    shared.beta[thread_index()] = p.beta_rule(record.of(p.beta).load(thread_index()));
  sync_block();

  Scores<Shared::kKinds> scores{};
#pragma unroll 1
  for (int pass = 0; pass < 2 * p.x_tiles; ++pass) {
    const int tile = pass / 2, half = pass % 2, channel = kWarpSize * half + lane_index();
    if (half == 0) loads.finish();
    if constexpr (kProbes) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        mma(scores.same, get_block(operands[1], warp, 2 * half + c),
            load_tile_block<Over::kColumns>(operands[0], 16 * warp, 16 * (2 * half + c)));
      }
    }
    ChannelLevels<T, kAddresses, kProbes> levels(shared.inputs, channel);
    shared.totals[warp][lane_index()] = levels.score_block(scores, shared.own[warp].level);
    sync_block();
    levels.leave_block(shared, p, record.index * p.x_tiles + tile, channel);
    if (half == 1 && tile + 1 < p.x_tiles) fetch_tile(tile + 1);
    sync_block();
    add_between_blocks<T>(scores, shared);
  }

  if constexpr (kProbes) {
    const float scale_factor =
        choose_weight_scale_factor<T>(scores.largest(Shared::kKinds - 1), shared.largest);
    if (kNeedsScaling<T> && thread_index() == 0) p.x_weight_scale_factors[record.index] = scale_factor;
    store_weights(p.x_weights[record.index], scores, shared.own[warp].diagonal, inverse(scale_factor));
  }
  if (kAddresses && p.corrects) {
    store_gram(shared.matrix, scores, shared.beta);
    solve<T>(p.solvers[record.index], shared.matrix, shared.beta);
  }
}

template <bool kAddresses, bool kProbes>
void launch_factors(const Problem& p, Stream stream) {
  launch(p.is_bf16() ? factor_kernel<Bf16, kAddresses, kProbes> : factor_kernel<Fp16, kAddresses, kProbes>,
         {p.records(), kChunkThreads, sizeof(FactorShared<Bf16, kAddresses, kProbes>)}, stream,
         {map_tensor(p.x.tensor, p.sequences), map_tensor(p.a.tensor, p.sequences),
          map_gates(p.gates, p.sequences), p});
}

}  // namespace

void factor_addresses(const Problem& problem, Stream stream) { launch_factors<true, false>(problem, stream); }
void factor_probes(const Problem& problem, Stream stream) { launch_factors<false, true>(problem, stream); }
void factor_by_channel(const Problem& problem, Stream stream) { launch_factors<true, true>(problem, stream); }

}  // namespace fla_verify::gpu::chunked
