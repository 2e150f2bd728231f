// scale read(B), from the memory before each chunk and the chunk's corrections: see readout.cuh.
//
// Ownership
//   Block: one chunk of one head, 64 channels of X at a time, and for each 64 channels of Y at a time.
//   Warp:  16 of those channels of X. With the first tile it also makes one row of blocks of P.
//
// Shared memory: 54 kB, for four blocks on a multiprocessor. The result replaces X in its tile.
//
// Rounding to 16 bits: P, each level's decayed X, and the result.
#include "gpu/core/runtime.h"
#include "gpu/recurrences/chunked/readout.cuh"
#include "gpu/recurrences/chunked/transfer.cuh"

namespace fla_verify::gpu::chunked {
namespace {

struct ReadParams {
  ReadMaps maps;
  Problem problem;
};

template <class T>
struct ReadShared {
  GateTile gates;
  TokenTile<T> b, x;
  Square corrections, memory;
  ReadWeights weights;
  alignas(16) float probe_norms[kChunk];
  ChannelGates gate_parameters;
  uint64_t contents_loaded, addresses_loaded;
};

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 4) read_y_kernel(const __grid_constant__ ReadParams launch) {
  const ReadMaps& maps = launch.maps;
  const Problem& p = launch.problem;
  auto& shared = tile_memory<ReadShared<T>>();
  if (p.fusion.on()) return;
  const Record record(p);
  if (record.idle()) return;
  const float scale = p.slots.of(record.chunk.sequence) < 0 ? 0.0F : p.scale;
  const TraceScaling scale_factors = p.forward_scaling<T>(record.index);

  OwnLoads contents(shared.contents_loaded), addresses(shared.addresses_loaded);
  if (p.gate_rule.raw()) ChannelGates::Load(p.gate_rule, record.head).put(shared.gate_parameters);
  sync_block();
  const auto fetch_contents = [&](int tile, int y_tile) {
    const int64_t memory = (record.index * p.x_tiles + tile) * p.y_tiles + y_tile;
    contents.load(shared.b, p.b.tensor, maps.b, record.place(y_tile, p.b.group));
    contents.copy(&shared.memory, p.forward.memories + memory);
    if (tile == 0) contents.copy(&shared.corrections, p.forward.tokens + record.index * p.y_tiles + y_tile);
  };

  fetch_contents(0, 0);
  if (p.b.normalized) contents.copy(&shared.probe_norms, &p.norms[record.index].queries);
#pragma unroll 1
  for (int tile = 0; tile < p.x_tiles; ++tile) {
    addresses.load(shared.x, p.x.tensor, maps.x, record.place(tile, p.x.group));
    addresses.load(shared.gates, p.gates, maps.gates, record.place(tile));

    Fragment sums = {}, weights = {};
#pragma unroll 1
    for (int y_tile = 0; y_tile < p.y_tiles; ++y_tile) {
      contents.finish();
      if (p.b.normalized) {
        normalize_tile(shared.b, shared.probe_norms);
        sync_block();
      }
      publish_tiles();
      run_products([&] { start_recall<T>(sums, shared.b, shared.memory, true); }, sums);
      if (tile == 0)
        run_products([&] { start_weights<T>(weights, shared.b, shared.corrections, true); }, weights);
      const bool last = y_tile + 1 == p.y_tiles;
      if (last && tile + 1 == p.x_tiles) break;
      sync_block();
      fetch_contents(last ? tile + 1 : tile, last ? 0 : y_tile + 1);
    }
    if (tile == 0) store_weights<T>(shared.weights, weights, scale * scale_factors.tokens);

    addresses.finish_earlier();  // with the first contents
    const float to_log2 =
        record.gates(p, shared.gate_parameters, tile).activate(shared.gates, [] { sync_block(); });
    finish_reading(sums, scale * scale_factors.memory, shared.weights, shared.gates, to_log2, shared.x,
                   shared.x);
    sync_block();
    store_tiles(&shared.x, p.along_y, maps.reading, record.place(tile));
    wait_stores();
    sync_block();
  }
}

}  // namespace

void read_along_y(const Problem& problem, Stream stream) {
  launch(problem.is_bf16() ? read_y_kernel<Bf16> : read_y_kernel<Fp16>,
         {problem.records(), kChunkThreads, sizeof(ReadShared<Bf16>)}, stream, {ReadMaps(problem), problem});
}

}  // namespace fla_verify::gpu::chunked
