// T, W and the decays of a chunk whose head has one gate for each token: see problem.cuh. A decay between two
// tokens is then one number, which scales their product after the tensor cores have formed it.
//
// Ownership
//   Block: one chunk of the heads that share an x, so that X X^T and A X^T are found once for them all.
//   Warp:  16 tokens, and their row of blocks of each matrix. Also the gates of every fourth head.
//
// Shared memory: 39 kB. Rounding to 16 bits: T and W.
#include "gpu/core/runtime.h"
#include "gpu/recurrences/chunked/products.cuh"
#include "gpu/recurrences/chunked/solver.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kTilesAtOnce = 2;

template <class T>
struct TokenShared {
  union {
    TokenTile<T> operands[2][kTilesAtOnce];  // X and A
    gpu::Square matrices[2];                 // for even and odd heads
  };
  TokenGates heads[kSide];
  float largest[kSide];  // of each warp's share of A X^T
};

// A lane's share of one head's gates and beta; nothing if the group has no such head.
struct HeadInputs {
  StoredPair gates, beta;

  FLA_DEVICE HeadInputs(const Problem& p, const RecordGroup& group, int member)
      : gates(of(p.gates, p, group, member)), beta(of(p.beta, p, group, member)) {}

  static FLA_DEVICE GlobalMatrix of(const GlobalTensor& tensor, const Problem& p, const RecordGroup& group,
                                    int member) {
    return tensor.tokens(group.tokens.part(0, member < p.x.group ? kChunk : 0), group.head(p, member));
  }
};

// One warp writes out what follows from a head's gates and beta alone.
FLA_DEVICE void prepare_head(TokenGates& own, const HeadInputs& in, const Problem& p,
                             const RecordGroup& group, int member) {
  if (member >= p.x.group) return;
  const int token = 2 * lane_index();
  const float given[] = {in.beta.get(0, p.beta.dtype), in.beta.get(1, p.beta.dtype)};
  own.gates.fill(in.gates.get(0, p.gates.dtype), in.gates.get(1, p.gates.dtype));
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    own.beta[token + i] = p.beta_rule(given[i]);
    own.beta_slope[token + i] = p.beta_rule.is_logit ? p.beta_rule.slope(given[i]) : 1.0F;
  }
  sync_warp();
  TokenDecays& decays = p.token_decays[group.record(p, member)];
  as_vector<float2>(decays.from_start + token) = {own.gates.decay_through(token),
                                                  own.gates.decay_through(token + 1)};
  as_vector<float2>(decays.to_end + token) = {own.gates.decay(kChunk - 1, token),
                                              own.gates.decay(kChunk - 1, token + 1)};
  if (p.token_gates == nullptr) return;
#pragma unroll
  for (int i = 0; i < int{sizeof(TokenGates) / sizeof(uint4)}; i += kWarpSize) {
    reinterpret_cast<uint4*>(p.token_gates + group.record(p, member))[i + lane_index()] =
        reinterpret_cast<const uint4*>(&own)[i + lane_index()];
  }
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 4) token_factor_kernel(const __grid_constant__ Problem p) {
  auto& shared = tile_memory<TokenShared<T>>();
  const RecordGroup group(p, block_index());
  if (group.idle()) return;
  const int warp = warp_index();

  auto& [x, a] = shared.operands;
  const auto fetch_tiles = [&](int first) {
    load_tiles(x, group.of(p.x.tensor, first), min(int{kTilesAtOnce}, p.x_tiles - first));
    load_tiles(a, group.of(p.a.tensor, first), min(int{kTilesAtOnce}, p.x_tiles - first));
    commit_copies();
  };
  const HeadInputs inputs(p, group, warp);
  fetch_tiles(0);
  prepare_head(shared.heads[warp], inputs, p, group, warp);

  Fragment gram = {}, weights = {};
#pragma unroll 1
  for (int first = 0; first < p.x_tiles; first += kTilesAtOnce) {
    if (first > 0) fetch_tiles(first);
    wait_copies();
    publish_tiles();
    sync_block();
#pragma unroll 1
    for (int n = 0; n < min(int{kTilesAtOnce}, p.x_tiles - first); ++n) {
      begin_products(gram, weights);
      start_product<T, Over::kColumns, Over::kColumns>(gram, x[n], x[n], true);
      start_product<T, Over::kColumns, Over::kColumns>(weights, a[n], x[n], true);
      commit_products();
      wait_products(gram, weights);
    }
    sync_block();
  }

  const float scale_factor = choose_weight_scale_factor<T>(lane_largest(weights), shared.largest);
  convert<T>(weights, inverse(scale_factor));
#pragma unroll 1
  for (int member = 0; member < p.x.group; ++member) {
    if (member > 0 && member % kSide == 0) {
      sync_block();
      prepare_head(shared.heads[warp], HeadInputs(p, group, member + warp), p, group, member + warp);
      sync_block();
    }
    const TokenGates& head = shared.heads[member % kSide];
    gpu::Square& matrix = shared.matrices[member % 2];
    const int64_t record = group.record(p, member);
    if (kNeedsScaling<T> && thread_index() == 0) p.x_weight_scale_factors[record] = scale_factor;
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      if (j > warp) continue;
      const Accumulator decay = head.decays(warp, j);
      p.x_weights[record].at(warp, j).put(to_a<T>(weights[j] * decay));
      if (p.corrects) store_scores(matrix, head.beta, warp, j, gram[j] * decay);
    }
    if (p.corrects) solve<T>(p.solvers[record], matrix, head.beta);
  }
}

}  // namespace

void factor_by_token(const Problem& problem, Stream stream) {
  launch(problem.is_bf16() ? token_factor_kernel<Bf16> : token_factor_kernel<Fp16>,
         {problem.record_groups(), kChunkThreads, sizeof(TokenShared<Bf16>)}, stream, problem);
}

}  // namespace fla_verify::gpu::chunked
