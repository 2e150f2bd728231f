// All of Oja's forward in one kernel: the factors of fused_factors.cuh, the scan, and the reading along y. It
// reads each input once, and leaves a backward only T and the trace: see fused_probe_scan.cu.
//
// Ownership
//   Block:    one (sequence, head).
//   Producer: a warpgroup that loads the next chunk, and finds its norms and beta.
//   Consumer: a warpgroup. In each chunk it makes its part of the factors, takes the scan's step for 64 rows
//             of M, makes its share of P, and reads 64 channels of X with the decays that the factors took.
//
// Shared memory: 226 kB. Rounding: that of the kernels apart, with anchors where the gates allow them.
#include "gpu/recurrences/chunked/fused_factors.cuh"
#include "gpu/recurrences/chunked/readout.cuh"

namespace fla_verify::gpu::chunked {
namespace {

using Pipelines = FactorPipelines<false>;

constexpr int kOwnBlocks = kSide / kFusedTiles;  // of each row of P

struct OjaParams : FusedFactorParams {
  TensorMap b;
};

struct Shared {
  TokenTile<Bf16> b[kFusedTiles];             // comes and goes with the stage's rows
  Square memories[kFusedTiles][kFusedTiles];  // as in a Trace
  FusedFactorShared<false> factors;
  ReadWeights weights;

  // U, and a copy of X that lets the next chunk's be loaded, take Squares that are free by then.
  FLA_DEVICE Square& corrections(int y_tile) { return factors.scratch[y_tile].anchored.readers[0]; }
  FLA_DEVICE Square& addresses(int tile) { return factors.stage.decayed[tile]; }
};

FLA_DEVICE void find_norms(float (&norms)[kChunk], const TokenTile<Bf16> (&tiles)[kFusedTiles],
                           bool normalized) {
  Accumulator squares{};
#pragma unroll
  for (const auto& tile : tiles) add_squares(squares, tile);
  put_norms(norms, squares, normalized);
}

FLA_DEVICE void produce(Pipelines& pipelines, Shared& shared, const ScanShare<false>& share,
                        const OjaParams& launch) {
  const Problem& p = launch.scan.problem;
  const ScanMaps& maps = launch.scan.maps;
  const int thread = thread_in_group(), key_head = share.head / p.y.group;
  ChannelGates::Load(p.gate_rule, share.head).put(shared.factors.gate_parameters);
#pragma unroll 1
  for (int step = 0; step <= share.steps; ++step) {
    const TokenRange tokens = share.tokens_at(step);
    TokenNumbers& numbers = shared.factors.tokens[step & 1];
    if (step < share.steps) {
      const float beta = activate_beta(p.beta_rule, p.beta.tokens(tokens, share.head).load(thread));
      auto& inputs = pipelines.inputs.producer_acquire();
      load_factor_inputs(Loads(pipelines.inputs.full_barrier()), inputs, launch, tokens, share.head);
      if (thread < kChunk) numbers.beta[thread] = beta;
      pipelines.inputs.producer_commit();
    }
    auto& rows = pipelines.rows.producer_acquire().rows;
    const Loads loads(pipelines.loaded.full_barrier());
    if (step > 0)
      store_tiles<true>(rows, p.along_y, maps.reading, {share.tokens_at(step - 1), share.head, 0},
                        kFusedTiles);
    if (step < share.steps) loads.load<true>(shared.b, p.b.tensor, launch.b, {tokens, key_head, 0});
    finish_stores();
    if (step == share.steps) break;
    loads.load<true>(rows, p.y.tensor, maps.rows, {tokens, key_head, 0});
    pipelines.wait_for_own_loads(Nothing{});
    if (p.norms != nullptr) {
      find_norms(numbers.norms.keys, rows, p.y.normalized);
      find_norms(numbers.norms.queries, shared.b, p.b.normalized);
    }
    pipelines.rows.producer_commit();
  }
}

// Where a consumer leaves its rows of a chunk's trace.
struct SharedTrace {
  Shared& shared;
  int y_tile;

  FLA_DEVICE void put_tokens(const OperandFragment<Bf16>& fragment) const {
    put_rows(shared.corrections(y_tile), fragment);
  }
  FLA_DEVICE void put_memory(int tile, const OperandFragment<Bf16>& fragment) const {
    put_rows(shared.memories[tile][y_tile], fragment);
  }
};

// As finish_reading, for a warp's 16 channels whose factors took anchors.
class AnchoredReading {
 public:
  FLA_DEVICE void keep(const AnchoredDecays& decays, Shared& shared, int own) {
    OperandFragment<Bf16> x;
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      x[i] = get_block<true>(shared.factors.inputs.operands[own][0], i, own_block_row());
      since_anchor_[i] = decays.since_anchor(i);
      steps_[i] = {decays.step_to(i).x[0], decays.step_to(i).x[2]};
    }
    put_rows(shared.addresses(own), x);
    kept_ = true;
  }

  FLA_DEVICE bool kept() const { return kept_; }

