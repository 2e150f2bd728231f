// All the gradients of one chunk whose head has one gate for each token, from the traces of both scans. The
// formulas are those of gradients.cu and readout.cuh. With decays that are single numbers they become plain
// products, given L_ij = exp(G_i - G_j):
//
//   P = scale lower(B U^T L)            N = strict_lower(D U^T L)            elementwise in L
//   O = scale exp(G) B M + P X          R = exp(G) D M + N X                 F = exp(G_last - G) U dM
//   E = F + P^T A - (beta N)^T X
//
//   dg_t = sum_{i >= t} (A . O - X . (beta R + E - F))_i + sum_{j < t} (X . F)_j + exp(G_last) sum(M dM)
//
// In the first sum each pair of tokens from t on comes twice, and cancels. To keep dg's digits, both copies
// come from one rounding of P or N, and a token's pair with itself, which no gate weakens, is left out.
//
// In bf16 the tiles of X and A stay as they were given, and l2 norms scale the weights and the sums. fp16
// lacks the range for that, so there the tiles are normalized.
//
// Rounding to 16 bits: P without its diagonal and N, which share a scale factor.
#pragma once

#include "gpu/recurrences/chunked/problem.cuh"
#include "gpu/recurrences/chunked/products.cuh"
#include "gpu/recurrences/chunked/roles.cuh"
#include "gpu/triangular/inverse.cuh"

namespace fla_verify::gpu::chunked {

inline constexpr int kHalfSide = kSide / kMostConsumers;  // blocks of columns of P and N for each consumer

// beta = power mantissa. N is rounded with the mantissa in it, so that beta N follows without rounding.
struct SplitBeta {
  static constexpr uint32_t kFraction = 0x007fffffU;
  float beta;

  FLA_DEVICE float power() const { return __uint_as_float(__float_as_uint(beta) & ~kFraction); }
  FLA_DEVICE float mantissa() const {
    return __uint_as_float((__float_as_uint(beta) & kFraction) | 0x3f800000U);
  }
};

// One tile of Y, and one consumer's channels of X.
template <class T>
struct ContentTiles {
  const TokenTile<T>& b;
  const Square &u, &d, &memory, &dmemory;
};

struct PairWeights {
  Square p, n, erasing;    // the last is -beta N
  float diagonal[kChunk];  // P's
};

// Each consumer's share of the sums over channels.
struct TokenSums {
  using Shares = float[kMostConsumers][kChunk];
  Shares later, earlier;  // the terms of dg's two sums
  Shares dbeta;
  Shares along_x, along_a;                // X . dx and A . O, for the norms
  float carried[kMostConsumers * kSide];  // of each warp

  static FLA_DEVICE float total(const Shares& shares, int token) {
    return token < 0 ? 0.0F : shares[0][token] + shares[1][token];
  }
};

// For a call without norms, by every thread of a block.
FLA_DEVICE void fill_with_ones(Norms& norms) {
  if (thread_index() < kChunk) norms.keys[thread_index()] = norms.queries[thread_index()] = 1.0F;
}

// Where a head's sums belong. An X wider than two tiles takes two passes.
struct HeadLabel {
  TileCoord place;
  bool first_pass;
  int64_t record;
};

// Two warps write the gradient of one of TokenSlopes' inputs, a token for each thread.
FLA_DEVICE void write_token_gradient(const Problem& p, const TokenSums& sums, const HeadLabel& label,
                                     int input, float slope) {
  const int t = thread_in_group() % kChunk;
  float sum = TokenSums::total(sums.dbeta, t);
  if (input != TokenSlopes::kBeta) {
    const int lane = lane_index(), last = kWarpSize - 1;
    const float beyond = t < kWarpSize ? TokenSums::total(sums.later, t + kWarpSize)
                                       : TokenSums::total(sums.earlier, t - 1 - kWarpSize);
    sum = shuffle(warp_prefix_sum(TokenSums::total(sums.later, t ^ last)), lane ^ last) +
          warp_prefix_sum(TokenSums::total(sums.earlier, t - 1)) +
          warp_sum(beyond + (lane < kMostConsumers * kSide ? sums.carried[lane] : 0.0F));
  }
  if (p.x_tiles > kMostConsumers) {
    float& partial = p.token_partials[label.record].of[input][t];
    if (label.first_pass) {
      partial = sum;
      return;
    }
    sum += partial;
  }
  const float gradient = slope == 0.0F ? 0.0F : sum * slope;
  if (input != TokenSlopes::kLogRate)
    (input == TokenSlopes::kGate ? p.dgates : p.dbeta)
        .tokens(label.place.tokens, label.place.head)
        .store(t, 0, gradient);
  if (input == TokenSlopes::kBeta || !p.gate_rule.raw()) return;
  // Each half of a chunk is a span of sum_gate_partials.
  float2& partials = p.gate_partials[2 * label.record - label.place.head + t / kWarpSize * p.heads];
  const float total = warp_sum(gradient);
  if (lane_index() == 0) (input == TokenSlopes::kGate ? partials.x : partials.y) = total;
}

// One consumer's work on one head: 64 channels of X, of which each warp has 16 tokens, and half the columns
// of P and N. The methods stand in the order of their calls.
template <class T, bool kCorrects>
class HeadGradients {
 public:
  Fragment o = {}, dx;

