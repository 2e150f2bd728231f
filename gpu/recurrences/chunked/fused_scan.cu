// The forward scan and the reading along y in one kernel, for a memory of two tiles by two. The trace then
// passes through shared memory, and reaches the workspace only if a backward follows.
//
// Ownership
//   Block:    one segment of one (sequence, head).
//   Producer: a warpgroup that refills each of a chunk's three parts once the consumers are through with it.
//   Consumer: a warpgroup. In each chunk it takes the scan's step for 64 rows of M, then makes its share
//             of P, then reads 64 channels of X as read_along_y.cu does.
//
// Shared memory: 197 kB. Rounding: that of the two kernels apart.
#include <utility>

#include "gpu/recurrences/chunked/forward_step.cuh"
#include "gpu/recurrences/chunked/readout.cuh"
#include "gpu/recurrences/chunked/trace_scaling.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kTiles = kFusedTiles;

struct FusedParams {
  ReadMaps maps;
  ScanParams scan;
  Fusion with_factors;  // which implies the scan's own, and takes its place
};

template <class T>
struct ProbePart {
  TokenTile<T> b[kTiles];
};

template <class T>
struct AddressPart {
  GateTile gates[kTiles];
  TokenTile<T> x[kTiles];  // becomes the reading
};

template <class T>
struct FusedShared {
  AddressPart<T> addresses;
  ProbePart<T> probes;
  ChannelStage<T, kTiles> step;
  Square memories[kTiles][kTiles], corrections[kTiles];  // as in a Trace
  TraceScaling scale_factors[kTiles * kSide];
  ReadWeights weights;
  alignas(16) float probe_norms[kChunk];
  ChannelGates gate_parameters;
  PipelineBarriers barriers[3];
};

template <class T>
struct Pipelines {
  Pipeline<ChannelStage<T, kTiles>> step;
  Pipeline<ProbePart<T>> probes;
  Pipeline<AddressPart<T>> addresses;

  explicit FLA_DEVICE Pipelines(FusedShared<T>& shared)
      : step(shared.barriers[0], &shared.step, 1, kTiles),
        probes(shared.barriers[1], &shared.probes, 1, kTiles),
        addresses(shared.barriers[2], &shared.addresses, 1, kTiles) {}
};

template <class T>
FLA_DEVICE void load_parts(Pipelines<T>& pipelines, FusedShared<T>& shared, const ScanShare<false>& share,
                           const FusedParams& launch) {
  const Problem& p = launch.scan.problem;
  const ReadMaps& maps = launch.maps;
  const int x_head = share.head / p.x.group, y_head = share.head / p.y.group, b_head = share.head / p.b.group;
#pragma unroll 1
  for (int step = 0; step <= share.steps; ++step) {
    const bool fills = step < share.steps;
    const TokenRange tokens = share.tokens_at(step);
    const int64_t record = share.record_at(p, step);
    auto& stage = pipelines.step.producer_acquire();
    if (fills) {
      const Loads loads(pipelines.step.full_barrier());
      loads.copy(stage.addresses, p.addresses + record * kTiles, kTiles);
      loads.copy(&stage.solver, p.solvers + record);
      if (p.y.normalized) loads.copy(&stage.row_norms, &p.norms[record].keys);
      loads.load(stage.rows, p.y.tensor, launch.scan.maps.rows, {tokens, y_head, 0});
      pipelines.step.producer_commit();
    }
    auto& [b] = pipelines.probes.producer_acquire();
    if (fills) {
      const Loads loads(pipelines.probes.full_barrier());
      if (p.b.normalized) loads.copy(&shared.probe_norms, &p.norms[record].queries);
      loads.load(b, p.b.tensor, maps.b, {tokens, b_head, 0});
      pipelines.probes.producer_commit();
    }
    auto& [gates, x] = pipelines.addresses.producer_acquire();
    if (step > 0) store_tiles(x, p.along_y, maps.reading, {share.tokens_at(step - 1), share.head, 0}, kTiles);
#pragma unroll 1
    for (int n = 0; fills && n < kTiles; ++n)
      Loads(pipelines.addresses.full_barrier()).load(gates[n], p.gates, maps.gates, {tokens, share.head, n});
    finish_stores();
    if (fills) {
      Loads(pipelines.addresses.full_barrier()).load(x, p.x.tensor, maps.x, {tokens, x_head, 0});
      pipelines.addresses.producer_commit();
    }
  }
}

// Where a consumer leaves its rows of a chunk's trace.
template <class T>
struct SharedTrace {
  FusedShared<T>& shared;
  int y_tile;
  TraceRows kept;

  FLA_DEVICE void put_tokens(const OperandFragment<T>& fragment, const TraceScaling& scale_factors) const {
    put_rows(shared.corrections[y_tile], fragment);
    if (kNeedsScaling<T> && lane_index() == 0) shared.scale_factors[warp_index()] = scale_factors;
    kept.put_tokens(fragment, scale_factors);
  }
  FLA_DEVICE void put_memory(int tile, const OperandFragment<T>& fragment) const {
    put_rows(shared.memories[tile][y_tile], fragment);
    kept.put_memory(tile, fragment);
  }

