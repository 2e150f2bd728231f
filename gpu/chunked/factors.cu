// What a chunk with a gate for each channel can work out before the scan: T, X+ and X~ from scores(X, X), or
// W and Z from scores(A, X). See problem.cuh and ladder.cuh.
//
// Ownership
//   Block: one chunk of one head, 64 channels at a time.
//   Warp:  16 tokens and their diagonal block of the scores. The two levels that span blocks pass their
//          operands through shared memory, and each warp takes one or two of those six blocks.
//
// Shared memory: 44 kB, or 53 kB with the probes.
//
// Rounding to 16 bits: each level's decayed operands; X+, X~ and Z; T and W.
#include "gpu/chunked/ladder.cuh"
#include "gpu/chunked/solver.cuh"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu::chunked {
namespace {

template <class T, bool kProbes>
struct FactorShared {
  union {
    GateTile gates;
    gpu::Square matrix;
  };
  Tile<T, kChunk, kChunk> operands[kProbes ? 2 : 1];  // X first, A last
  Square near, far;                                   // of levels 4 and 5, as [channel, token]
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

// The decay of 16 channels over the blocks of tokens from `first` to before `past`.
FLA_DEVICE Accumulator decay_over(const float (&totals)[kSide][kChunk], int channel, int first, int past) {
  float upper = 1.0F, lower = 1.0F;
#pragma unroll 1
  for (int block = first; block < past; ++block) {
    upper *= totals[block][channel + Accumulator::row(0)];
    lower *= totals[block][channel + Accumulator::row(2)];
  }
  return by_row(upper, lower);
}

// Element by element: a choice between whole blocks would put both in local memory.
FLA_DEVICE Accumulator pick(bool first, const Accumulator& a, Accumulator b) {
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) {
    if (first) b.x[i] = a.x[i];
  }
  return b;
}

// The warp's tokens and the panel's block `c` of channels. `write` is null with the probes.
template <class T, bool kProbes>
FLA_DEVICE void add_channels(Scores& scores, FactorShared<T, kProbes>& shared, int c, Square& read,
                             Square* write) {
  const int warp = pinned(warp_index()), token = 16 * warp, channel = 16 * c;
  const Accumulator x = to_accumulator(load_a_transposed(shared.operands[0], token, channel));
  Accumulator a = x;
  if constexpr (kProbes) {
    a = to_accumulator(load_a_transposed(shared.operands[1], token, channel));
    mma(scores.same, load_a(shared.operands[1], token, channel), load_b(shared.operands[0], token, channel));
  }

  // At each level a token either reads or is read, so one matrix holds both operands.
  Ladder ladder(shared.gates, token, channel);
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    Accumulator both;
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      both.x[i] = Ladder::is_later(level, i) ? a.x[i] * ladder.in.x[i] : x.x[i] * ladder.out.x[i];
    }
    const OperandA<T> operand = transposed(to_a<T>(both));
    mma(scores.own[level], operand, to_b(operand));
    ladder.climb(level);
  }

  const Accumulator reader = a * ladder.in, written = x * ladder.out;
  const Accumulator to_middle = decay_over(shared.totals, channel, min(warp + 1, 2), max(warp, 2));
  shared.near.at[c][warp].put(to_a<T>(pick(warp % 2 == 1, reader, written)));
  shared.far.at[c][warp].put(to_a<T>(pick(warp >= 2, reader, written) * to_middle));
  read.at[c][warp].put(to_a<T>(reader * decay_over(shared.totals, channel, 0, warp)));
  if constexpr (!kProbes) {
    write->at[c][warp].put(to_a<T>(written * decay_over(shared.totals, channel, warp + 1, kSide)));
  }
}

template <class T>
FLA_DEVICE void add_between_blocks(Scores& scores, const Square& near, const Square& far) {
#pragma unroll
  for (int c = 0; c < kSide; ++c) {
    mma(scores.far, far.at[c][Scores::far_row()].a_transposed<T>(),
        far.at[c][Scores::far_column()].b_transposed<T>());
    if (Scores::has_near()) {
      const Block* pair = near.at[c] + Scores::near_column();
      mma(scores.near, pair[1].a_transposed<T>(), pair[0].b_transposed<T>());
    }
  }
}

template <class T, bool kProbes>
__global__ void __launch_bounds__(kChunkThreads, 4) factor_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_memory<FactorShared<T, kProbes>>();
  const Record record(p);
  if (record.idle()) return;

  Scores scores{};
#pragma unroll 1
  for (int panel = 0; panel < p.x_panels; ++panel) {
    const int thread = pinned(thread_index());
    load_tile<kChunkThreads>(shared.operands[0], record.of(p.x, panel), thread);
    if constexpr (kProbes) load_tile<kChunkThreads>(shared.operands[1], record.of(p.a, panel), thread);
    load_gates(shared.gates, p, record, panel);
    if (!kProbes && panel == 0 && thread < kChunk)
      shared.beta[thread] = p.beta_rule(record.of(p.beta).load(thread));
    finish_fetches();
    find_totals(shared.totals, shared.gates);
    sync_block();

    const int64_t index = record.index * p.x_panels + panel;
    Addresses* addresses = kProbes ? nullptr : p.addresses + index;
#pragma unroll 1
    for (int c = 0; c < kSide; ++c) {
      add_channels(scores, shared, c, kProbes ? p.decayed[index] : addresses->read,
                   kProbes ? nullptr : &addresses->write);
    }
    if (!kProbes && thread < kChunk) {
      const auto& totals = shared.totals;
      addresses->decay[thread] =
          totals[0][thread] * totals[1][thread] * totals[2][thread] * totals[3][thread];
    }
    sync_block();
    add_between_blocks<T>(scores, shared.near, shared.far);
  }

  scores.for_each_block([&](int row, int column, const Accumulator& block) {
    if constexpr (kProbes) {
      p.x_weights[record.index].at(row, column).put(to_a<T>(block));
    } else {
      store_scores(shared.matrix, shared.beta, row, column, block);
    }
  });
  if (!kProbes && p.corrects) solve<T>(p.solvers[record.index], shared.matrix, shared.beta);
}

template <bool kProbes>
void launch_factors(const Problem& p, Stream stream) {
  launch(p.is_bf16() ? factor_kernel<Bf16, kProbes> : factor_kernel<Fp16, kProbes>,
         {p.records(), kChunkThreads, sizeof(FactorShared<Bf16, kProbes>)}, stream, p);
}

}  // namespace

void factor_addresses(const Problem& problem, Stream stream) { launch_factors<false>(problem, stream); }
void factor_probes(const Problem& problem, Stream stream) { launch_factors<true>(problem, stream); }

}  // namespace fla_verify::gpu::chunked
