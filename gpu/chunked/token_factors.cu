// T, W and the decays of a chunk whose head has one gate for each token: see problem.cuh. A decay between two
// tokens is then one number, which scales their product after the tensor cores have formed it.
//
// Ownership
//   Block: one chunk of one head, 64 channels at a time.
//   Warp:  16 tokens, and their row of blocks of X X^T, A X^T and T.
//
// Shared memory: 19 kB. Rounding to 16 bits: T and W.
#include "gpu/chunked/solver.cuh"
#include "gpu/core/runtime.h"
#include "gpu/device/decay.cuh"

namespace fla_verify::gpu::chunked {
namespace {

template <class T>
struct TokenShared {
  union {
    Tile<T, kChunk, kChunk> operands[2];  // X and A
    gpu::Square matrix;
  };
  GateSums gates;
  float beta[kChunk];
};

// The lower part of the decays from block `column` of tokens to the warp's.
FLA_DEVICE Accumulator decays_from(const GateSums& gates, int column) {
  Accumulator block;
#pragma unroll
  for (int e = 0; e < Accumulator::kSize; ++e) {
    const int i = 16 * warp_index() + Accumulator::row(e), j = 16 * column + Accumulator::column(e);
    block.x[e] = j <= i ? gates.decay(i, j) : 0.0F;
  }
  return block;
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 4) token_factor_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_memory<TokenShared<T>>();
  const Record record(p);
  if (record.idle()) return;
  const int warp = warp_index(), thread = thread_index();

  Accumulator gram[kSide] = {}, weights[kSide] = {};
#pragma unroll 1
  for (int panel = 0; panel < p.x_panels; ++panel) {
    load_tile<kChunkThreads>(shared.operands[0], record.of(p.x, panel), pinned(thread));
    load_tile<kChunkThreads>(shared.operands[1], record.of(p.a, panel), pinned(thread));
    if (panel == 0 && warp == 0) {
      shared.gates.fill(record.of(p.gates).load(2 * thread), record.of(p.gates).load(2 * thread + 1));
    } else if (panel == 0 && thread >= kChunk) {
      shared.beta[thread - kChunk] = p.beta_rule(record.of(p.beta).load(thread - kChunk));
    }
    finish_fetches();
#pragma unroll
    for (int c = 0; c < kChunk; c += 16) {
      const OperandA<T> x = load_a(shared.operands[0], 16 * warp, c),
                        a = load_a(shared.operands[1], 16 * warp, c);
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        if (j > warp) continue;
        const OperandB<T> earlier = load_b(shared.operands[0], 16 * j, c);
        mma(gram[j], x, earlier);
        mma(weights[j], a, earlier);
      }
    }
    sync_block();
  }

  TokenDecays& decays = p.token_decays[record.index];
  if (thread < kChunk) {
    decays.from_start[thread] = shared.gates.decay_through(thread);
  } else {
    decays.to_end[thread - kChunk] = shared.gates.decay(kChunk - 1, thread - kChunk);
  }
#pragma unroll
  for (int j = 0; j < kSide; ++j) {
    if (j > warp) continue;
    const Accumulator decay = decays_from(shared.gates, j);
    p.x_weights[record.index].at(warp, j).put(to_a<T>(weights[j] * decay));
    store_scores(shared.matrix, shared.beta, warp, j, gram[j] * decay);
  }
  if (p.corrects) solve<T>(p.solvers[record.index], shared.matrix, shared.beta);
}

}  // namespace

void factor_by_token(const Problem& problem, Stream stream) {
  launch(problem.is_bf16() ? token_factor_kernel<Bf16> : token_factor_kernel<Fp16>,
         {problem.records(), kChunkThreads, sizeof(TokenShared<Bf16>)}, stream, problem);
}

}  // namespace fla_verify::gpu::chunked
