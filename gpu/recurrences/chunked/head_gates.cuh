// A chunk of one head that has one gate for each token: its decays and beta from what the caller gave.
#pragma once

#include "gpu/recurrences/chunked/problem.cuh"

namespace fla_verify::gpu::chunked {

// Below this a decay is zero in fp32, and so is its gate's gradient; the sums would give their rounding
// noise.
inline constexpr float kDeadGate = -87.0F;

// What a warp loads for a HeadGates, all at once: either its gates, or its beta.
struct HeadInputs {
  StoredPair given;
  StoredNumber A_log, dt_bias;

  static FLA_DEVICE HeadInputs load(const GlobalMatrix& by_token, const GateRule& rule, int head) {
    return {
        StoredPair(by_token),
        {rule.A_log.state(head, 0).data, rule.A_log.dtype, by_token.rows > 0 && rule.raw()},
        {rule.dt_bias.state(head, 0).data, rule.dt_bias.dtype, by_token.rows > 0 && rule.dt_bias.present()}};
  }
};

// What follows from a head's gates and beta alone. One warp puts each, and writes out what a backward needs.
struct HeadGates {
  TokenGates kept;
  float to_block_end[kChunk];  // the decay from a token to the last of its 16

  FLA_DEVICE void put_beta(const StoredPair& given, const Problem& p, int64_t record) {
    const BetaRule& rule = p.beta_rule;
    const float x[] = {given.get(0, p.beta.dtype), given.get(1, p.beta.dtype)};
    const float2 beta{activate_beta(rule, x[0]), activate_beta(rule, x[1])};
    as_vector<float2>(kept.beta + 2 * lane_index()) = beta;
    if (p.forward_only) return;
    as_vector<float2>(p.token_gates[record].beta + 2 * lane_index()) = beta;
    as_vector<float2>(p.token_slopes[record].of[TokenSlopes::kBeta] + 2 * lane_index()) = {
        beta_slope(rule, x[0]), beta_slope(rule, x[1])};
  }

  FLA_DEVICE void put_gates(const HeadInputs& in, const Problem& p, int64_t record, int length) {
    const GateRule& rule = p.gate_rule;
    const RawGate raw = RawGate::of(rule, in.A_log);
    const int token = 2 * lane_index();
    const float bias = in.dt_bias.get(rule.dt_bias.dtype);
    const float x[] = {in.given.get(0, p.gates.dtype) + bias, in.given.get(1, p.gates.dtype) + bias};
    float g[] = {x[0], x[1]};
    if (rule.raw()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) g[i] = token + i < length ? raw.log_decay(x[i], rule.bounded) : 0.0F;
    }
    kept.gates.fill(g[0], g[1]);
    sync_warp();
    as_vector<float2>(to_block_end + token) = {kept.gates.decay(token | 15, token),
                                               kept.gates.decay(token | 15, token + 1)};
    if (p.forward_only) return;
    as_vector<float4>(p.token_gates[record].gates.sums + token) = as_vector<float4>(kept.gates.sums + token);
    float2 slopes[] = {{1.0F, 0.0F}, {1.0F, 0.0F}};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (rule.raw()) slopes[i] = raw.slopes(x[i], rule.bounded);
      if (token + i >= length || g[i] < kDeadGate) slopes[i] = {0.0F, 0.0F};
    }
    as_vector<float2>(p.token_slopes[record].of[TokenSlopes::kGate] + token) = {slopes[0].x, slopes[1].x};
    as_vector<float2>(p.token_slopes[record].of[TokenSlopes::kLogRate] + token) = {slopes[0].y, slopes[1].y};
  }

  // By the first 64 threads, once all of the above can be seen.
  FLA_DEVICE void put_factors(TokenFactors& factors, const Norms& norms, const Problem& p,
                              int64_t record) const {
    const int token = thread_index();
    if (token >= kChunk) return;
    const float from_start = kept.gates.decay_through(token), key = norms.keys[token],
                query = norms.queries[token];
    factors.of[TokenFactors::kRead][token] = from_start * key;
    factors.of[TokenFactors::kWrite][token] = kept.gates.decay(kChunk - 1, token) * key;
    factors.of[TokenFactors::kProbe][token] = from_start * query;
    if (token == kChunk - 1) factors.decay = from_start;
    if (p.norms == nullptr) return;
    p.norms[record].keys[token] = key;
    p.norms[record].queries[token] = query;
  }
};

}  // namespace fla_verify::gpu::chunked
