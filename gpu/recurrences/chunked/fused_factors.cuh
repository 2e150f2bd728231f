// The factors of channel_scores.cuh inside a scan, for bf16 and a memory of two tiles by two. X+, X~ and Z
// then pass through shared memory. Without kProbes there is no Z and no W, and without kCorrects no T.
//
// Each consumer makes the operands of 64 channels of X. From those of both, the first then finds the scores'
// diagonal blocks and inverts A's. The second finds the other blocks and the rest of T, each while the other
// multiplies M.
#pragma once

#include "gpu/recurrences/chunked/anchored_factors.cuh"
#include "gpu/recurrences/chunked/forward_step.cuh"
#include "gpu/recurrences/chunked/level_factors.cuh"

namespace fla_verify::gpu::chunked {

using FusedStage = ChannelStage<Bf16, kFusedTiles>;

struct FusedFactorParams {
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

template <bool kProbes>
struct FactorInputs {
  GateTile gates[kFusedTiles];
  OperandTiles<Bf16, kProbes> operands[kFusedTiles];
};

struct TokenNumbers {
  Norms norms;
  float beta[kChunk];
};

template <bool kProbes>
struct FusedFactorShared {
  static constexpr int kKinds = kProbes ? 2 : 1;

  FactorInputs<kProbes> inputs;
  FusedStage stage;
  union {
    AnchoredOperands<kKinds> anchored;
    LevelOperands<Bf16, kKinds> levels;
    ScoreShare share;
  } scratch[kFusedTiles];
  ScoreMatrix<Bf16> matrix;
  alignas(4) bool too_steep[kFusedTiles][kSide];  // of each warp's gates, for anchors
  TokenNumbers tokens[2];                         // of even and odd steps
  ChannelGates gate_parameters;
  PipelineBarriers barriers[3];
};

template <bool kProbes>
struct FactorPipelines {
  Pipeline<char> loaded;  // from the producer to itself, for the tiles whose norms it finds
  Pipeline<FactorInputs<kProbes>> inputs;
  Pipeline<FusedStage> rows;

  explicit FLA_DEVICE FactorPipelines(FusedFactorShared<kProbes>& shared)
      : loaded(shared.barriers[0], &shared, 1, 1),
        inputs(shared.barriers[1], &shared.inputs, 1, kMostConsumers),
        rows(shared.barriers[2], &shared.stage, 1, kMostConsumers) {}

  FLA_DEVICE void wait_for_own_loads(auto meanwhile) {
    Pipeline<char> landing = loaded;
    loaded.producer_commit();
    meanwhile();
    landing.consumer_wait<false>();
  }
};

// By the producer, which has acquired them.
template <bool kProbes>
FLA_DEVICE void load_factor_inputs(const Loads& loads, FactorInputs<kProbes>& inputs,
                                   const FusedFactorParams& launch, const TokenRange& tokens, int head) {
  const Problem& p = launch.scan.problem;
  const int x_head = head / p.x.group;
#pragma unroll 1
  for (int n = 0; n < kFusedTiles; ++n) {
    loads.load<true>(inputs.gates[n], p.gates, launch.gates, {tokens, head, n});
    loads.load<true>(inputs.operands[n][0], p.x.tensor, launch.scan.maps.x, {tokens, x_head, n});
    if constexpr (kProbes)
      loads.load<true>(inputs.operands[n][1], p.a.tensor, launch.scan.maps.a, {tokens, x_head, n});
  }
}

// Starts writing all of a record's items, which lie side by side.
template <class Items>
FLA_DEVICE void store_record(void* records, int64_t record, const Items& items) {
  store_copy(static_cast<Items*>(records) + record, &items);
}

// One consumer's part.
template <bool kCorrects, bool kProbes>
class FusedFactors {
  static constexpr int kKinds = FusedFactorShared<kProbes>::kKinds;
  static constexpr int kLevelBarriers = 4;  // in score_by_levels

  // The scores that each consumer finishes.
  enum Role { kDiagonal, kLower };

 public:
  FLA_DEVICE FusedFactors(FactorPipelines<kProbes>& pipelines, FusedFactorShared<kProbes>& shared,
                          const Problem& p, int consumer)
      : pipelines_(pipelines), shared_(shared), p_(p), own_(consumer) {}

