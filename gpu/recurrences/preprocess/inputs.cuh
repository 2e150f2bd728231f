// A recurrence's inputs as its kernels see them.
#pragma once

#include <cmath>

#include "gpu/recurrences/arguments.h"
#include "gpu/recurrences/preprocess/slots.cuh"
#include "gpu/recurrences/preprocess/tokens.cuh"

namespace fla_verify::gpu {

struct RecurrenceInputs {
  GlobalTensor q, k, v, g, beta, initial_state;
  Sequences sequences;
  StateSlots slots;
  Checkpoints checkpoints;
  GateRule gate_rule;
  BetaRule beta_rule;
  int heads;  // HV
  int group;  // value heads for each key head
  float scale;
  bool normalize_q, normalize_k, beta_per_channel;

  explicit RecurrenceInputs(const RecurrenceArgs& args)
      : q(args.q),
        k(args.k),
        v(args.v),
        g(args.g),
        beta(args.beta),
        initial_state(args.initial_state),
        sequences(args.cu_seqlens, args.q.shape[0], args.q.shape[1]),
        slots{args.state_indices,
              args.num_accepted_tokens,
              args.has_initial_state,
              args.final_state_indices,
              static_cast<int>(args.initial_state.shape[0]),
              args.num_accepted_tokens ? static_cast<int>(args.state_indices.shape[1]) : 0},
        checkpoints{args.checkpoint_offsets, args.checkpoints ? args.checkpoint_interval : 0,
                    static_cast<int>(args.checkpoints.shape[0]), args.checkpoints_before},
        gate_rule{args.A_log, args.dt_bias, args.dt_bias ? g.columns : 0, args.lower_bound.has_value(),
                  args.lower_bound.value_or(0.0F)},
        beta_rule{beta.present(), args.beta_is_logit, args.allow_neg_eigval ? 2.0F : 1.0F},
        heads(v.rows),
        group(v.rows / q.rows),
        scale(args.scale.value_or(static_cast<float>(1.0 / std::sqrt(q.columns)))),
        normalize_q(args.use_q_l2norm),
        normalize_k(args.use_k_l2norm),
        beta_per_channel(args.beta.rank == 4) {}
};

}  // namespace fla_verify::gpu
