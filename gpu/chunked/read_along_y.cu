// scale read(B), from the memory before each chunk and the chunk's corrections: see readout.cuh.
//
// Ownership
//   Block: one chunk of one head, 64 channels of X at a time, and for each 64 channels of Y at a time.
//   Warp:  16 of those channels of X. With the first panel it also makes one column of blocks of P.
//
// Shared memory: 56 kB, for four blocks on a multiprocessor. The result replaces X in its tile.
//
// Rounding to 16 bits: P, each level's decayed X, and the result.
#include "gpu/chunked/readout.cuh"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu::chunked {
namespace {

template <class T>
struct ReadShared {
  Tile<T, kChunk, kChunk> b, x;
  Square corrections, memory;
  GateTile gates;
  Triangle weights;
};

template <class T>
FLA_DEVICE void fetch_contents(ReadShared<T>& shared, const Problem& p, const Record& record, int panel,
                               int y_panel) {
  const int rows = p.blocks_in(y_panel), panels = p.y_panels;
  load_tile<kChunkThreads>(shared.b, record.of(p.b, y_panel), pinned(thread_index()));
  fetch_rows(shared.memory, p.forward.memories[(record.index * p.x_panels + panel) * panels + y_panel], rows);
  if (panel == 0) fetch_rows(shared.corrections, p.forward.tokens[record.index * panels + y_panel], rows);
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 4) read_y_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_memory<ReadShared<T>>();
  const Record record(p);
  if (record.idle()) return;
  const int warp = warp_index();
  const float scale = p.slots.of(record.chunk.sequence) < 0 ? 0.0F : p.scale;

  fetch_contents(shared, p, record, 0, 0);
#pragma unroll 1
  for (int panel = 0; panel < p.x_panels; ++panel) {
    load_tile<kChunkThreads>(shared.x, record.of(p.x, panel), pinned(thread_index()));
    load_gates(shared.gates, p, record, panel);

    Readout<T> readout;
#pragma unroll 1
    for (int y_panel = 0; y_panel < p.y_panels; ++y_panel) {
      finish_fetches();
      for (int k = 0; k < p.blocks_in(y_panel); ++k) {
        readout.add([&](int i) { return load_b(shared.b, 16 * i, 16 * k); },
                    shared.memory.at(k, warp).template a_transposed<T>(), shared.corrections, k, panel == 0);
      }
      const bool last = y_panel + 1 == p.y_panels;
      if (last && panel == 0) readout.store_weights(shared.weights, scale, true);
      sync_block();
      if (last && panel + 1 == p.x_panels) break;
      fetch_contents(shared, p, record, last ? panel + 1 : panel, last ? 0 : y_panel + 1);
    }

#pragma unroll
    for (int i = 0; i < kSide; ++i) readout.sums[i] = readout.sums[i] * scale;
    add_earlier_tokens<true>(readout.sums, shared.weights, shared.gates, shared.x);
#pragma unroll
    for (int i = 0; i < kSide; ++i)
      store_block_transposed(shared.x, 16 * i, 16 * warp, to_a<T>(readout.sums[i]));
    sync_block();
    store_tile<kChunkThreads>(record.of(p.along_y, panel), shared.x, pinned(thread_index()));
    sync_block();
  }

  for (int i = thread_index(); i < int{sizeof(Triangle) / sizeof(uint4)}; i += kChunkThreads) {
    reinterpret_cast<uint4*>(p.y_weights + record.index)[i] =
        reinterpret_cast<const uint4*>(&shared.weights)[i];
  }
}

}  // namespace

void read_along_y(const Problem& problem, Stream stream) {
  launch(problem.is_bf16() ? read_y_kernel<Bf16> : read_y_kernel<Fp16>,
         {problem.records(), kChunkThreads, sizeof(ReadShared<Bf16>)}, stream, problem);
}

}  // namespace fla_verify::gpu::chunked
