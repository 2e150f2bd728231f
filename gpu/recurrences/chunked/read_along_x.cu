// scale (Z M^T + W U) from the forward trace, for probes that came too late for the scan. Memory-bound.
//
// Ownership
//   Block: one chunk of one head, and 64 channels of Y.
//   Warp:  16 of those channels. Its rows of M and U come straight from global memory.
//
// Shared memory: 21 kB. Rounding: none but the result's own (but see epilogue.cuh).
#include "gpu/core/runtime.h"
#include "gpu/recurrences/chunked/epilogue.cuh"
#include "gpu/recurrences/chunked/problem.cuh"
#include "gpu/recurrences/chunked/products.cuh"

namespace fla_verify::gpu::chunked {
namespace {

template <class T>
struct ReadShared {
  Triangle weights;
  union {
    Square decayed[2];
    Tile<T, kChunk, kChunk> result;
  };
};

template <class T>
FLA_DEVICE void get_row(OperandB<T> (&operands)[kSide], const Square& square, bool written) {
#pragma unroll
  for (int c = 0; c < kSide; ++c)
    operands[c] = written ? to_b(square.at(warp_index(), c).get<T>()) : OperandB<T>{};
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 5) read_x_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_memory<ReadShared<T>>();
  const int tiles = p.y_tiles, y_tile = block_index() % tiles;
  const Record record(p, block_index() / tiles);
  if (record.idle()) return;
  const bool written = warp_index() < p.blocks_in(y_tile);
  const TraceScaling scale_factors = p.forward_scaling<T>(record.index);
  const float scale_factor = scale_factors.tokens * p.x_weight_scale_factor<T>(record.index),
              factor = p.scale * scale_factor;

  Accumulator sums[kSide] = {};
  OperandB<T> u[kSide], memory[kSide];
  fetch<kChunkThreads>(shared.weights, p.x_weights[record.index]);
  get_row(u, p.forward.tokens[record.index * tiles + y_tile], written);
#pragma unroll 1
  for (int tile = 0; tile < p.x_tiles; ++tile) {
    const int64_t index = record.index * p.x_tiles + tile;
    Square& decayed = shared.decayed[tile % 2];
    fetch<kChunkThreads>(decayed, p.decayed[index]);
    get_row(memory, p.forward.memories[index * tiles + y_tile], written);
    finish_fetches();
#pragma unroll
    for (int c = 0; c < kSide * kSide; ++c) {
      mma(sums[c % kSide], decayed.at(c / kSide, c % kSide).template a_transposed<T>(), memory[c / kSide]);
    }
  }
  sync_block();
  convert<T>(sums, scale_factors.memory * inverse(scale_factor));
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) mma(sums[i], shared.weights.at(i, j).template get<T>(), u[j]);
    if (bypasses_tiles<T>(p.along_x)) {
      store_rows<float>(record.of(p.along_x, y_tile), 16 * i, 16 * warp_index(), sums[i] * factor);
    } else {
      store_block(shared.result, 16 * i, 16 * warp_index(), sums[i] * factor);
    }
  }
  if (bypasses_tiles<T>(p.along_x)) return;
  sync_block();
  store_tile<kChunkThreads>(record.of(p.along_x, y_tile), shared.result);
}

}  // namespace

void read_along_x(const Problem& problem, Stream stream) {
  launch(problem.is_bf16() ? read_x_kernel<Bf16> : read_x_kernel<Fp16>,
         {problem.records() * problem.y_tiles, kChunkThreads, sizeof(ReadShared<Bf16>)}, stream, problem);
}

}  // namespace fla_verify::gpu::chunked
