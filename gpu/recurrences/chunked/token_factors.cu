// T, W and the tokens' factors of a chunk whose head has one gate for each token: see problem.cuh. A decay
// between two tokens is then one number, and so is a token's norm. Both scale a product after the tensor
// cores have formed it, so q and k are not rounded again.
//
// Ownership
//   Block: every so-manyth pair, which is a chunk of one or two heads that share an x. X X^T and A X^T are
//          found once for both. The next pair is loaded meanwhile.
//   Warp:  16 tokens, and their row of blocks of each matrix; a column of blocks of each T, a long one and a
//          short one. Also the gates or the beta of one head.
//
// Shared memory: 63 kB. Rounding to 16 bits: T and W.
#include <algorithm>

#include "gpu/core/runtime.h"
#include "gpu/recurrences/chunked/head_gates.cuh"
#include "gpu/recurrences/chunked/products.cuh"
#include "gpu/recurrences/chunked/schedule.cuh"
#include "gpu/recurrences/chunked/solver.cuh"
#include "gpu/recurrences/chunked/transfer.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kResident = 3;  // blocks on a multiprocessor
constexpr int kTilesAtOnce = 2;
constexpr int kHeadsAtOnce = 2;

template <class T>
struct TokenShared {
  TokenTile<T> x[kTilesAtOnce], a[kTilesAtOnce];
  ScoreMatrix<T> matrices[kHeadsAtOnce];
  HeadGates heads[kHeadsAtOnce];
  Norms norms;
  float largest[kSide];  // of each warp's share of W
  uint64_t loaded;
};

struct TokenParams {
  TensorMap x, a;
  Problem problem;
  int splits;  // of a group of records, into pairs of heads
  int first_pair, end_pair, blocks;
};

// A warp's row of blocks of X X^T and of A X^T.
struct Scores {
  Fragment gram = {}, weights = {};

  // Registers cannot be indexed, so the block on the diagonal moves to the last place.
  FLA_DEVICE void move_diagonal() {
#pragma unroll
    for (int i = 0; i < (kSide - 1) * Accumulator::kSize; ++i) {
      const int j = i / Accumulator::kSize, e = i % Accumulator::kSize;
      gram[kSide - 1].x[e] = j == warp_index() ? gram[j].x[e] : gram[kSide - 1].x[e];
      weights[kSide - 1].x[e] = j == warp_index() ? weights[j].x[e] : weights[kSide - 1].x[e];
    }
  }

  // The column of block n after that; negative for those that do not count.
  static FLA_DEVICE int column(int n) { return n == kSide - 1 ? warp_index() : n < warp_index() ? n : -1; }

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
    const GateSums& gates = head.kept.gates;
    const Accumulator beta = own_rows(head.kept.beta), own = head.kept.decays(warp, warp);
    target.at(warp, warp).put(to_a<T>(weights[kSide - 1] * own));
    if (corrects) store_block(matrix.diagonal[warp], 0, 0, gram[kSide - 1] * own * beta);
#pragma unroll
    for (int j = 0; j < kSide - 1; ++j) {
      if (j >= warp) break;
      const Accumulator decays = broadcast_columns(head.to_block_end + 16 * j) *
                                 by_row(gates.decay(row, 16 * j + 15), gates.decay(row + 8, 16 * j + 15));
      target.at(warp, j).put(to_a<T>(weights[j] * decays));
      if (corrects) matrix.put_below(warp, j, gram[j] * decays * beta);
    }
  }

  static FLA_DEVICE Accumulator own_rows(const float* by_token) {
    const float* upper = by_token + 16 * warp_index() + lane_row(0);
    return by_row(upper[0], upper[8]);
  }
};

struct HeadPair {
  int number;
  TileCoord place;  // of x
  int head, heads;  // the first, and how many; none past the last pair
  int64_t record;

  // The first that is not idle, of the block's from `first` on.
  static FLA_DEVICE HeadPair find(const TokenParams& launch, int64_t first) {
    const Problem& p = launch.problem;
#pragma unroll 1
    for (; first < launch.end_pair; first += launch.blocks) {
      const int number = static_cast<int>(first), member = number % launch.splits * kHeadsAtOnce;
      const RecordGroup group(p, number / launch.splits);
      if (group.idle()) continue;
      return {number,
              {group.tokens, group.x_head, 0},
              group.head(p, member),
              min(int{kHeadsAtOnce}, p.x.group - member),
              group.record(p, member)};
    }
    return {};
  }

  // The first two warps take a head's gates each, and the others its beta.
  static FLA_DEVICE int own() { return warp_index() % kHeadsAtOnce; }
  static FLA_DEVICE bool has_gates() { return warp_index() < kHeadsAtOnce; }

  FLA_DEVICE HeadInputs load_head(const Problem& p) const {
    const TokenRange tokens = place.tokens.part(0, own() < heads ? kChunk : 0);
    return {(has_gates() ? p.gates : p.beta).tokens(tokens, head + own()), p.gate_rule, head + own()};
  }

  FLA_DEVICE void put_head(HeadGates (&gates)[kHeadsAtOnce], const HeadInputs& inputs,
                           const Problem& p) const {
    if (own() >= heads) return;
    if (has_gates()) {
      gates[own()].put_gates(inputs, p, record + own(), place.tokens.length);
    } else {
      gates[own()].put_beta(inputs.given, p, record + own());
    }
  }
};

