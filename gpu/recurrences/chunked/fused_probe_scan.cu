// Oja's probe factors and reverse scan in one kernel: see fused_factors.cuh. It makes X+ and X~ again beside
// Z, which costs less than to store and load them. Only T comes from the forward.
//
// Ownership
//   Block:    one (sequence, head).
//   Producer: a warpgroup that loads the next chunk.
//   Consumer: a warpgroup. In each chunk it makes its part of the factors, and takes the scan's step for 64
//             rows of dM.
//
// Shared memory: 206 kB. Rounding: that of the two kernels apart, with anchors where the gates allow them.
#include "gpu/recurrences/chunked/fused_factors.cuh"
#include "gpu/recurrences/chunked/reverse_step.cuh"

namespace fla_verify::gpu::chunked {
namespace {

using Shared = FusedFactorShared<true>;
using Pipelines = FactorPipelines<true>;

FLA_DEVICE void produce(Pipelines& pipelines, Shared& shared, const ScanShare<true>& share,
                        const FusedFactorParams& launch) {
  const Problem& p = launch.scan.problem;
  ChannelGates::Load(p.gate_rule, share.head).put(shared.gate_parameters);
#pragma unroll 1
  for (int step = 0; step < share.steps; ++step) {
    const TokenRange tokens = share.tokens_at(step);
    const int64_t record = share.record_at(p, step);
    auto& inputs = pipelines.inputs.producer_acquire();
    load_factor_inputs(Loads(pipelines.inputs.full_barrier()), inputs, launch, tokens, share.head);
    pipelines.inputs.producer_commit();
    FusedStage& stage = pipelines.rows.producer_acquire();
    const Loads loads(pipelines.rows.full_barrier());
    loads.copy(&stage.solver, p.solvers + record);
    if (p.b.normalized) loads.copy(&stage.row_norms, &p.norms[record].queries);
    loads.load<true>(stage.rows, p.b.tensor, launch.scan.maps.rows, {tokens, share.head / p.b.group, 0});
    pipelines.rows.producer_commit();
  }
  pipelines.rows.producer_tail();
}

// A consumer's rows of a chunk's trace leave through its scratch, so that it need not wait for the stores.
struct StagedTrace {
  AnchoredOperands<2>& scratch;
  const Trace& trace;
  int64_t record;
  int y_tile;

  FLA_DEVICE void put_memory(int tile, const OperandFragment<Bf16>& fragment) const {
    put_rows(scratch.readers[tile], fragment);
    if (tile + 1 < kFusedTiles) return;
    publish_tiles();
    sync_consumer(y_tile);
#pragma unroll
    for (int n = 0; n < kFusedTiles; ++n)
      store_copy(trace.memories + ((record * kFusedTiles + n) * kFusedTiles + y_tile), scratch.readers + n);
  }
  FLA_DEVICE void put_tokens(const OperandFragment<Bf16>& fragment, const TraceScaling& /*ones*/) const {
    put_rows(scratch.written, fragment);
    publish_tiles();
    sync_consumer(y_tile);
    store_copy(trace.tokens + (record * kFusedTiles + y_tile), &scratch.written);
  }
};

FLA_DEVICE void consume(Pipelines& pipelines, Shared& shared, const ScanShare<true>& share,
                        const ScanParams& launch, int own) {
  const Problem& p = launch.problem;
  const FusedFactors<false, true> factors(pipelines, shared, p, own);
  carry_rows<FusedStage>(share, launch, own, [&](Memory<FusedStage>& memory, float scale) {
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step) {
      factors.start(nullptr, nullptr, share.tokens_at(step).length, [](const AnchoredDecays& /*decays*/) {});
      FusedStage& stage = pipelines.rows.consumer_wait();
      if (p.b.normalized) normalize_tile(stage.rows[own], stage.row_norms);
      factors.finish();
      const int64_t record = share.record_at(p, step);
      if (factors.stores()) {
        store_record(p.decayed, record, stage.decayed);
        store_record(p.x_weights, record, stage.weights);
      }
      ReverseCase<true>::run(memory, stage, stage.rows[own],
                             StagedTrace{shared.scratch[own].anchored, p.reverse, record, own},
                             {scale, 1.0F});
      pipelines.rows.consumer_release();
    }
  });
  wait_stores();
}

__global__ void __launch_bounds__(kRoleThreads, 1)
    fused_probe_scan_kernel(const __grid_constant__ FusedFactorParams launch) {
  await_earlier_kernels();
  if (!kHasHopperKernels || !launch.scan.problem.fusion.on()) return;
  const ScanShare<true> share(launch.scan);
  auto& shared = tile_memory<Shared>();
  Pipelines pipelines(shared);
  run_roles<kMostConsumers, kConsumerRegisters>(
      kMostConsumers, [&] { produce(pipelines, shared, share, launch); },
      [&](int consumer) { consume(pipelines, shared, share, launch.scan, consumer); });
}

}  // namespace

void factor_probes_and_scan_reverse(Problem p, Stream stream) {
  p.segments = {};
  launch(fused_probe_scan_kernel, early({p.scan_blocks(), kRoleThreads, sizeof(Shared)}), stream,
         {map_tensor(p.gates, p.sequences), fused_scan_params(p, ScanMaps::of<TokenStageView, true>(p))});
}

}  // namespace fla_verify::gpu::chunked