  FLA_DEVICE HeadGradients(const Problem& p, int consumer) : p_(p), consumer_(consumer) {}

  // The sums over each tile of Y. The first function needs nothing from the reverse scan.
  FLA_DEVICE void begin_sums() { begin_products(o, r_, e_, p_half_, n_half_); }

  FLA_DEVICE void start_o_and_p(const ContentTiles<T>& tiles, bool add) {
    start_product<T, kColumns, kRows>(o, tiles.b, tiles.memory, add);
    start_product<T, kColumns, kRows>(p_half_, tiles.b, tiles.u, add, kHalfSide * consumer_);
  }

  FLA_DEVICE void start_n_and_e(const ContentTiles<T>& tiles, bool add) {
    if constexpr (kCorrects)
      start_product<T, kRows, kRows>(n_half_, tiles.d, tiles.u, add, kHalfSide * consumer_);
    start_product<T, kRows, kRows>(e_, tiles.u, tiles.dmemory, add);
  }

  FLA_DEVICE void start_r(const ContentTiles<T>& tiles, bool add) {
    if constexpr (kCorrects) start_product<T, kRows, kRows>(r_, tiles.d, tiles.memory, add);
  }

  // The sum of M dM, elementwise.
  FLA_DEVICE void add_carried(const ContentTiles<T>& tiles) {
    const int warp = warp_in_group();
    Accumulator product{};
#pragma unroll
    for (int c = 0; c < kSide; ++c)
      mma(product, tiles.memory.at(warp, c).template a_transposed<T>(),
          tiles.dmemory.at(warp, c).template b_transposed<T>());
    float sums[2] = {};
    add_diagonal(sums, product);
    carried_ += sums[0] + sums[1];
  }

  // Replaces Y by dy, and adds D . Y to dbeta. One consumer does so for each tile.
  FLA_DEVICE void make_dy(TokenTile<T>& y, const Square& of_d, const TokenGates& head, float scale_factor) {
    const int warp = warp_in_group();
    const Accumulator beta = by_row(head.beta[token(0)], head.beta[token(1)]) * scale_factor;
    Accumulator product{};
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      const OperandA<T> d = of_d.at(c, warp).template a_transposed<T>();
      if constexpr (kCorrects) mma(product, d, to_b(get_block(y, warp, c)));
      put_block(y, warp, c, kCorrects || kNeedsScaling<T> ? to_a<T>(to_accumulator(d) * beta) : d);
    }
    add_diagonal(dbeta_, product * scale_factor);
  }

  FLA_DEVICE void wait_all_but_r() { wait_products(o, e_, p_half_, n_half_); }

  // Applies the decays and norms to P and N.
  FLA_DEVICE void weigh_pairs(const TokenGates& head, const Norms& norms, const TraceScaling& forward,
                              const TraceScaling& reverse) {
    float of_b[2], of_d[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      of_b[half] = p_.scale * norm(norms.queries, half);
      of_d[half] = SplitBeta{head.beta[token(half)]}.mantissa() * reverse.tokens * norm(norms.keys, half);
    }
#pragma unroll
    for (int j = 0; j < kHalfSide; ++j) {
      const int column = kHalfSide * consumer_ + j;
      Accumulator decay = head.decays(warp_in_group(), column) * forward.tokens;
      if constexpr (!kNeedsScaling<T>) decay = decay * broadcast_columns(norms.keys + 16 * column);
      p_half_[j] = p_half_[j] * decay * by_row(of_b[0], of_b[1]);
      n_half_[j] = n_half_[j] * decay * by_row(of_d[0], of_d[1]);
      if (column != warp_in_group()) continue;
      add_diagonal(diagonal_, p_half_[j]);
      keep_strictly_lower(p_half_[j]);
      keep_strictly_lower(n_half_[j]);
    }
    pin(p_half_);
    pin(n_half_);
  }

