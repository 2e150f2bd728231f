// The token factors and the forward scan in one kernel, for bf16 and a memory of two tiles by two. X and A
// are then read once, and T and W reach the workspace only if a backward follows.
//
// Ownership
//   Block: one (sequence, head). It is one warpgroup with all of M in its registers, which starts its own
//          copies. Two share a multiprocessor, so that each computes while the other waits.
//   Warp:  in each chunk, a row of blocks of the scores, a column of T, and 16 rows of each half of M. The
//          last two have the shortest columns, so they also prepare the next chunk's beta and gates.
//
// Shared memory: 110 kB. Rounding: that of the two kernels apart.
#include "gpu/recurrences/chunked/forward_step.cuh"
#include "gpu/recurrences/chunked/token_scores.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kTiles = kFusedTiles;
constexpr int kResident = 2;
constexpr int kBetaWarp = 2, kGateWarp = 3;

using Half = Memory<TokenStageView>;

struct Inputs {
  union {
    TokenTile<Bf16> x[kTiles];
    ScoreMatrix<Bf16> matrix;  // of the chunk before
  };
  TokenTile<Bf16> a[kTiles], y[kTiles];  // the last becomes the reading
};

struct FusedShared {
  Inputs inputs[2];  // of even and odd steps
  Solver solver;
  Triangle weights;
  TokenFactors factors;
  HeadGates heads[2];
  Norms norms;
  // No registers are left for these.
  ScanShare<false> share;
  GlobalMatrix by_token[2];  // the head's beta and gates
  StoredNumber A_log, dt_bias;
  Trace trace;  // of this step
  int x_head;
  float scale;
  uint64_t loaded;

  FLA_DEVICE void describe_head(const ScanParams& launch) {
    const Problem& p = launch.problem;
    const ScanShare<false> own(launch);
    share = own;
    by_token[0] = p.beta.tokens(own.segment.tokens, own.head);
    by_token[1] = p.gates.tokens(own.segment.tokens, own.head);
    const HeadInputs parameters = HeadInputs::load(by_token[1], p.gate_rule, own.head);
    A_log = parameters.A_log;
    dt_bias = parameters.dt_bias;
    x_head = own.head / p.x.group;
  }
};

template <bool kCorrects>
class FusedScan {
 public:
  FLA_DEVICE FusedScan(const ScanParams& launch, const ScanShare<false>& share)
      : p_(launch.problem),
        maps_(launch.maps),
        share_(share),
        steps_(uniform(share.steps)),
        loads_(shared().loaded) {
    if (share.steps == 0) return;
    load_probes(0);
    load_x_and_y(0);
    prepare_head(load_head(0), 0);
    sync_block();
  }

