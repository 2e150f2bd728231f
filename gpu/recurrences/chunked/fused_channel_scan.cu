// The factors and the forward scan for channel gates in one kernel, for bf16 and a memory of two tiles by
// two. X+, X~ and Z are half of what the two kernels apart move. Here they pass through shared memory, and
// reach the workspace only if a backward follows.
//
// Ownership
//   Block:    one (sequence, head).
//   Producer: a warpgroup that loads the next chunk, and finds its norms and beta.
//   Consumer: a warpgroup. In each chunk it makes the operands of 64 channels of X. From those of both, the
//             first then finds the scores' diagonal blocks and inverts A's. The second finds the other blocks
//             and the rest of T, each while the other multiplies M. Both then take the scan's step for 64
//             rows of M.
//
// Shared memory: 206 kB. Rounding: that of the two kernels apart.
#include "gpu/recurrences/chunked/anchored_factors.cuh"
#include "gpu/recurrences/chunked/forward_step.cuh"
#include "gpu/recurrences/chunked/level_factors.cuh"

namespace fla_verify::gpu::chunked {
namespace {

using Stage = ChannelStage<Bf16, kFusedTiles>;

constexpr int kKinds = 2;
constexpr int kLevelBarriers = 4;  // in score_by_levels

// The scores that each consumer finishes.
enum Role { kDiagonal, kLower };

struct FusedParams {
  TensorMap gates;
  ScanParams scan;
};

// Three blocks of each warp's scores, on their way to the consumer that finishes them.
struct ScoreShare {
  float4 vectors[3][2][kWarpgroupSize];

  FLA_DEVICE void put(int n, const Accumulator& block) {
    const float* x = block.x;
    vectors[n][0][thread_in_group()] = {x[0], x[1], x[2], x[3]};
    vectors[n][1][thread_in_group()] = {x[4], x[5], x[6], x[7]};
  }

