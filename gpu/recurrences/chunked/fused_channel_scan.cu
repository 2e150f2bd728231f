// The factors and the forward scan for channel gates in one kernel: see fused_factors.cuh. X+, X~ and Z are
// half of what the two kernels apart move. Here they reach the workspace only if a backward follows.
//
// Ownership
//   Block:    one (sequence, head).
//   Producer: a warpgroup that loads the next chunk, and finds its norms and beta.
//   Consumer: a warpgroup. In each chunk it makes its part of the factors, and takes the scan's step for 64
//             rows of M.
//
// Shared memory: 206 kB. Rounding: that of the two kernels apart.
#include "gpu/recurrences/chunked/fused_factors.cuh"

namespace fla_verify::gpu::chunked {
namespace {

using Shared = FusedFactorShared<true>;
using Pipelines = FactorPipelines<true>;

FLA_DEVICE bool has_norms(const Problem& p) { return p.x.normalized || p.a.normalized; }

// Loads a chunk's inputs, and finds its norms and beta.
FLA_DEVICE void prepare_inputs(Pipelines& pipelines, Shared& shared, const ScanShare<false>& share,
                               const FusedFactorParams& launch, int step) {
  const Problem& p = launch.scan.problem;
  const TokenRange tokens = share.tokens_at(step);
  const int thread = thread_in_group();
  TokenNumbers& numbers = shared.tokens[step & 1];
  const float given = p.beta.tokens(tokens, share.head).load(thread);
  auto& inputs = pipelines.inputs.producer_acquire();
  load_factor_inputs(Loads(pipelines.loaded.full_barrier()), inputs, launch, tokens, share.head);
  pipelines.wait_for_own_loads([&] {
    if (thread < kChunk) numbers.beta[thread] = activate_beta(p.beta_rule, given);
  });
  if (has_norms(p)) find_norms(numbers.norms, inputs.operands, p);
  pipelines.inputs.producer_commit();
}

FLA_DEVICE void produce(Pipelines& pipelines, Shared& shared, const ScanShare<false>& share,
                        const FusedFactorParams& launch) {
  const Problem& p = launch.scan.problem;
  const ScanMaps& maps = launch.scan.maps;
  ChannelGates::Load(p.gate_rule, share.head).put(shared.gate_parameters);
  sync_producer();
#pragma unroll 1
  for (int step = 0; step <= share.steps; ++step) {
    if (step < share.steps) prepare_inputs(pipelines, shared, share, launch, step);
    FusedStage& stage = pipelines.rows.producer_acquire();
    if (step > 0)
      store_tiles(stage.rows, p.along_x, maps.reading, {share.tokens_at(step - 1), share.head, 0},
                  kFusedTiles);
    finish_stores();
    if (step == share.steps) break;
    Loads(pipelines.rows.full_barrier())
        .load(stage.rows, p.y.tensor, maps.rows, {share.tokens_at(step), share.head, 0});
    pipelines.rows.producer_commit();
  }
}

template <bool kCorrects>
FLA_DEVICE void consume(Pipelines& pipelines, Shared& shared, const ScanShare<false>& share,
                        const ScanParams& launch, int own) {
  const Problem& p = launch.problem;
  const FusedFactors<kCorrects, true> factors(pipelines, shared, p, own);
  carry_rows<FusedStage>(share, launch, own, [&](Memory<FusedStage>& memory, float scale) {
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step) {
      const TokenNumbers& numbers = shared.tokens[step & 1];
      factors.start(has_norms(p) ? &numbers.norms : nullptr, numbers.beta, share.tokens_at(step).length,
                    [](const AnchoredDecays& /*decays*/) {});
      FusedStage& stage = pipelines.rows.consumer_wait();
      const auto finish_factors = [&] {
        factors.finish();
        if (!factors.stores()) return;
        const int64_t record = share.record_at(p, step);
        store_record(p.addresses, record, stage.addresses);
        store_record(p.decayed, record, stage.decayed);
        store_record(p.x_weights, record, stage.weights);
        if (p.norms != nullptr) store_record(p.norms, record, numbers.norms);
        if (kCorrects) store_record(p.solvers, record, stage.solver);
      };
      ForwardCase<kCorrects, true>::run(memory, stage, stage.rows[own], share.trace_at(p, step, own),
                                        {scale, 1.0F}, finish_factors);
      pipelines.rows.consumer_release();
    }
  });
  wait_stores();
}

template <bool kCorrects>
__global__ void __launch_bounds__(kRoleThreads, 1)
    fused_channel_scan_kernel(const __grid_constant__ FusedFactorParams launch) {
  await_earlier_kernels();
  if (!kHasHopperKernels || !launch.scan.problem.fusion.on()) return;
  const ScanShare<false> share(launch.scan);
  auto& shared = tile_memory<Shared>();
  Pipelines pipelines(shared);
  run_roles<kMostConsumers, kConsumerRegisters>(
      kMostConsumers, [&] { produce(pipelines, shared, share, launch); },
      [&](int consumer) { consume<kCorrects>(pipelines, shared, share, launch.scan, consumer); });
}

void launch_fused(const Problem& p, Stream stream) {
  launch(p.corrects ? fused_channel_scan_kernel<true> : fused_channel_scan_kernel<false>,
         early({p.scan_blocks(), kRoleThreads, sizeof(Shared)}), stream,
         {map_tensor(p.gates, p.sequences), fused_scan_params(p, ScanMaps::of<TokenStageView, false>(p))});
}

}  // namespace

ScanWithFactors fused_channel_scan() {
  return {launch_fused, {.fewest_blocks = percent_of_gpu(72), .shared_bytes = sizeof(Shared)}};
}

}  // namespace fla_verify::gpu::chunked