  // Leaves X+, X~, Z and W in the stage, and A with its diagonal blocks inverted. If it takes anchors it
  // calls keep(decays) first. Without probes both consumers take one way, and with levels they leave the
  // inputs held, with log2 decays in the gates' tiles. Before it writes anything it waits for the consumer's
  // earlier stores.
  FLA_DEVICE void start(const Norms* norms, const float* beta, int length, auto keep) const {
    FactorInputs<kProbes>& inputs = pipelines_.inputs.template consumer_wait<false>();
    const TileGates gates{p_.gates, p_.gate_rule, shared_.gate_parameters, own_, length};
    Fragment g;
    gates.read_log2_decays<kSide>(g, inputs.gates[own_]);
    const AnchoredDecays decays(g);
    const bool too_steep = ballot(!decays.fit()) != 0;
    if (lane_index() == 0) shared_.too_steep[own_][own_block_row()] = too_steep;
    Accumulator undecayed{};
    if constexpr (kProbes) {
      if (own_ == kDiagonal) {
#pragma unroll
        for (const auto& operands : inputs.operands) add_undecayed(undecayed, operands);
      }
    }
    wait_stores();
    sync_consumers();  // both are through with the stage, too

    const auto fits = [&](int tile) { return as_vector<uint32_t>(shared_.too_steep[tile]) == 0; };
    const bool both_fit = fits(0) && fits(1), own_fits = kProbes ? fits(own_) : both_fit;
    auto& scratch = shared_.scratch;
    Addresses* addresses = shared_.stage.addresses + own_;
    Square* decayed = shared_.stage.decayed + own_;
    DiagonalScores<kKinds> diagonal{};
    LowerScores<kKinds> lower{};
    // Both consumers pass the same barriers whichever ways they take, or racecheck loses their order.
    if (own_fits) {
      if (!both_fit) sync_consumers();
      keep(decays);
      scratch[own_].anchored.template put<true>(inputs.operands[own_], decays, norms, addresses, decayed);
      pipelines_.inputs.consumer_release();
      sync_consumers();
      if (own_ == kDiagonal || !both_fit) diagonal = scratch[own_].anchored.diagonal_scores();
      if (own_ == kLower || !both_fit) lower = scratch[own_].anchored.lower_scores();
#pragma unroll 1
      for (int passed = 1; !both_fit && passed < kLevelBarriers; ++passed) sync_consumers();
    } else {
      GateTile& given = inputs.gates[own_];
      gates.leave(g, given, [] { sync_consumers(); });
      score_by_levels<true, kProbes>(
          diagonal, lower, scratch[own_].levels, inputs.operands[own_],
          [&](Channel& own, int channel) { gates.read_left(own, given, channel); }, norms, addresses, decayed,
          [] { sync_consumers(); },
          [&] {
            if (kProbes) pipelines_.inputs.consumer_release();
          });
    }
    if (!both_fit) {
      exchange(diagonal, lower);
    } else if (own_ == kDiagonal) {
      diagonal += scratch[kLower].anchored.diagonal_scores();
    } else {
      lower += scratch[kDiagonal].anchored.lower_scores();
    }
    own_ == kDiagonal ? put_scores(diagonal, undecayed, norms, beta) : put_scores(lower, beta);
  }

  // Completes T, beside the step's products with M. The scratch is then free.
  FLA_DEVICE void finish() const {
    if (kCorrects && own_ == kLower) {
      sync_consumers();  // with the other's in put_scores
      solve_column(shared_.stage.solver.inverse, shared_.matrix, own_block_row());
    }
    publish_tiles();
    sync_consumers();
  }

  // Whether this consumer writes out what a backward needs. It is the one that has less to do.
  FLA_DEVICE bool stores() const { return !p_.forward_only && own_ == kDiagonal; }

 private:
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

  FLA_DEVICE void put_scores(const LowerScores<kKinds>& lower, const float* beta) const {
    if constexpr (kCorrects) lower.store_gram(shared_.matrix, beta);
    if constexpr (kProbes) lower.template store_weights<Bf16>(shared_.stage.weights, 1.0F);
  }

  FLA_DEVICE void put_scores(const DiagonalScores<kKinds>& diagonal, const Accumulator& undecayed,
                             const Norms* norms, const float* beta) const {
    const int warp = own_block_row();
    if constexpr (kCorrects) {
      diagonal.store_gram(shared_.matrix, beta);
      invert_diagonal(shared_.matrix.diagonal[warp]);
      sync_consumers();
      put_beta(shared_.stage.solver, beta);
    }
    if constexpr (kProbes)
      shared_.stage.weights.at(warp, warp).put(to_a<Bf16>(diagonal.weights(undecayed, norms)));
  }

  FactorPipelines<kProbes>& pipelines_;
  FusedFactorShared<kProbes>& shared_;
  const Problem& p_;
  const int own_;
};

}  // namespace fla_verify::gpu::chunked
