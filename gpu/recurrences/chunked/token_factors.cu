// T, W and the tokens' factors of a chunk whose head has one gate for each token: see problem.cuh.
//
// Ownership
//   Block: one chunk of the heads that share an x, so that X X^T and A X^T are found once for them all.
//   Warp:  16 tokens, and their row of blocks of each matrix. Also the gates or the beta of every other head.
//
// Shared memory: 35 kB. Rounding to 16 bits: T and W.
#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"
#include "gpu/recurrences/chunked/token_scores.cuh"
#include "gpu/recurrences/chunked/transfer.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kTilesAtOnce = 2;
constexpr int kHeadsAtOnce = 2;

template <class T>
struct TokenShared {
  union {
    TokenTile<T> operands[2][kTilesAtOnce];  // X and A
    ScoreMatrix<T> matrices[2];              // for even and odd heads
  };
  HeadGates heads[kHeadsAtOnce];
  Norms norms;
  float largest[kSide];  // of each warp's share of W
  uint64_t loaded;
};

struct TokenParams {
  TensorMap x, a;
  Problem problem;
};

// Two warps take the gates of two heads, and the others their beta.
FLA_DEVICE void prepare_heads(HeadGates (&heads)[kHeadsAtOnce], const Problem& p, const RecordGroup& group,
                              int first_member) {
  const int member = first_member + warp_index() % kHeadsAtOnce, head = group.head(p, member);
  const bool exists = member < p.x.group, has_gates = warp_index() >= kHeadsAtOnce;
  const auto inputs =
      HeadInputs::load((has_gates ? p.gates : p.beta).tokens(group.tokens.part(0, exists ? kChunk : 0), head),
                       p.gate_rule, head);
  HeadGates& own = heads[warp_index() % kHeadsAtOnce];
  if (exists && has_gates) own.put_gates(inputs, p, group.record(p, member), group.tokens.length);
  if (exists && !has_gates) own.put_beta(inputs.given, p, group.record(p, member));
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 4)
    token_factor_kernel(const __grid_constant__ TokenParams launch) {
  await_earlier_kernels();
  if (launch.problem.fusion.on()) return;
  const Problem& p = launch.problem;
  auto& shared = tile_memory<TokenShared<T>>();
  const RecordGroup group(p, block_index());
  if (group.idle()) return;

  auto& [x, a] = shared.operands;
  OwnLoads loads(shared.loaded);
  const auto fetch_tiles = [&](int first) {
    const int count = min(int{kTilesAtOnce}, p.x_tiles - first);
    loads.load<true>(x, p.x.tensor, launch.x, {group.tokens, group.x_head, first}, count);
    loads.load<true>(a, p.a.tensor, launch.a, {group.tokens, group.x_head, first}, count);
  };
  fetch_tiles(0);
  prepare_heads(shared.heads, p, group, 0);
  sync_block();

  TokenScores scores;
  Accumulator squares{};  // of A
#pragma unroll 1
  for (int tile = 0; tile < p.x_tiles; ++tile) {
    const int n = tile % kTilesAtOnce;
    if (n == 0 && tile > 0) {
      sync_block();
      fetch_tiles(tile);
    }
    if (n == 0) {
      loads.finish();
      publish_tiles();
    }
    begin_products(scores.gram, scores.weights);
    scores.start(x[n], a[n], true);
    commit_products();
    if (p.a.normalized) add_squares(squares, a[n]);
    wait_products(scores.gram, scores.weights);
  }
  scores.align_diagonal();
  put_norms(shared.norms.keys, scores.gram[kSide - 1], p.x.normalized);
  put_norms(shared.norms.queries, squares, p.a.normalized);
  sync_block();
  if (p.x.normalized || p.a.normalized) scores.normalize(shared.norms);

  const float scale_factor = choose_weight_scale_factor<T>(scores.largest_weight(), shared.largest);
  convert<T>(scores.weights, inverse(scale_factor));
#pragma unroll 1
  for (int member = 0; member < p.x.group; ++member) {
    if (member > 0 && member % kHeadsAtOnce == 0) {
      sync_block();
      prepare_heads(shared.heads, p, group, member);
      sync_block();
    }
    const HeadGates& head = shared.heads[member % kHeadsAtOnce];
    ScoreMatrix<T>& matrix = shared.matrices[member % 2];
    const int64_t record = group.record(p, member);
    if (kNeedsScaling<T> && thread_index() == 0) p.x_weight_scale_factors[record] = scale_factor;
    head.put_factors(p.token_factors[record], shared.norms, p, record);
    scores.put(p.x_weights[record], matrix, head, p.corrects);
    if (p.corrects) solve(p.solvers[record], matrix, head.kept.beta);
  }
}

}  // namespace

void factor_by_token(const Problem& p, Stream stream) {
  launch(p.is_bf16() ? token_factor_kernel<Bf16> : token_factor_kernel<Fp16>,
         early({p.record_groups(), kChunkThreads, sizeof(TokenShared<Bf16>)}), stream,
         {map_tensor(p.x.tensor, p.sequences), map_tensor(p.a.tensor, p.sequences), p});
}

}  // namespace fla_verify::gpu::chunked
