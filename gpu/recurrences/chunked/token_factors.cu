// T, W and the tokens' factors of a chunk whose head has one gate for each token: see problem.cuh. A decay
// between two tokens is then one number, and so is a token's norm. Both scale a product after the tensor
// cores have formed it, so q and k are not rounded again.
//
// Ownership
//   Block: one chunk of the heads that share an x, so that X X^T and A X^T are found once for them all.
//   Warp:  16 tokens, and their row of blocks of each matrix. Also the gates or the beta of every other head.
//
// Shared memory: 35 kB. Rounding to 16 bits: T and W.
#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"
#include "gpu/recurrences/chunked/head_gates.cuh"
#include "gpu/recurrences/chunked/products.cuh"
#include "gpu/recurrences/chunked/solver.cuh"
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

// A warp's row of blocks of X X^T and of A X^T.
struct Scores {
  Fragment gram = {}, weights = {};

  // Moves the blocks up until the diagonal one is the last.
  FLA_DEVICE void align_diagonal() {
#pragma unroll
    for (int turn = kSide - 1; turn > 0; --turn) {
      if (warp_index() >= turn) break;
#pragma unroll
      for (int j = kSide - 1; j > 0; --j) {
        gram[j] = gram[j - 1];
        weights[j] = weights[j - 1];
      }
    }
  }

  // The column of block n after that; negative for those that do not count.
  static FLA_DEVICE int column(int n) { return warp_index() - (kSide - 1 - n); }

  FLA_DEVICE void normalize(const Norms& norms) {
    const Accumulator keys = own_rows(norms.keys), queries = own_rows(norms.queries);
#pragma unroll
    for (int n = 0; n < kSide; ++n) {
      if (column(n) < 0) continue;
      const Accumulator columns = broadcast_columns(norms.keys + 16 * column(n));
      gram[n] = gram[n] * columns * keys;
      weights[n] = weights[n] * columns * queries;
    }
  }

  FLA_DEVICE float largest_weight() const {
    float largest = 0.0F;
#pragma unroll
    for (int n = 0; n < kSide; ++n) largest = fmaxf(largest, column(n) < 0 ? 0.0F : lane_largest(weights[n]));
    return largest;
  }

  // Stores one head's W, and its A if the rule corrects. Below the diagonal a block's decays are a factor for
  // each column times one for each row.
  template <class T>
  FLA_DEVICE void put(Triangle& target, ScoreMatrix<T>& matrix, const HeadGates& head, bool corrects) const {
    const int warp = warp_in_group(), row = 16 * warp + lane_row(0);
    const Accumulator beta = own_rows(head.kept.beta), own = head.kept.decays(warp, warp);
    target.at(warp, warp).put(to_a<T>(weights[kSide - 1] * own));
    if (corrects) store_block(matrix.diagonal[warp], 0, 0, gram[kSide - 1] * own * beta);
#pragma unroll
    for (int n = kSide - 2; n >= 0; --n) {
      const int j = warp - (kSide - 1 - n);
      if (j < 0) break;
      const GateSums& gates = head.kept.gates;
      const Accumulator decays = broadcast_columns(head.to_block_end + 16 * j) *
                                 by_row(gates.decay(row, 16 * j + 15), gates.decay(row + 8, 16 * j + 15));
      target.at(warp, j).put(to_a<T>(weights[n] * decays));
      if (corrects) matrix.put_below(warp, j, gram[n] * decays * beta);
    }
  }

  static FLA_DEVICE Accumulator own_rows(const float* by_token) {
    const float* upper = by_token + 16 * warp_index() + lane_row(0);
    return by_row(upper[0], upper[8]);
  }
};

// Two warps take the gates of two heads, and the others their beta.
FLA_DEVICE void prepare_heads(HeadGates (&heads)[kHeadsAtOnce], const Problem& p, const RecordGroup& group,
                              int first_member) {
  const int member = first_member + warp_index() % kHeadsAtOnce, head = group.head(p, member);
  const bool exists = member < p.x.group, has_gates = warp_index() >= kHeadsAtOnce;
  const HeadInputs inputs(
      (has_gates ? p.gates : p.beta).tokens(group.tokens.part(0, exists ? kChunk : 0), head), p.gate_rule,
      head);
  HeadGates& own = heads[warp_index() % kHeadsAtOnce];
  if (exists && has_gates) own.put_gates(inputs, p, group.record(p, member), group.tokens.length);
  if (exists && !has_gates) own.put_beta(inputs.given, p, group.record(p, member));
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 4)
    token_factor_kernel(const __grid_constant__ TokenParams launch) {
  await_earlier_kernels();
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

  Scores scores;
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
    start_product<T, Over::kColumns, Over::kColumns>(scores.gram, x[n], x[n], true);
    start_product<T, Over::kColumns, Over::kColumns>(scores.weights, a[n], x[n], true);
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
    head.put_factors(shared.norms, p, record);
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
