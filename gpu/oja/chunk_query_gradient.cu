// dQ = scale (Z S^T + W U), in the notation of chunked/scan.cuh. Memory-bound.
//
// Ownership
//   Block: one chunk of one head, and 64 channels of K.
//   Warp:  16 of those channels. Its rows of S and U come straight from global memory.
//
// Shared memory: 30 kB. Rounding: none but the result's own.
#include "gpu/core/runtime.h"
#include "gpu/oja/chunk.cuh"

namespace fla_verify::gpu::chunked {
namespace {

struct QueryShared {
  Triangle weights;
  union {
    Square decayed[2];
    Tile<float, kChunk, kChunk, 8> result;
  };
};

template <class T>
FLA_DEVICE void get_row(OperandB<T> (&operands)[kSide], const Square& square, bool written) {
#pragma unroll
  for (int c = 0; c < kSide; ++c)
    operands[c] = written ? to_b(square.at[warp_index()][c].get<T>()) : OperandB<T>{};
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 5)
    query_kernel(const __grid_constant__ OjaGradientParams p) {
  auto& shared = shared_memory<QueryShared>();
  const int panels = p.size.y_panels, key_panel = block_index() % panels;
  const Record record(p.size, block_index() / panels);
  if (record.idle()) return;
  const bool written = warp_index() < p.size.blocks_in(key_panel);

  Accumulator sums[kSide] = {};
  OperandB<T> u[kSide], state[kSide];
  fetch<kChunkThreads>(shared.weights, p.reverse.weights[record.index]);
  get_row(u, p.forward.tokens[record.index * panels + key_panel], written);
#pragma unroll 1
  for (int panel = 0; panel < p.size.x_panels; ++panel) {
    const int64_t index = record.index * p.size.x_panels + panel;
    Square& decayed = shared.decayed[panel % 2];
    fetch<kChunkThreads>(decayed, p.decayed[index]);
    get_row(state, p.forward.memories[index * panels + key_panel], written);
    finish_fetches();
#pragma unroll
    for (int c = 0; c < kSide * kSide; ++c) {
      mma(sums[c % kSide], decayed.at[c / kSide][c % kSide].a_transposed<T>(), state[c / kSide]);
    }
  }
  sync_block();
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) mma(sums[i], shared.weights.at(i, j).get<T>(), u[j]);
    store_block(shared.result, 16 * i, 16 * warp_index(), sums[i] * p.scale);
  }
  sync_block();
  store_tile<kChunkThreads>(record.of(p.dq, key_panel), shared.result);
}

}  // namespace

void compute_oja_query_gradient(const OjaGradientParams& params, Stream stream) {
  launch(params.v.dtype == DType::kBf16 ? query_kernel<Bf16> : query_kernel<Fp16>,
         {params.size.records() * params.size.y_panels, kChunkThreads, sizeof(QueryShared)}, stream, params);
}

}  // namespace fla_verify::gpu::chunked