  FLA_DEVICE void add_to(Accumulator& block, int n) const {
    const float4 a = vectors[n][0][thread_in_group()], b = vectors[n][1][thread_in_group()];
    block += {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
};

struct Inputs {
  GateTile gates[kFusedTiles];
  OperandTiles<Bf16, true> operands[kFusedTiles];
};

struct FusedShared {
  Inputs inputs;
  Stage stage;
  union {
    AnchoredOperands anchored;
    LevelOperands<Bf16, kKinds> levels;
    ScoreShare share;
  } scratch[kFusedTiles];
  ScoreMatrix<Bf16> matrix;
  alignas(4) bool too_steep[kFusedTiles][kSide];  // of each warp's gates, for anchors
  struct {
    Norms norms;
    float beta[kChunk];
  } tokens[2];  // of even and odd steps
  ChannelGates gate_parameters;
  PipelineBarriers barriers[3];
};

struct Pipelines {
  Pipeline<Inputs> loaded, prepared;  // the first is from the producer to itself
  Pipeline<Stage> rows;

  explicit FLA_DEVICE Pipelines(FusedShared& shared)
      : loaded(shared.barriers[0], &shared.inputs, 1, 1),
        prepared(shared.barriers[1], &shared.inputs, 1, kMostConsumers),
        rows(shared.barriers[2], &shared.stage, 1, kMostConsumers) {}
};

FLA_DEVICE bool has_norms(const Problem& p) { return p.x.normalized || p.a.normalized; }

// Loads a chunk's inputs, and finds its norms and beta.
FLA_DEVICE void prepare_inputs(Pipelines& pipelines, FusedShared& shared, const ScanShare<false>& share,
                               const FusedParams& launch, int step) {
  const Problem& p = launch.scan.problem;
  const TokenRange tokens = share.tokens_at(step);
  const int thread = thread_in_group(), x_head = share.head / p.x.group;
  auto& [norms, beta] = shared.tokens[step & 1];
  const float given = p.beta.tokens(tokens, share.head).load(thread);
  Inputs& inputs = pipelines.prepared.producer_acquire();
  const Loads loads(pipelines.loaded.full_barrier());
#pragma unroll 1
  for (int n = 0; n < kFusedTiles; ++n) {
    loads.load<true>(inputs.gates[n], p.gates, launch.gates, {tokens, share.head, n});
    loads.load<true>(inputs.operands[n][0], p.x.tensor, launch.scan.maps.x, {tokens, x_head, n});
    loads.load<true>(inputs.operands[n][1], p.a.tensor, launch.scan.maps.a, {tokens, x_head, n});
  }
  Pipeline<Inputs> landing = pipelines.loaded;
  pipelines.loaded.producer_commit();
  if (thread < kChunk) beta[thread] = activate_beta(p.beta_rule, given);
  landing.consumer_wait<false>();
  if (has_norms(p)) find_norms(norms, inputs.operands, p);
  pipelines.prepared.producer_commit();
}

FLA_DEVICE void produce(Pipelines& pipelines, FusedShared& shared, const ScanShare<false>& share,
                        const FusedParams& launch) {
  const Problem& p = launch.scan.problem;
  const ScanMaps& maps = launch.scan.maps;
  ChannelGates::Load(p.gate_rule, share.head).put(shared.gate_parameters);
  sync_producer();
#pragma unroll 1
  for (int step = 0; step <= share.steps; ++step) {
    if (step < share.steps) prepare_inputs(pipelines, shared, share, launch, step);
    Stage& stage = pipelines.rows.producer_acquire();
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
class Consumer {
 public:
  FLA_DEVICE Consumer(Pipelines& pipelines, FusedShared& shared, const Problem& p, int number)
      : pipelines_(pipelines), shared_(shared), p_(p), own_(number) {}

  FLA_DEVICE void run(const ScanShare<false>& share, const ScanParams& launch) {
    carry_rows<Stage>(share, launch, own_, [&](Memory<Stage>& memory, float scale) {
#pragma unroll 1
      for (int step = 0; step < share.steps; ++step) {
        const auto& tokens = shared_.tokens[step & 1];
        const Norms* norms = has_norms(p_) ? &tokens.norms : nullptr;
        factor(norms, tokens.beta, share.tokens_at(step).length);
        Stage& stage = pipelines_.rows.consumer_wait();
        const auto finish_factors = [&] {
          if (kCorrects && own_ == kLower) {
            sync_consumers();  // with the other's in finish
            solve_column(stage.solver.inverse, shared_.matrix, own_block_row());
          }
          publish_tiles();
          sync_consumers();
          if (!p_.forward_only) store_factors(share.record_at(p_, step), tokens.norms);
        };
        ForwardCase<kCorrects, true>::run(memory, stage, stage.rows[own_], share.trace_at(p_, step, own_),
                                          {scale, 1.0F}, finish_factors);
        wait_stores();
        pipelines_.rows.consumer_release();
      }
    });
  }

 private:
  // By the consumer that has less to do.
  FLA_DEVICE void store_factors(int64_t record, const Norms& norms) const {
    if (own_ != kDiagonal) return;
    const Stage& stage = shared_.stage;
    store_copy(reinterpret_cast<decltype(Stage::addresses)*>(p_.addresses) + record, &stage.addresses);
    store_copy(reinterpret_cast<decltype(Stage::decayed)*>(p_.decayed) + record, &stage.decayed);
    store_copy(p_.x_weights + record, &stage.weights);
    if (p_.norms != nullptr) store_copy(p_.norms + record, &norms);
    if (kCorrects) store_copy(p_.solvers + record, &stage.solver);
  }

  // Leaves X+, X~, Z and W in the stage, and A with its diagonal blocks inverted.
  FLA_DEVICE void factor(const Norms* norms, const float* beta, int length) const {
    Inputs& inputs = pipelines_.prepared.consumer_wait<false>();
    const TileGates gates{p_.gates, p_.gate_rule, shared_.gate_parameters, own_, length};
    Fragment g;
    gates.read_log2_decays<kSide>(g, inputs.gates[own_]);
    const AnchoredDecays decays(g);
    const bool too_steep = ballot(!decays.fit()) != 0;
    if (lane_index() == 0) shared_.too_steep[own_][own_block_row()] = too_steep;
    Accumulator undecayed{};
    if (own_ == kDiagonal) {
#pragma unroll
      for (const auto& operands : inputs.operands) add_undecayed(undecayed, operands);
    }
    sync_consumers();  // both are through with the stage, too

    const auto fits = [&](int tile) { return as_vector<uint32_t>(shared_.too_steep[tile]) == 0; };
    const bool own_fits = fits(own_), both_fit = fits(0) && fits(1);
    auto& scratch = shared_.scratch;
    Addresses* addresses = shared_.stage.addresses + own_;
    Square* decayed = shared_.stage.decayed + own_;
    DiagonalScores<kKinds> diagonal{};
    LowerScores<kKinds> lower{};
    // Both consumers pass the same barriers whichever ways they take, or racecheck loses their order.
    if (own_fits) {
      if (!both_fit) sync_consumers();
      scratch[own_].anchored.template put<true>(inputs.operands[own_], decays, norms, addresses, decayed);
      pipelines_.prepared.consumer_release();
      sync_consumers();
      if (own_ == kDiagonal || !both_fit) diagonal = scratch[own_].anchored.diagonal_scores();
      if (own_ == kLower || !both_fit) lower = scratch[own_].anchored.lower_scores();
#pragma unroll 1
      for (int passed = 1; !both_fit && passed < kLevelBarriers; ++passed) sync_consumers();
    } else {
      GateTile& given = inputs.gates[own_];
      gates.leave(g, given, [] { sync_consumers(); });
      score_by_levels<true, true>(
          diagonal, lower, scratch[own_].levels, inputs.operands[own_],
          [&](Channel& own, int channel) { gates.read_left(own, given, channel); }, norms, addresses, decayed,
          [] { sync_consumers(); }, [&] { pipelines_.prepared.consumer_release(); });
    }
    if (!both_fit) {
      exchange(diagonal, lower);
    } else if (own_ == kDiagonal) {
      diagonal += scratch[kLower].anchored.diagonal_scores();
    } else {
      lower += scratch[kDiagonal].anchored.lower_scores();
    }
    own_ == kDiagonal ? finish(diagonal, undecayed, norms, beta) : finish(lower, beta);
  }

  // Each consumer adds the other's channels to the scores that it finishes.
  FLA_DEVICE void exchange(DiagonalScores<kKinds>& diagonal, LowerScores<kKinds>& lower) const {
    const auto for_each_block = [&](int role, auto visit) {
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) {
        if (role == kDiagonal) visit(diagonal.blocks[kind], kind);
        if (role == kLower) visit(lower.far[kind], kind);
      }
      if (role == kLower) visit(lower.near, kKinds);
    };
    sync_consumers();
    for_each_block(own_ ^ 1, [&](Accumulator& block, int n) { shared_.scratch[own_].share.put(n, block); });
    sync_consumers();
    for_each_block(own_,
                   [&](Accumulator& block, int n) { shared_.scratch[own_ ^ 1].share.add_to(block, n); });
  }

  FLA_DEVICE void finish(const LowerScores<kKinds>& lower, const float* beta) const {
    if constexpr (kCorrects) lower.store_gram(shared_.matrix, beta);
    lower.template store_weights<Bf16>(shared_.stage.weights, 1.0F);
  }

  FLA_DEVICE void finish(const DiagonalScores<kKinds>& diagonal, const Accumulator& undecayed,
                         const Norms* norms, const float* beta) const {
    const int warp = own_block_row();
    if constexpr (kCorrects) {
      diagonal.store_gram(shared_.matrix, beta);
      invert_diagonal(shared_.matrix.diagonal[warp]);
      sync_consumers();
      put_beta(shared_.stage.solver, beta);
    }
    shared_.stage.weights.at(warp, warp).put(to_a<Bf16>(diagonal.weights(undecayed, norms)));
  }

  Pipelines& pipelines_;
  FusedShared& shared_;
  const Problem& p_;
  const int own_;
};

template <bool kCorrects>
__global__ void __launch_bounds__(kRoleThreads, 1)
    fused_channel_scan_kernel(const __grid_constant__ FusedParams launch) {
  await_earlier_kernels();
  if (!kHasHopperKernels || !launch.scan.problem.fusion.on()) return;
  const ScanShare<false> share(launch.scan);
  auto& shared = tile_memory<FusedShared>();
  Pipelines pipelines(shared);
  run_roles<kMostConsumers, kConsumerRegisters>(
      kMostConsumers, [&] { produce(pipelines, shared, share, launch); },
      [&](int consumer) {
        Consumer<kCorrects>(pipelines, shared, launch.scan.problem, consumer).run(share, launch.scan);
      });
}

}  // namespace

void factor_and_scan_by_channel(Problem p, Stream stream) {
  plan_schedule(p,
                {.fewest_blocks = p.is_bf16() ? percent_of_gpu(72) : 0, .shared_bytes = sizeof(FusedShared)},
                stream);
  if (!p.fusion.certain) {
    factor_by_channel(p, stream);
    summarize_forward(p, {}, stream);
    chain_segments(p, stream);
    scan_forward(p, stream);
  }
  if (!p.fusion.possible()) return;
  p.segments = {};
  launch(p.corrects ? fused_channel_scan_kernel<true> : fused_channel_scan_kernel<false>,
         early({p.scan_blocks(), kRoleThreads, sizeof(FusedShared)}), stream,
         {map_tensor(p.gates, p.sequences),
          {ScanMaps::of<TokenStage<Bf16, kFusedTiles>, false>(p), p, false, kFusedTiles, kFusedTiles, 1}});
}

}  // namespace fla_verify::gpu::chunked
