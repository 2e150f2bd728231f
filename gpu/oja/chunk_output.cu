// O = scale read(Q), from the state before each chunk and the chunk's corrections: see chunked/readout.cuh.
//
// Ownership
//   Block: one chunk of one head, 64 channels of V at a time, and for each 64 channels of K at a time.
//   Warp:  16 of those channels of V. With the first panel it also makes one column of blocks of P.
//
// Shared memory: 56 kB, for four blocks on a multiprocessor. O replaces V in its tile.
//
// Rounding to 16 bits: P, each level's decayed V, and O.
#include "gpu/chunked/readout.cuh"
#include "gpu/core/runtime.h"
#include "gpu/oja/chunk.cuh"

namespace fla_verify::gpu::chunked {
namespace {

template <class T>
struct OutputShared {
  Tile<T, kChunk, kChunk> q, v;
  Square corrections, state;
  GateTile gates;
  Triangle weights;
};

template <class T>
FLA_DEVICE void fetch_keys(OutputShared<T>& shared, const OjaOutputParams& p, const Record& record, int panel,
                           int key_panel) {
  const int rows = p.size.blocks_in(key_panel), panels = p.size.y_panels;
  load_tile<kChunkThreads>(shared.q, record.of(p.q, key_panel, p.group), pinned(thread_index()));
  fetch_rows(shared.state, p.trace.memories[(record.index * p.size.x_panels + panel) * panels + key_panel],
             rows);
  if (panel == 0) fetch_rows(shared.corrections, p.trace.tokens[record.index * panels + key_panel], rows);
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 4) output_kernel(const __grid_constant__ OjaOutputParams p) {
  auto& shared = shared_memory<OutputShared<T>>();
  const Record record(p.size);
  if (record.idle()) return;
  const int warp = warp_index();
  const float scale = p.slots.of(record.chunk.sequence) < 0 ? 0.0F : p.scale;

  fetch_keys(shared, p, record, 0, 0);
#pragma unroll 1
  for (int panel = 0; panel < p.size.x_panels; ++panel) {
    load_tile<kChunkThreads>(shared.gates, record.of(p.gates, panel), pinned(thread_index()));
    load_tile<kChunkThreads>(shared.v, record.of(p.v, panel), pinned(thread_index()));

    Readout<T> readout;
#pragma unroll 1
    for (int key_panel = 0; key_panel < p.size.y_panels; ++key_panel) {
      finish_fetches();
      for (int k = 0; k < p.size.blocks_in(key_panel); ++k) {
        readout.add([&](int i) { return load_b(shared.q, 16 * i, 16 * k); },
                    shared.state.at[k][warp].template a_transposed<T>(), shared.corrections.at[k],
                    panel == 0);
      }
      const bool last = key_panel + 1 == p.size.y_panels;
      if (last && panel == 0) readout.store_weights(shared.weights, scale, true);
      sync_block();
      if (!last || panel + 1 < p.size.x_panels)
        fetch_keys(shared, p, record, panel + last, last ? 0 : key_panel + 1);
    }

#pragma unroll
    for (Accumulator& sum : readout.sums) sum = sum * scale;
    add_earlier_tokens<true>(readout.sums, shared.weights, shared.gates, shared.v);
#pragma unroll
    for (int i = 0; i < kSide; ++i)
      store_block_transposed(shared.v, 16 * i, 16 * warp, to_a<T>(readout.sums[i]));
    sync_block();
    store_tile<kChunkThreads>(record.of(p.o, panel), shared.v, pinned(thread_index()));
    sync_block();
  }

  for (int i = thread_index(); i < int{sizeof(Triangle) / sizeof(uint4)}; i += kChunkThreads) {
    reinterpret_cast<uint4*>(p.trace.weights + record.index)[i] =
        reinterpret_cast<const uint4*>(&shared.weights)[i];
  }
}

}  // namespace

void compute_oja_output(const OjaOutputParams& params, Stream stream) {
  launch(params.v.dtype == DType::kBf16 ? output_kernel<Bf16> : output_kernel<Fp16>,
         {params.size.records(), kChunkThreads, sizeof(OutputShared<Bf16>)}, stream, params);
}

}  // namespace fla_verify::gpu::chunked
