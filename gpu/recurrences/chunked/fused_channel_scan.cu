// The factors and the forward scan for channel gates in one kernel, for bf16 and a memory of two tiles by
// two. X+, X~ and Z are half of what the two kernels apart move. Here they pass through shared memory, and
// reach the workspace only if a backward follows.
//
// Ownership
//   Block:    one (sequence, head).
//   Producer: a warpgroup that loads the next chunk, and finds its norms and beta.
//   Consumer: a warpgroup. In each chunk it makes the factors of 64 channels of X. From both shares of the
//             scores the first then makes A and inverts its diagonal blocks, and the second makes W and the
//             rest of T, each while the other multiplies M. Both then take the scan's step for 64 rows of M.
//
// Shared memory: 215 kB. Rounding: that of the two kernels apart.
#include "gpu/recurrences/chunked/channel_factors.cuh"
#include "gpu/recurrences/chunked/forward_step.cuh"

namespace fla_verify::gpu::chunked {
namespace {

using Stage = ChannelStage<Bf16, kFusedTiles>;

// Each consumer finishes the scores of one kind of reader.
enum Kind { kGram, kWeights, kKinds };

struct FusedParams {
  TensorMap gates;
  ScanParams scan;
};

// One warpgroup's share of the scores that the other finishes.
struct ScoreShare {
  float4 vectors[7][kWarpgroupSize];

  // Calls visit(vector, four of the thread's scores).
  template <Kind kKind, class Visit>
  FLA_DEVICE void for_each_vector(Scores<kKinds>& scores, Visit visit) {
    const int thread = thread_in_group();
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      float *lower = scores.within[2 * n] + 2 * kKind, *upper = scores.within[2 * n + 1] + 2 * kKind;
      float *far = scores.far[kKind].x + 4 * n, *near = scores.near.x + 4 * n;
      visit(vectors[n][thread], lower[0], lower[1], upper[0], upper[1]);
      visit(vectors[2 + n][thread], far[0], far[1], far[2], far[3]);
      if (scores.has_near(kKind)) visit(vectors[4 + n][thread], near[0], near[1], near[2], near[3]);
    }
    float* same = scores.same.x;
    if (kKind == kWeights) visit(vectors[6][thread], same[0], same[1], same[6], same[7]);
  }

  template <Kind kKind>
  FLA_DEVICE void give(Scores<kKinds>& scores) {
    for_each_vector<kKind>(scores,
                           [](float4& vector, float a, float b, float c, float d) { vector = {a, b, c, d}; });
  }

  template <Kind kKind>
  FLA_DEVICE void add_to(Scores<kKinds>& scores) {
    for_each_vector<kKind>(scores, [](float4 vector, float& a, float& b, float& c, float& d) {
      a += vector.x;
      b += vector.y;
      c += vector.z;
      d += vector.w;
    });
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
    LevelOperands<Bf16, kKinds> operands;
    ScoreMatrix<Bf16> matrix;  // of the first warpgroup
  } scratch[kFusedTiles];
  ScoreShare shares[kKinds];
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
        Scores<kKinds> scores{};
        score(scores, norms, share.tokens_at(step).length);
        finish_scores(scores, norms, tokens.beta);
        Stage& stage = pipelines_.rows.consumer_wait();
        const auto finish_factors = [&] {
          if (kCorrects && own_ == kWeights) {
            sync_consumers();  // with the other's in finish_scores
            solve_column(stage.solver.inverse, shared_.scratch[kGram].matrix, own_block_row());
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
    if (own_ != kGram) return;
    const Stage& stage = shared_.stage;
    store_copy(reinterpret_cast<decltype(Stage::addresses)*>(p_.addresses) + record, &stage.addresses);
    store_copy(reinterpret_cast<decltype(Stage::decayed)*>(p_.decayed) + record, &stage.decayed);
    store_copy(p_.x_weights + record, &stage.weights);
    if (p_.norms != nullptr) store_copy(p_.norms + record, &norms);
    if (kCorrects) store_copy(p_.solvers + record, &stage.solver);
  }

  // Also leaves X+, X~ and Z in the stage.
  FLA_DEVICE void score(Scores<kKinds>& scores, const Norms* norms, int length) const {
    const Inputs& inputs = pipelines_.prepared.consumer_wait<false>();
    auto& operands = shared_.scratch[own_].operands;
    const int warp = own_block_row();
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int channel = kWarpSize * half + lane_index();
      scores.add_same(inputs.operands[own_], half);
      Channel g;
      TileGates{p_.gates, p_.gate_rule, shared_.gate_parameters, own_, length}.read_decays(
          g, inputs.gates[own_], channel);
      ChannelLevels<Bf16, true, true> levels(inputs.operands[own_], g, norms, channel);
      operands.totals[warp][lane_index()] = levels.score_block(scores, operands.own[warp].level);
      if (half == 0) {
        sync_consumers();  // both are through with the stage
      } else {
        pipelines_.prepared.consumer_release();
        sync_consumer(own_);
      }
      levels.leave_block(operands, shared_.stage.addresses + own_, shared_.stage.decayed + own_, channel);
      sync_consumer(own_);
      add_between_blocks<Bf16>(scores, operands);
    }
  }

  // Leaves W in the stage, and A with its diagonal blocks inverted.
  FLA_DEVICE void finish_scores(Scores<kKinds>& scores, const Norms* norms, const float* beta) const {
    if (own_ == kGram) {
      shared_.shares[kWeights].give<kWeights>(scores);
    } else if (kCorrects) {
      shared_.shares[kGram].give<kGram>(scores);
    }
    sync_consumers();
    if (own_ == kWeights) {
      shared_.shares[kWeights].add_to<kWeights>(scores);
      scores.finish_same(norms);
      store_weights(shared_.stage.weights, scores,
                    shared_.scratch[kWeights].operands.own[own_block_row()].diagonal, 1.0F);
    } else if (kCorrects) {
      shared_.shares[kGram].add_to<kGram>(scores);
      store_gram(shared_.scratch[kGram].matrix, scores, beta);
      invert_diagonal(shared_.scratch[kGram].matrix.diagonal[own_block_row()]);
      put_beta(shared_.stage.solver, beta);
      sync_consumers();
    }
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
  if (!launch.scan.problem.fusion.on()) return;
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
  plan_schedule(p, {.fewest_blocks = p.is_bf16() ? 96 : 0, .shared_bytes = sizeof(FusedShared)}, stream);
  if (!p.fusion.certain) {
    factor_by_channel(p, stream);
    find_segment_starts(p, stream);
    scan_from_starts(p, stream);
  }
  if (!p.fusion.possible()) return;
  p.segments = {};
  launch(p.corrects ? fused_channel_scan_kernel<true> : fused_channel_scan_kernel<false>,
         early({p.scan_blocks(), kRoleThreads, sizeof(FusedShared)}), stream,
         {map_tensor(p.gates, p.sequences),
          {ScanMaps::of<TokenStage<Bf16, kFusedTiles>, false>(p), p, false, kFusedTiles, kFusedTiles, 1}});
}

}  // namespace fla_verify::gpu::chunked
