// What a chunk with a gate for each channel can work out before the scan: T, X+ and X~ from scores(X, X), and
// W and Z from scores(A, X). Where both are wanted at once they share the loads and the ladder. See
// problem.cuh and ladder.cuh.
//
// Ownership
//   Block: one chunk of one head, 64 channels at a time.
//   Warp:  16 tokens and their diagonal block of the scores. The two levels that span blocks pass their
//          operands through shared memory, and each warp takes one or two of those six blocks.
//
// Shared memory: 44 kB for the addresses, 53 kB for the probes, 70 kB for both.
//
// Rounding to 16 bits: each level's decayed operands; X+, X~ and Z; T and W.
#include "gpu/chunked/ladder.cuh"
#include "gpu/chunked/solver.cuh"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu::chunked {
namespace {

// The operands of levels 4 and 5, as [channel, token].
struct BetweenBlocks {
  Square near, far;
};

// Arrays have the addresses' item first and the probes' last.
template <class T, bool kAddresses, bool kProbes>
struct FactorShared {
  static constexpr int kKinds = int{kAddresses} + int{kProbes};

  union {
    GateTile gates;
    gpu::Square matrix;
  };
  Tile<T, kChunk, kChunk> operands[kProbes ? 2 : 1];
  BetweenBlocks between[kKinds];
  float beta[kChunk];
  float totals[kSide][kChunk];  // each channel's decay over each block of tokens
};

// This warp's blocks of the scores.
struct Scores {
  Accumulator own[kLevels], same, near, far;

  static FLA_DEVICE bool has_near() { return warp_index() < 2; }
  static FLA_DEVICE int near_column() { return 2 * warp_index(); }
  static FLA_DEVICE int far_row() { return 2 + warp_index() / 2; }
  static FLA_DEVICE int far_column() { return warp_index() % 2; }

  // Calls use(row, column, block) for each.
  template <class Use>
  FLA_DEVICE void for_each_block(Use use) const {
    Accumulator diagonal;
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      const int row = Accumulator::row(i), column = Accumulator::column(i), apart = row ^ column;
      const float lower = apart >= 4   ? own[2].x[i]
                          : apart >= 2 ? own[1].x[i]
                          : apart == 1 ? own[0].x[i]
                                       : same.x[i];
      diagonal.x[i] = i / 2 == 1 ? own[3].x[i] : i / 2 == 2 || column > row ? 0.0F : lower;
    }
    use(warp_index(), warp_index(), diagonal);
    use(far_row(), far_column(), far);
    if (has_near()) use(near_column() + 1, near_column(), near);
  }
};

FLA_DEVICE void find_totals(float (&totals)[kSide][kChunk], const GateTile& gates) {
  float2 sum{0.0F, 0.0F};
#pragma unroll
  for (int t = 0; t < 16; ++t) {
    const float2 pair = as_vector<float2>(gates.at(16 * warp_index() + t, 2 * lane_index()));
    sum = {sum.x + pair.x, sum.y + pair.y};
  }
  as_vector<float2>(totals[warp_index()] + 2 * lane_index()) = {fast_exp2(kLog2E * sum.x),
                                                                fast_exp2(kLog2E * sum.y)};
}

// The decay of 16 channels over the blocks of tokens before one, after it, and between it and the chunk's
// middle.
struct BlockDecays {
  Accumulator before, after, to_middle;

  FLA_DEVICE BlockDecays(const float (&totals)[kSide][kChunk], int channel, int block) {
    const auto over = [&](int other, bool counts) {
      const float* own = totals[other] + channel + Accumulator::row(0);
      return by_row(counts ? own[0] : 1.0F, counts ? own[8] : 1.0F);
    };
    before = over(0, block > 0) * over(1, block > 1) * over(2, block > 2);
    after = over(1, block < 1) * over(2, block < 2) * over(3, block < 3);
    to_middle = over(block == 0 ? 1 : 2, block == 0 || block == 3);
  }
};

// Element by element: a choice between whole blocks would put both in local memory.
FLA_DEVICE Accumulator pick(bool first, const Accumulator& a, Accumulator b) {
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) {
    if (first) b.x[i] = a.x[i];
  }
  return b;
}

// At each level a token either reads or is read, so one matrix holds both operands.
template <class T>
FLA_DEVICE void add_level(Scores& scores, int level, const Ladder& ladder, const Accumulator& reader,
                          const Accumulator& x) {
  Accumulator both;
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) {
    both.x[i] = Ladder::is_later(level, i) ? reader.x[i] * ladder.in.x[i] : x.x[i] * ladder.out.x[i];
  }
  const OperandA<T> operand = transposed(to_a<T>(both));
  mma(scores.own[level], operand, to_b(operand));
}