template <class T>
class TokenFactorizer {
 public:
  explicit FLA_DEVICE TokenFactorizer(const TokenParams& launch)
      : launch_(launch), p_(launch.problem), shared_(tile_memory<TokenShared<T>>()), loads_(shared_.loaded) {}

  FLA_DEVICE void run() {
    HeadPair next = HeadPair::find(launch_, int64_t{launch_.first_pair} + block_index());
    fetch_tiles(next, 0);
    HeadInputs inputs = next.load_head(p_);
    sync_block();
#pragma unroll 1
    while (next.heads > 0) {
      const HeadPair pair = next;
      pair.put_head(shared_.heads, inputs, p_);
      Scores scores;
      multiply(scores, pair);
      next = HeadPair::find(launch_, int64_t{pair.number} + launch_.blocks);
      fetch_tiles(next, 0);
      inputs = next.load_head(p_);
      finish(scores, pair);
    }
  }

 private:
  FLA_DEVICE void fetch_tiles(const HeadPair& pair, int first) const {
    if (pair.heads == 0) return;
    const TileCoord place{pair.place.tokens, pair.place.head, first};
    const int count = min(int{kTilesAtOnce}, p_.x_tiles - first);
    loads_.load<true>(shared_.x, p_.x.tensor, launch_.x, place, count);
    loads_.load<true>(shared_.a, p_.a.tensor, launch_.a, place, count);
  }

  // Also finds the norms, and frees the tiles.
  FLA_DEVICE void multiply(Scores& scores, const HeadPair& pair) {
    Accumulator squares{};  // of A
#pragma unroll 1
    for (int tile = 0; tile < p_.x_tiles; ++tile) {
      const int n = tile % kTilesAtOnce;
      if (n == 0 && tile > 0) {
        sync_block();
        fetch_tiles(pair, tile);
      }
      if (n == 0) {
        loads_.finish();
        publish_tiles();
      }
      begin_products(scores.gram, scores.weights);
      start_product<T, Over::kColumns, Over::kColumns>(scores.gram, shared_.x[n], shared_.x[n], true);
      start_product<T, Over::kColumns, Over::kColumns>(scores.weights, shared_.a[n], shared_.x[n], true);
      commit_products();
      if (p_.a.normalized) add_squares(squares, shared_.a[n]);
      wait_products(scores.gram, scores.weights);
    }
    scores.move_diagonal();
    put_norms(shared_.norms.keys, scores.gram[kSide - 1], p_.x.normalized);
    put_norms(shared_.norms.queries, squares, p_.a.normalized);
    sync_block();
  }

  FLA_DEVICE void finish(Scores& scores, const HeadPair& pair) const {
    const int warp = warp_index();
    if (p_.x.normalized || p_.a.normalized) scores.normalize(shared_.norms);
    const float scale_factor = choose_weight_scale_factor<T>(scores.largest_weight(), shared_.largest);
    convert<T>(scores.weights, inverse(scale_factor));
#pragma unroll 1
    for (int n = 0; n < pair.heads; ++n) {
      if (kNeedsScaling<T> && thread_index() == 0) p_.x_weight_scale_factors[pair.record + n] = scale_factor;
      scores.put(p_.x_weights[pair.record + n], shared_.matrices[n], shared_.heads[n], p_.corrects);
      if (warp < 2) shared_.heads[n].put_factors(shared_.norms, p_, pair.record + n);  // their rows are short
    }
#pragma unroll 1
    for (int n = 0; p_.corrects && n < pair.heads; ++n) invert_diagonal(shared_.matrices[n].diagonal[warp]);
    sync_block();
#pragma unroll 1
    for (int n = 0; p_.corrects && n < pair.heads; ++n)
      solve_column(p_.solvers[pair.record + n].inverse, shared_.matrices[n],
                   n == 0 ? warp : kSide - 1 - warp);
  }

  const TokenParams& launch_;
  const Problem& p_;
  TokenShared<T>& shared_;
  OwnLoads loads_;
};

template <class T>
__global__ void __launch_bounds__(kChunkThreads, kResident)
    token_factor_kernel(const __grid_constant__ TokenParams launch) {
  if (begin_factors(launch.problem)) TokenFactorizer<T>(launch).run();
}

}  // namespace

void factor_by_token(const Problem& p, Stream stream) {
  const int splits = ceil_div(p.x.group, kHeadsAtOnce);
  const int64_t in_slot = int64_t{p.x_heads()} * splits, first = p.window.first * in_slot;
  const int64_t pairs = p.window_slots() * in_slot;
  const int64_t blocks = std::min<int64_t>(pairs, int64_t{kResident} * device_limits().multiprocessors);
  launch(p.is_bf16() ? token_factor_kernel<Bf16> : token_factor_kernel<Fp16>,
         early({blocks + waiting_blocks(p), kChunkThreads, sizeof(TokenShared<Bf16>)}), stream,
         {map_tensor(p.x.tensor, p.sequences), map_tensor(p.a.tensor, p.sequences), p, splits,
          static_cast<int>(first), static_cast<int>(first + pairs), static_cast<int>(blocks)});
}

}  // namespace fla_verify::gpu::chunked