  FLA_DEVICE void wait_r() { wait_products(r_); }

  // One scale factor for all three matrices, since their products share sums.
  FLA_DEVICE void find_scale_factor(const TokenGates& head, float (&of_warps)[kMostConsumers * kSide]) {
    float largest = lane_largest(p_half_);
#pragma unroll
    for (int half = 0; kCorrects && half < 2; ++half)
      largest = fmaxf(largest, lane_largest(n_half_, half) *
                                   fmaxf(1.0F, fabsf(SplitBeta{head.beta[token(half)]}.power())));
    scale_factor_ =
        scale_factor_for(block_largest(largest, of_warps, [] { sync_consumers(); }), kLeastScaleFactor);
  }

  FLA_DEVICE void put_weights(PairWeights& weights, const TokenGates& head) {
    beta_[0] = {head.beta[token(0)]};
    beta_[1] = {head.beta[token(1)]};
    const float up = inverse(scale_factor_);
    const int row = warp_in_group();
    if (row / kHalfSide == consumer_ && Accumulator::row(0) / 2 == lane_index() % 4) {
      weights.diagonal[token(0)] = diagonal_[0];
      weights.diagonal[token(1)] = diagonal_[1];
    }
#pragma unroll
    for (int j = 0; j < kHalfSide; ++j) {
      const int column = kHalfSide * consumer_ + j;
      weights.p.at(row, column).put_shared(to_a<T>(p_half_[j] * up));
      if constexpr (kCorrects) {
        weights.n.at(row, column).put_shared(to_a<T>(n_half_[j] * up));
        weights.erasing.at(row, column).put_shared(to_a<T>(n_half_[j] * (minus_power() * up)));
      }
    }
  }

  // Applies them to the other sums.
  FLA_DEVICE void weigh_sums(const TokenGates& head, const Norms& norms, const TraceScaling& forward,
                             const TraceScaling& reverse) {
    const float up = inverse(scale_factor_);
    float of_o[2], of_r[2], of_e[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float from_start = head.gates.decay_through(token(half)) * forward.memory,
                  key = norm(norms.keys, half);
      of_o[half] = from_start * (p_.scale * norm(norms.queries, half)) * up;
      of_r[half] = from_start * (beta_[half].mantissa() * reverse.tokens * key) * up;
      of_e[half] = head.gates.decay(kChunk - 1, token(half)) * (forward.tokens * reverse.memory) * key * up;
    }
    carried_ *= head.gates.decay_through(kChunk - 1) * (forward.memory * reverse.memory);
    scale_rows(o, of_o);
    scale_rows(r_, of_r);
    scale_rows(e_, of_e);
  }

  // X . F, before E gets its other terms.
  FLA_DEVICE void dot_written(const TokenTile<T>& x) {
#pragma unroll
    for (int c = 0; c < kSide; ++c) add_dots(written_, own_block(x, c), e_[c]);
  }