  // The sums go from anchor to anchor by Horner's rule, and lack kAnchorScaleFactor.
  FLA_DEVICE void finish(Fragment& sums, float scale, Shared& shared, int own) const {
    const Triangle& weights = shared.weights.blocks;
    const int channels = own_block_row();
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      const Accumulator step =
          by_row(steps_[j].x, steps_[j].y) * (j == 0 ? scale / kAnchorScaleFactor : 1.0F);
      const OperandA<Bf16> until_anchor =
          shared.factors.scratch[own].anchored.written.at(channels, j).get<Bf16>();
#pragma unroll
      for (int i = j; i < kSide; ++i) {
        sums[i] = sums[i] * step;
        mma(sums[i], until_anchor, without_diagonal(weights.at(i, j).b<Bf16>(), i == j));
      }
    }
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      sums[j] = sums[j] * since_anchor_[j] * kAnchorScaleFactor;
      add_own_token(sums[j], weights, j, shared.addresses(own).at(channels, j).get<Bf16>());
    }
#pragma unroll
    for (int j = 0; j < kSide; ++j)
      put_block<true>(shared.factors.stage.rows[own], j, channels, to_a<Bf16>(sums[j]));
  }

 private:
  Fragment since_anchor_ = {};
  float2 steps_[kSide] = {};
  bool kept_ = false;
};

// Once both consumers have left their trace. It commits this one's share of B U^T, and then (B M)^T for its
// channels of X.
FLA_DEVICE void start_reading(Accumulator (&weights)[kOwnBlocks], Fragment& sums, Shared& shared, int own) {
  publish_tiles();
  sync_consumers();
  begin_products();
#pragma unroll
  for (int n = 0; n < kFusedTiles; ++n)
    start_weights<Bf16>(weights, shared.b[n], shared.corrections(n), n > 0, kOwnBlocks * own);
  commit_products();
#pragma unroll
  for (int n = 0; n < kFusedTiles; ++n) start_recall<Bf16>(sums, shared.b[n], shared.memories[own][n], n > 0);
  commit_products();
}

FLA_DEVICE void consume(Pipelines& pipelines, Shared& shared, const ScanShare<false>& share,
                        const ScanParams& launch, int own) {
  const Problem& p = launch.problem;
  const FusedFactors<true, false> factors(pipelines, shared.factors, p, own);
  carry_rows<FusedStage>(share, launch, own, [&](Memory<FusedStage>& memory, float scale) {
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step) {
      const TokenNumbers& numbers = shared.factors.tokens[step & 1];
      AnchoredReading anchored;
      factors.start(nullptr, numbers.beta, share.tokens_at(step).length,
                    [&](const AnchoredDecays& decays) { anchored.keep(decays, shared, own); });
      FusedStage& stage = pipelines.rows.consumer_wait();
      TokenTile<Bf16>& rows = stage.rows[own];
      if (p.y.normalized) normalize_tile(rows, numbers.norms.keys);
      if (p.b.normalized) normalize_tile(shared.b[own], numbers.norms.queries);
      const auto finish_factors = [&] {
        factors.finish();
        if (!factors.stores()) return;
        const int64_t record = share.record_at(p, step);
        store_record(p.forward.memories, record, shared.memories);
        store_record(p.solvers, record, stage.solver);
        if (p.norms != nullptr) store_record(p.norms, record, numbers.norms);
      };
      const SharedTrace trace{shared, own};
      ForwardParts<FusedStage, Bf16> parts(memory, stage, rows);
      parts.recall<true, false>(trace);
      finish_factors();
      parts.load_contents();
      wait_products(parts.u);
      parts.start_correction();
      memory.decay(stage);
      parts.finish_correction();
      trace.put_tokens(parts.rounded);

      // Only the next chunk waits for the write, so it goes last and runs beside the reading.
      Accumulator weights[kOwnBlocks];
      Fragment sums;
      start_reading(weights, sums, shared, own);
      parts.start_write<true>();
      wait_products<2>(weights);
      store_weights<Bf16>(shared.weights, weights, scale, kOwnBlocks * own);
      if (!p.forward_only)
        store_record(p.forward.tokens, share.record_at(p, step) * kFusedTiles + own, shared.corrections(own));
      sync_consumers();
      wait_products<1>(sums);
      if (anchored.kept()) {
        anchored.finish(sums, scale, shared, own);
      } else {
        const auto& [gates, operands] = shared.factors.inputs;
        finish_reading(sums, scale, shared.weights, gates[own], 1.0F, operands[own][0], rows);
        pipelines.inputs.consumer_release();
      }
      pipelines.rows.consumer_release();
      wait_products(memory.tiles, parts.rounded);
    }
  });
  wait_stores();
}

__global__ void __launch_bounds__(kRoleThreads, 1)
    fused_oja_scan_kernel(const __grid_constant__ OjaParams launch) {
  await_earlier_kernels();
  if (!kHasHopperKernels || !launch.scan.problem.fusion.on()) return;
  const ScanShare<false> share(launch.scan);
  auto& shared = tile_memory<Shared>();
  Pipelines pipelines(shared.factors);
  run_roles<kMostConsumers, kConsumerRegisters>(
      kMostConsumers, [&] { produce(pipelines, shared, share, launch); },
      [&](int consumer) { consume(pipelines, shared, share, launch.scan, consumer); });
}

void launch_fused(const Problem& p, Stream stream) {
  const auto map = [&](const GlobalTensor& tensor) { return map_tensor(tensor, p.sequences); };
  const ScanMaps maps{.x = map(p.x.tensor), .rows = map(p.y.tensor), .reading = map(p.along_y)};
  launch(fused_oja_scan_kernel, early({p.scan_blocks(), kRoleThreads, sizeof(Shared)}), stream,
         {{map(p.gates), fused_scan_params(p, maps)}, map(p.b.tensor)});
}

}  // namespace

ScanWithFactors fused_oja_scan() {
  return {launch_fused,
          {.fewest_blocks = percent_of_gpu(kPercentForOjaFactors), .shared_bytes = sizeof(Shared)}};
}

}  // namespace fla_verify::gpu::chunked
