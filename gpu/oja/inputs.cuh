// An Oja call's inputs as its kernels see them.
#pragma once

#include <cmath>

#include "gpu/oja/oja.h"
#include "gpu/recurrent/tokens.cuh"

namespace fla_verify::gpu {

struct OjaInputs {
  GlobalTensor q, k, v, gv, beta, initial_state;
  Sequences sequences;
  StateSlots slots;
  GateRule gate_rule;
  BetaRule beta_rule;
  int heads;  // HV
  int group;  // value heads for each key head
  float scale;
  bool normalize_q, normalize_k, beta_per_channel;

  explicit OjaInputs(const OjaArgs& args)
      : q(args.q),
        k(args.k),
        v(args.v),
        gv(args.gv),
        beta(args.beta),
        initial_state(args.initial_state),
        sequences(args.cu_seqlens, args.q.shape[0], args.q.shape[1]),
        slots{args.state_indices ? args.state_indices.data : nullptr, args.state_indices.strides[0],
              args.initial_state.shape[0], args.state_indices.dtype},
        gate_rule{args.A_log, args.dt_bias, args.dt_bias ? v.columns : 0, args.lower_bound.has_value(),
                  args.lower_bound.value_or(0.0F)},
        beta_rule{beta.present(), args.beta_is_logit, args.allow_neg_eigval ? 2.0F : 1.0F},
        heads(v.rows),
        group(v.rows / q.rows),
        scale(args.scale.value_or(static_cast<float>(1.0 / std::sqrt(q.columns)))),
        normalize_q(args.use_q_l2norm),
        normalize_k(args.use_k_l2norm),
        beta_per_channel(args.beta.rank == 4) {}
};

// The log decays of four channels from their raw gates, and the decays from any gates.
FLA_OUTLINED Quad raw_log_decays(const GateRule& rule, Quad gates, int head, int column) {
  const float rate = rule.rate(head);
#pragma unroll
  for (int i = 0; i < 4; ++i) gates.x[i] = rule.log_decay(gates.x[i] + rule.bias(head, column + i), rate);
  return gates;
}

FLA_DEVICE Quad decays_of(const GateRule& rule, Quad gates, int head, int column) {
  if (rule.raw()) gates = raw_log_decays(rule, gates, head, column);
#pragma unroll
  for (float& x : gates.x) x = decay_of(x);
  return gates;
}

}  // namespace fla_verify::gpu