// The warp's tokens and block `c` of the channels of one panel, which has this index in the workspace.
template <class T, bool kAddresses, bool kProbes>
FLA_DEVICE void add_channels(Scores& of_addresses, Scores& of_probes,
                             FactorShared<T, kAddresses, kProbes>& shared, const Problem& p, int64_t index,
                             int c) {
  const int warp = pinned(warp_index()), token = 16 * warp, channel = 16 * c;
  const Accumulator x = to_accumulator(load_a_transposed(shared.operands[0], token, channel));
  Accumulator a{};
  if constexpr (kProbes) {
    a = to_accumulator(load_a_transposed(shared.operands[1], token, channel));
    mma(of_probes.same, load_a(shared.operands[1], token, channel),
        load_b(shared.operands[0], token, channel));
  }

  Ladder ladder(shared.gates, token, channel);
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    if constexpr (kAddresses) add_level<T>(of_addresses, level, ladder, x, x);
    if constexpr (kProbes) add_level<T>(of_probes, level, ladder, a, x);
    ladder.climb(level);
  }

  const BlockDecays decays(shared.totals, channel, warp);
  const Accumulator written = x * ladder.out;
  const auto put_readers = [&](const Accumulator& reader, BetweenBlocks& between, Square& from_start) {
    between.near.at(c, warp).put(to_a<T>(pick(warp % 2 == 1, reader, written)));
    between.far.at(c, warp).put(to_a<T>(pick(warp >= 2, reader, written) * decays.to_middle));
    from_start.at(c, warp).put(to_a<T>(reader * decays.before));
  };
  if constexpr (kAddresses) {
    put_readers(x * ladder.in, shared.between[0], p.addresses[index].read);
    p.addresses[index].write.at(c, warp).put(to_a<T>(written * decays.after));
  }
  if constexpr (kProbes) put_readers(a * ladder.in, shared.between[shared.kKinds - 1], p.decayed[index]);
}

template <class T>
FLA_DEVICE void add_between_blocks(Scores& scores, const BetweenBlocks& between) {
  const auto& [near, far] = between;
#pragma unroll
  for (int c = 0; c < kSide; ++c) {
    mma(scores.far, far.at(c, Scores::far_row()).a_transposed<T>(),
        far.at(c, Scores::far_column()).b_transposed<T>());
    if (Scores::has_near()) {
      const int first = Scores::near_column();
      mma(scores.near, near.at(c, first + 1).a_transposed<T>(), near.at(c, first).b_transposed<T>());
    }
  }
}

template <class T, bool kAddresses, bool kProbes>
__global__ void __launch_bounds__(kChunkThreads, kAddresses&& kProbes ? 3 : 4)
    factor_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_memory<FactorShared<T, kAddresses, kProbes>>();
  const Record record(p);
  if (record.idle()) return;

  Scores of_addresses{}, of_probes{};
#pragma unroll 1
  for (int panel = 0; panel < p.x_panels; ++panel) {
    const int thread = pinned(thread_index());
    load_tile<kChunkThreads>(shared.operands[0], record.of(p.x, panel), thread);
    if constexpr (kProbes) load_tile<kChunkThreads>(shared.operands[1], record.of(p.a, panel), thread);
    load_gates(shared.gates, p, record, panel);
    if (kAddresses && panel == 0 && thread < kChunk)
      shared.beta[thread] = p.beta_rule(record.of(p.beta).load(thread));
    finish_fetches();
    find_totals(shared.totals, shared.gates);
    sync_block();

    const int64_t index = record.index * p.x_panels + panel;
#pragma unroll 1
    for (int c = 0; c < kSide; ++c) add_channels(of_addresses, of_probes, shared, p, index, c);
    if (kAddresses && thread < kChunk) {
      const auto& totals = shared.totals;
      p.addresses[index].decay[thread] =
          totals[0][thread] * totals[1][thread] * totals[2][thread] * totals[3][thread];
    }
    sync_block();
    if constexpr (kAddresses) add_between_blocks<T>(of_addresses, shared.between[0]);
    if constexpr (kProbes) add_between_blocks<T>(of_probes, shared.between[shared.kKinds - 1]);
  }

  if constexpr (kProbes) {
    of_probes.for_each_block([&](int row, int column, const Accumulator& block) {
      p.x_weights[record.index].at(row, column).put(to_a<T>(block));
    });
  }
  if (kAddresses && p.corrects) {
    of_addresses.for_each_block([&](int row, int column, const Accumulator& block) {
      store_scores(shared.matrix, shared.beta, row, column, block);
    });
    solve<T>(p.solvers[record.index], shared.matrix, shared.beta);
  }
}

template <bool kAddresses, bool kProbes>
void launch_factors(const Problem& p, Stream stream) {
  launch(p.is_bf16() ? factor_kernel<Bf16, kAddresses, kProbes> : factor_kernel<Fp16, kAddresses, kProbes>,
         {p.records(), kChunkThreads, sizeof(FactorShared<Bf16, kAddresses, kProbes>)}, stream, p);
}

}  // namespace

void factor_addresses(const Problem& problem, Stream stream) { launch_factors<true, false>(problem, stream); }
void factor_probes(const Problem& problem, Stream stream) { launch_factors<false, true>(problem, stream); }
void factor_by_channel(const Problem& problem, Stream stream) { launch_factors<true, true>(problem, stream); }

}  // namespace fla_verify::gpu::chunked
