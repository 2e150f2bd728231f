// scale read(B), from the memory before each chunk and the chunk's corrections: see readout.cuh.
//
// Ownership
//   Block: one chunk of one head, 64 channels of X at a time, and for each 64 channels of Y at a time.
//   Warp:  16 of those channels of X. With the first panel it also makes one row of blocks of P.
//
// Shared memory: 54 kB, for four blocks on a multiprocessor. The result replaces X in its panel.
//
// Rounding to 16 bits: P, each level's decayed X, and the result.
#include "gpu/chunked/readout.cuh"
#include "gpu/chunked/transfer.cuh"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu::chunked {
namespace {

struct ReadParams {
  ReadMaps maps;
  Problem problem;
};

template <class T>
struct ReadShared {
  GatePanel gates;
  TokenPanel<T> b, x;
  Square corrections, memory;
  ReadWeights weights;
  uint64_t contents_loaded, addresses_loaded;
};

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 4) read_y_kernel(const __grid_constant__ ReadParams launch) {
  const ReadMaps& maps = launch.maps;
  const Problem& p = launch.problem;
  auto& shared = panel_memory<ReadShared<T>>();
  if (p.fusion.on()) return;
  const Record record(p);
  if (record.idle()) return;
  const float scale = p.slots.of(record.chunk.sequence) < 0 ? 0.0F : p.scale;
  const TraceUnits units = p.forward_units<T>(record.index);

  OwnLoads contents(shared.contents_loaded), addresses(shared.addresses_loaded);
  sync_block();
  const auto fetch_contents = [&](int panel, int y_panel) {
    const int64_t memory = (record.index * p.x_panels + panel) * p.y_panels + y_panel;
    contents.load(shared.b, p.b.tensor, maps.b, record.place(y_panel, p.b.group));
    contents.copy(&shared.memory, p.forward.memories + memory);
    if (panel == 0)
      contents.copy(&shared.corrections, p.forward.tokens + record.index * p.y_panels + y_panel);
  };

  fetch_contents(0, 0);
#pragma unroll 1
  for (int panel = 0; panel < p.x_panels; ++panel) {
    addresses.load(shared.x, p.x.tensor, maps.x, record.place(panel, p.x.group));
    addresses.load(shared.gates, p.gates, maps.gates, record.place(panel));

    Strip sums = {}, weights = {};
#pragma unroll 1
    for (int y_panel = 0; y_panel < p.y_panels; ++y_panel) {
      contents.finish();
      publish_panels();
      run_products([&] { start_recall<T>(sums, shared.b, shared.memory, true); }, sums);
      if (panel == 0)
        run_products([&] { start_weights<T>(weights, shared.b, shared.corrections, true); }, weights);
      const bool last = y_panel + 1 == p.y_panels;
      if (last && panel + 1 == p.x_panels) break;
      sync_block();
      fetch_contents(last ? panel + 1 : panel, last ? 0 : y_panel + 1);
    }
    if (panel == 0) store_weights<T>(shared.weights, weights, scale * units.tokens);

    addresses.finish_earlier();  // with the first contents
    finish_reading(sums, scale * units.memory, shared.weights, shared.gates, shared.x);
    sync_block();
    store_panels(&shared.x, p.along_y, maps.reading, record.place(panel));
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