  // As unify_scaling, once both consumers have met.
  FLA_DEVICE TraceScaling unify(int y_blocks) const {
    const CommonScaling common(shared.scale_factors, y_blocks);
    if (common.differ) {
      const TraceScaling own = warp_index() < y_blocks ? shared.scale_factors[warp_index()] : common.largest;
      convert_rows(shared.corrections[y_tile], warp_in_group(), own.tokens, common.largest.tokens);
#pragma unroll 1
      for (auto& memories : shared.memories)
        convert_rows(memories[y_tile], warp_in_group(), own.memory, common.largest.memory);
      sync_consumers();
    }
    return common.largest;
  }
};

template <class T>
FLA_DEVICE void scan_and_read(Pipelines<T>& pipelines, FusedShared<T>& shared, const ScanShare<false>& share,
                              const ScanParams& launch, int consumer) {
  constexpr bool kWholeRows = kNeedsScaling<T>;  // which the first consumer alone stores
  constexpr int kWeightBlocks = kWholeRows ? kSide : kSide / kTiles;
  const int first_block = kWholeRows ? 0 : kWeightBlocks * consumer;
  const Problem& p = launch.problem;
  carry_rows<ChannelStage<T, kTiles>>(share, launch, consumer, [&](auto& memory, float scale) {
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step) {
      auto& stage = pipelines.step.consumer_wait();
      const SharedTrace<T> trace{shared, consumer, share.trace_at(p, step, consumer)};
      if (p.y.normalized) normalize_tile(stage.rows[consumer], stage.row_norms);
      ForwardCase<true, false>::run(memory, stage, stage.rows[consumer], trace, {scale, 1.0F});
      pipelines.step.consumer_release();
      if (p.b.normalized) normalize_tile(pipelines.probes.consumer_wait().b[consumer], shared.probe_norms);
      sync_consumers();
      const TraceScaling scale_factors = kNeedsScaling<T> ? trace.unify(p.y_blocks) : TraceScaling{};

      const auto& [b] = pipelines.probes.consumer_wait();  // its fence also publishes the trace
      Fragment sums;
      Accumulator weights[kWeightBlocks];
      begin_products();
#pragma unroll
      for (int n = 0; n < kTiles; ++n)
        start_weights<T>(weights, b[n], shared.corrections[n], n > 0, first_block);
      commit_products();
#pragma unroll
      for (int n = 0; n < kTiles; ++n) start_recall<T>(sums, b[n], shared.memories[consumer][n], n > 0);
      commit_products();
      wait_products<1>(weights);
      if (!kWholeRows || consumer == 0)
        store_weights<T>(shared.weights, weights, scale * scale_factors.tokens, first_block);
      wait_products(sums);
      pipelines.probes.consumer_release();
      sync_consumers();

      auto& [gates, x] = pipelines.addresses.template consumer_wait<false>();
      const float to_log2 =
          TileGates{p.gates, p.gate_rule, shared.gate_parameters, consumer, share.tokens_at(step).length}
              .activate(gates[consumer], [&] { sync_consumer(consumer); });
      finish_reading(sums, scale * scale_factors.memory, shared.weights, gates[consumer], to_log2,
                     x[consumer], x[consumer]);
      pipelines.addresses.consumer_release();
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kRoleThreads, 1)
    fused_scan_kernel(const __grid_constant__ FusedParams launch) {
  if (!kHasHopperKernels || !launch.scan.problem.fusion.on() || launch.with_factors.on()) return;
  const ScanShare<false> share(launch.scan);
  if (share.idle) return;
  auto& shared = tile_memory<FusedShared<T>>();
  Pipelines<T> pipelines(shared);
  const GateRule& rule = launch.scan.problem.gate_rule;
  if (rule.raw() && warpgroup_index() == 0) ChannelGates::Load(rule, share.head).put(shared.gate_parameters);
  run_roles<kTiles, 216>(
      kTiles, [&] { load_parts(pipelines, shared, share, launch); },
      [&](int consumer) { scan_and_read(pipelines, shared, share, launch.scan, consumer); });
}

}  // namespace

void scan_and_read_along_y(Problem p, Stream stream) {
  constexpr size_t kBytes = sizeof(FusedShared<Bf16>);
  const Fusion with_factors = std::exchange(p.fusion, {});
  int* const order = std::exchange(p.order, nullptr);  // which has been found
  if (p.choice != nullptr) ++p.choice;
  plan_schedule(
      p, {.fewest_blocks = percent_of_gpu(kPercentForReading), .may_cut = true, .shared_bytes = kBytes},
      stream);
  p.order = order;
  if (p.fusion.possible()) {
    ScanParams scan = fused_scan_params(p, {.rows = map_tensor(p.y.tensor, p.sequences)});
    if (p.forward_only) scan.problem.forward = {};
    launch(p.is_bf16() ? fused_scan_kernel<Bf16> : fused_scan_kernel<Fp16>,
           {p.scan_blocks(), kRoleThreads, kBytes}, stream, {ReadMaps(p), scan, with_factors});
  }
  if (!p.fusion.certain) scan_forward(p, stream);
  if (!p.fusion.certain || !p.forward_only) unify_scaling(p, p.forward, stream);
  if (!p.fusion.certain) read_along_y(p, stream);
}

}  // namespace fla_verify::gpu::chunked