  // The weights must be published. Completes `o` and `dx`, and leaves the sums for both consumers to see. One
  // that has no channels has zeros for X and A.
  FLA_DEVICE void finish(const PairWeights& weights, const TokenTile<T>& x, const TokenTile<T>& a,
                         TokenSums& sums, bool has_channels) {
    float terms[2] = {}, read[2] = {}, as_address[2] = {}, own_pair[2] = {};
    sync_consumers();
    begin_products(o, r_, e_);
    start_product<T, kColumns, kRows>(o, weights.p, x, true);
    commit_products();
    start_product<T, kRows, kRows>(e_, weights.p, a, true);
    if constexpr (kCorrects) {
      start_product<T, kRows, kRows>(e_, weights.erasing, x, true);
      start_product<T, kColumns, kRows>(r_, weights.n, x, true);
    }
    commit_products();
    const Accumulator scale_factor = by_row(scale_factor_, scale_factor_),
                      diagonal = by_row(weights.diagonal[token(0)], weights.diagonal[token(1)]);
    const float carried = warp_sum(has_channels ? carried_ : 0.0F);
    if (lane_index() == 0) sums.carried[warp_index()] = carried;
    put_share(sums.earlier, written_[0] * scale_factor_, written_[1] * scale_factor_);
    wait_products<1>(o);
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      const Accumulator probe = own_block(a, c), address = own_block(x, c);
      add_dots(terms, probe, o[c]);
      dx[c] = probe * diagonal;
      add_dots(own_pair, dx[c], address);
      o[c] = o[c] * scale_factor_;
      add_product(o[c], address, diagonal);
    }
    pin(dx);  // or it would not be made beside the products
    if (p_.pulls_through_norms)
      put_share(sums.along_a, fmaf(terms[0], scale_factor_, own_pair[0]),
                fmaf(terms[1], scale_factor_, own_pair[1]));
    wait_products(r_, e_);
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      const Accumulator address = own_block(x, c);
      add_dots(as_address, address, e_[c]);
      add_product(dx[c], e_[c], scale_factor);
      if constexpr (kCorrects) {
        add_dots(read, address, r_[c]);
        add_product(dx[c], r_[c], minus_power() * scale_factor_);
      }
    }

    float later[2], along[2], dbeta[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float erased = beta_[half].power() * read[half];
      later[half] = (terms[half] - erased - (as_address[half] - written_[half])) * scale_factor_;
      along[half] = fmaf(as_address[half] - erased, scale_factor_, own_pair[half]);
      dbeta[half] = fmaf(-read[half] * scale_factor_, fast_reciprocal(beta_[half].mantissa()), dbeta_[half]);
    }
    put_share(sums.later, later[0], later[1]);
    put_share(sums.along_x, along[0], along[1]);
    put_share(sums.dbeta, dbeta[0], dbeta[1]);
    sync_consumers();
  }

  // Takes `o` and `dx` back through the l2 norms, or makes them the normalized rows' gradients for a later
  // pass.
  FLA_DEVICE void apply_norms(const TokenTile<T>& x, const TokenTile<T>& a, const TokenSums& sums,
                              const Norms& norms) {
    if (p_.x.normalized) apply_norm(dx, x, sums.along_x, norms.keys);
    if (p_.a.normalized) apply_norm(o, a, sums.along_a, norms.queries);
  }

 private:
  static constexpr Over kRows = Over::kRows, kColumns = Over::kColumns;

  static FLA_DEVICE int token(int half) {
    return 16 * warp_in_group() + thread_in_group() % kWarpSize / 4 + 8 * half;
  }
  static FLA_DEVICE Accumulator own_block(const TokenTile<T>& tile, int c) {
    return to_accumulator(get_block(tile, warp_in_group(), c));
  }
  static FLA_DEVICE float norm(const float* norms, int half) {
    return kNeedsScaling<T> ? 1.0F : norms[token(half)];
  }
  FLA_DEVICE Accumulator minus_power() const { return by_row(-beta_[0].power(), -beta_[1].power()); }

  // Sums the shares of a row's four lanes, for both of their rows at once.
  FLA_DEVICE void put_share(TokenSums::Shares& shares, float upper, float lower) const {
    const int lane = lane_index(), half = lane % 2;
    float sum = (half == 0 ? upper : lower) + shuffle_xor(half == 0 ? lower : upper, 1);
    sum += shuffle_xor(sum, 2);
    if (lane % 4 < 2) shares[consumer_][token(half)] = sum;
  }

  // With y = r x the normalized row, dx = r (dy - (dy . y) y). In bf16 the gradient is r dy so far, and the
  // tile holds x; in fp16 they are dy and y.
  FLA_DEVICE void apply_norm(Fragment& gradient, const TokenTile<T>& tile, const TokenSums::Shares& along,
                             const float* norms) const {
    const float r[] = {norms[token(0)], norms[token(1)]};
    if (!p_.pulls_through_norms) {
      if constexpr (!kNeedsScaling<T>) scale_rows(gradient, {fast_reciprocal(r[0]), fast_reciprocal(r[1])});
      return;
    }
    Accumulator minus_dots = by_row(-TokenSums::total(along, token(0)), -TokenSums::total(along, token(1)));
    if constexpr (!kNeedsScaling<T>) minus_dots = minus_dots * by_row(r[0], r[1]) * by_row(r[0], r[1]);
#pragma unroll
    for (int c = 0; c < kSide; ++c) add_product(gradient[c], own_block(tile, c), minus_dots);
    if constexpr (kNeedsScaling<T>) scale_rows(gradient, r);
  }

  const Problem& p_;
  int consumer_;
  Fragment r_ = {}, e_ = {};
  Accumulator p_half_[kHalfSide] = {}, n_half_[kHalfSide] = {};
  float diagonal_[2] = {}, written_[2] = {}, dbeta_[2] = {};
  SplitBeta beta_[2];
  float carried_ = 0.0F;       // the lane's share of the sum of M dM
  float scale_factor_ = 1.0F;  // of the weights, and of the sums once they are weighed
};

}  // namespace fla_verify::gpu::chunked