  FLA_DEVICE void run(Half& upper, Half& lower, float scale) {
    if (thread_index() == 0) shared().scale = scale;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      loads_.finish();
      publish_tiles();
      factor(uniform(step));
      publish_tiles();
      if (warp_index() == 0) wait_stores();
      sync_block();
      if (step + 1 < steps_) load_x_and_y(step + 1);
      if (!p_.forward_only) store_factors(share_.record_at(p_, step));
      take_step(upper, uniform(pinned(step)), 0);
      take_step(lower, uniform(pinned(step)), 1);
    }
    sync_block();
    if (steps_ > 0) store_reading(steps_ - 1);
  }

 private:
  static FLA_DEVICE FusedShared& shared() { return tile_memory<FusedShared>(); }
  static FLA_DEVICE Inputs& inputs(int step) { return shared().inputs[step & 1]; }

  FLA_DEVICE void load_probes(int step) const {
    loads_.load<true>(inputs(step).a, p_.a.tensor, maps_.a, {share_.tokens_at(step), shared().x_head, 0});
  }

  FLA_DEVICE void load_x_and_y(int step) const {
    const TokenRange tokens = share_.tokens_at(step);
    loads_.load<true>(inputs(step).x, p_.x.tensor, maps_.x, {tokens, shared().x_head, 0});
    loads_.load<true>(inputs(step).y, p_.y.tensor, maps_.rows, {tokens, share_.head, 0});
  }

  FLA_DEVICE void store_reading(int step) const {
    store_tiles<true>(inputs(step).y, p_.along_x, maps_.reading, {share_.tokens_at(step), share_.head, 0},
                      kTiles);
  }

  FLA_DEVICE void store_factors(int64_t record) const {
    store_copy(p_.token_factors + record, &shared().factors);
    store_copy(p_.x_weights + record, &shared().weights);
    if (kCorrects) store_copy(p_.solvers + record, &shared().solver);
  }

  FLA_DEVICE HeadInputs load_head(int step) const {
    if (warp_index() < kBetaWarp) return {};
    GlobalMatrix by_token = shared().by_token[warp_index() - kBetaWarp].from(kChunk * step);
    by_token.data = in_global_memory(by_token.data);
    return {StoredPair(by_token), shared().A_log, shared().dt_bias};
  }

  // Where the warp's rows of a chunk's trace go.
  FLA_DEVICE TraceRows trace(int y_tile) const {
    const int own = 2 * Square::kDown * warp_in_group() + thread_in_group() % kWarpSize;
    const auto words = [&](Square* squares) {
      return reinterpret_cast<uint32_t*>(in_global_memory(reinterpret_cast<char*>(squares + y_tile))) + own;
    };
    return {words(shared().trace.tokens), words(shared().trace.memories), nullptr, kTiles, !p_.forward_only};
  }

  FLA_DEVICE void prepare_head(const HeadInputs& given, int step) const {
    HeadGates& head = shared().heads[step & 1];
    const int64_t record = share_.record_at(p_, step);
    if (warp_index() == kBetaWarp) head.put_beta(given.given, p_, record);
    if (warp_index() == kGateWarp) head.put_gates(given, p_, record, share_.tokens_at(step).length);
  }

  // Leaves T, W and the tokens' factors in shared memory. The steps before and after have their copies
  // started here, by the first warp, which has the fewest scores.
  FLA_DEVICE void factor(int step) const {
    const Inputs& in = inputs(step);
    Norms& norms = shared().norms;
    TokenScores scores;
    begin_products();
#pragma unroll
    for (int n = 0; n < kTiles; ++n) scores.start(in.x[n], in.a[n], n > 0);
    commit_products();
    const HeadInputs next = load_head(step + 1);
    Accumulator squares{};  // of A
    if (p_.a.normalized) {
#pragma unroll
      for (int n = 0; n < kTiles; ++n) add_squares(squares, in.a[n]);
    }
    wait_products(scores.gram, scores.weights);
    scores.align_diagonal();
    put_norms(norms.keys, scores.gram[kSide - 1], p_.x.normalized);
    put_norms(norms.queries, squares, p_.a.normalized);
    if (!p_.forward_only) wait_stores();  // of the last factors
    sync_block();

    if (step > 0) store_reading(step - 1);
    if (step + 1 < steps_) load_probes(step + 1);
    const HeadGates& head = shared().heads[step & 1];
    ScoreMatrix<Bf16>& matrix = inputs(step + 1).matrix;
    if (p_.x.normalized || p_.a.normalized) scores.normalize(norms);
    const int64_t record = share_.record_at(p_, step);
    head.put_factors(shared().factors, norms, p_, record);
    if (thread_index() == kWarpSize)
      shared().trace = {p_.forward.tokens + record * kTiles, p_.forward.memories + record * kTiles * kTiles};
    scores.put(shared().weights, matrix, head, kCorrects);
    if constexpr (kCorrects) solve(shared().solver, matrix, head.kept.beta);
    if (step + 1 < steps_) prepare_head(next, step + 1);
  }

  // As ForwardCase, but Y waits until the rounded M has given up its registers.
  FLA_DEVICE void take_step(Half& memory, int step, int y_tile) const {
    Inputs& in = inputs(step);
    const TokenStageView stage{in.x, in.a, shared().solver, shared().weights, shared().factors};
    ForwardParts<TokenStageView, Bf16> parts(memory, stage, in.y[y_tile]);
    pin(memory.tiles);  // or it would be rounded early
    parts.recall<kCorrects, true>(trace(y_tile));
    memory.decay(stage);
    pin(memory.tiles);
    wait_products(parts.reading);
    parts.load_contents();
    if constexpr (kCorrects) {
      pin(parts.u);
      parts.start_correction();
    }
    parts.decay_reading();
    if constexpr (kCorrects) parts.finish_correction();
    parts.start_within({});
    parts.start_write<kCorrects>();
    trace(y_tile).put_tokens(parts.rounded, {});
    wait_products<1>(parts.reading);
    parts.finish_reading({shared().scale, 1.0F});
    wait_products(memory.tiles);
  }

  const Problem& p_;
  const ScanMaps& maps_;
  const ScanShare<false>& share_;
  const int steps_;
  OwnLoads loads_;
};

template <bool kCorrects>
__global__ void __launch_bounds__(kChunkThreads, kResident)
    fused_token_scan_kernel(const __grid_constant__ ScanParams launch) {
  await_earlier_kernels();
  if (!kHasHopperKernels || !launch.problem.fusion.on()) return;
  auto& shared = tile_memory<FusedShared>();
  const ScanShare<false>& share = shared.share;
  if (thread_index() == 0) shared.describe_head(launch);
  sync_block();
  FusedScan<kCorrects> scan(launch, share);
  carry_rows<TokenStageView>(share, launch, 0, [&](Half& upper, float scale) {
    carry_rows<TokenStageView>(share, launch, 1,
                               [&](Half& lower, float /*scale*/) { scan.run(upper, lower, scale); });
  });
  wait_stores();
}

void launch_fused(const Problem& p, Stream stream) {
  launch(p.corrects ? fused_token_scan_kernel<true> : fused_token_scan_kernel<false>,
         early({p.scan_blocks(), kChunkThreads, sizeof(FusedShared)}), stream,
         fused_scan_params(p, ScanMaps::of<TokenStageView, false>(p)));
}

}  // namespace

// The kernels apart find a group's scores once. That makes them as fast, unless the scan is held up by
// writing a trace or the states of short sequences.
ScanWithFactors fused_token_scan(const Problem& p) {
  if (p.forward_only && p.x.group > 1 && mean_length(p.sequences) > 4 * kChunk) return {};
  return {launch_fused,
          {.fewest_blocks = percent_of_gpu(70 * kResident),
           .shared_bytes = sizeof(FusedShared),
           .resident = kResident}};
}

}  // namespace fla_verify::gpu::chunked
