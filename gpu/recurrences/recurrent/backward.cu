// Lays out the workspace of the recurrent backward, launches its sweeps (sweeps.cuh), and turns their results
// into the inputs' gradients.
#include <algorithm>

#include "gpu/core/check.h"
#include "gpu/core/runtime.h"
#include "gpu/recurrences/preprocess/activations.cuh"
#include "gpu/recurrences/recurrent/kernels.h"
#include "gpu/recurrences/recurrent/sweeps.cuh"

namespace fla_verify::gpu {
namespace {

using namespace recurrent;

struct FinishParams : Backward {
  GlobalTensor dy, dbeta;
  GlobalTensor head_dg;  // the sum of dg's columns, where a head has one gate
};

// dy = beta du, which may take du's place; dbeta; and a head's one dg. A block has one token, and a warp one
// head at a time.
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ FinishParams p) {
  const TokenRange token{block_index() / p.in.sequences.tokens, block_index() % p.in.sequences.tokens, 1};
  const BetaRule& rule = p.in.beta_rule;
  const auto slope = [&](float given) { return rule.is_logit ? rule.slope(given) : 1.0F; };
  for (int head = warp_index(); head < p.in.heads; head += kWarps) {
    const GlobalMatrix beta = p.in.beta.tokens(token, head), dbeta = p.dbeta.tokens(token, head);
    float sum = 0.0F, dg = 0.0F;
    for (int row = lane_index(); row < p.in.rows; row += kWarpSize) {
      const float given = beta.load(0, p.in.beta_per_channel ? row : 0),
                  du = p.du.tokens(token, head).load(0, row);
      const float share = du * p.errors.tokens(token, head).load(0, row);
      p.dy.tokens(token, head).store(0, row, rule(given) * du);
      if (p.in.beta_per_channel) dbeta.store(0, row, share * slope(given));
      sum += share;
    }
    for (int c = lane_index(); p.head_dg.present() && c < p.in.columns; c += kWarpSize)
      dg += p.dg.tokens(token, head).load(0, c);
    sum = warp_sum(sum);
    dg = warp_sum(dg);
    if (lane_index() != 0) continue;
    if (!p.in.beta_per_channel) dbeta.store(0, 0, sum * slope(beta.load(0)));
    p.head_dg.tokens(token, head).store(0, 0, dg);
  }
}

// Each is absent where the caller's gradient can be written directly.
struct Scratch {
  Output errors, du, checkpoints;
  Output dq, dk;       // for each value head; Oja's dk takes du's place
  Output column_dg;    // where a head has one gate
  Output dlog_decays;  // where gates are raw
  float2* gate_partials = nullptr;
};

// Rows are padded to whole 16 bytes.
Output take_floats(Arena& arena, int64_t a, int64_t b, int64_t c, int64_t width) {
  const int64_t pitch = round_up(width, 4);
  Output tensor =
      dense(static_cast<void*>(arena.take<float>(a * b * c * pitch)), DType::kFp32, {a, b, c, pitch});
  tensor.shape[3] = width;
  return tensor;
}

// Gives a head's one gate an axis of one channel.
Input with_channels(Input gates) {
  if (gates.rank == 3) gates.shape[gates.rank++] = 1;
  return gates;
}

Scratch take_scratch(Arena& arena, const RecurrenceArgs& args, const Steps& in) {
  const int64_t batch = args.v.shape[0], tokens = args.v.shape[1], keys = args.q.shape[3];
  const auto per_token = [&](int64_t width) { return take_floats(arena, batch, tokens, in.heads, width); };
  Scratch scratch{
      per_token(in.rows), per_token(in.rows),
      take_floats(arena, tokens > kSpan ? batch * tokens / kSpan : 0, in.heads, in.rows, in.columns),
      per_token(keys)};
  scratch.dk = in.reads_rows ? per_token(keys) : scratch.du;
  if (args.g && !in.gate_per_channel) scratch.column_dg = per_token(in.columns);
  if (args.A_log) {
    scratch.dlog_decays = per_token(in.gate.columns);
    scratch.gate_partials = take_gate_partials(arena, with_channels(args.g));
  }
  return scratch;
}

template <int kWidth>
void launch_sweeps(const Backward& all, const Input& d_o, const Scratch& scratch, Stream stream) {
  const Steps& in = all.in;
  const auto sweep = [&]<int kCount>(void (*kernel)(SweepParams<kCount>), const Wanted<kCount>& wanted,
                                     int splits) {
    launch(kernel,
           {int64_t{in.sequences.count} * in.heads * splits, kThreads, sizeof(FeedShared<kWidth, kCount>)},
           stream, SweepParams<kCount>{all, wanted, splits});
  };
  const Vectors cotangent{d_o}, left = in.reads_rows ? cotangent : in.q,
                                right = in.reads_rows ? in.q : cotangent;
  const Vectors errors{scratch.errors}, du{in.erases ? scratch.du : Output{}};
  const int row_splits = ceil_div(in.rows, kWarps * kWarpRows);
  sweep(errors_kernel<kWidth>, Wanted<2>{{in.reads_rows ? Vectors{} : right, in.y}}, row_splits);
  sweep(cotangents_kernel<kWidth>, Wanted<2>{{right, left}}, row_splits);
  sweep(columns_kernel<kWidth>, Wanted<4>{{right, left, errors, du}},
        ceil_div(in.columns, kWarps * ColumnSweep<kWidth>::kColumns));
}

bool is_wide(const RecurrenceArgs& args) {
  return std::max(args.q.shape[3], args.v.shape[3]) > kMaxHeadSize / 2;
}

}  // namespace

size_t recurrent_backward_shared_bytes(const RecurrenceArgs& args) {
  return is_wide(args) ? sizeof(FeedShared<kMaxHeadSize, 4>) : sizeof(FeedShared<kMaxHeadSize / 2, 4>);
}

size_t recurrent_backward_workspace_bytes(const RecurrenceArgs& args) {
  Arena arena;
  take_scratch(arena, args, Steps(args));
  return arena.bytes();
}

void recurrent_backward(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                        const Workspace& workspace, Stream stream) {
  const Steps in(args);
  Arena arena(workspace);
  const Scratch scratch = take_scratch(arena, args, in);
  const Output dlog_decays = args.A_log ? scratch.dlog_decays : gradients.dg;
  const Backward all{.in = in,
                     .dfinal = {gradients.dfinal_state, in.reads_rows},
                     .dinitial = {Input(gradients.dinitial_state), in.reads_rows},
                     .checkpoints = {Input(scratch.checkpoints), false},
                     .errors = scratch.errors,
                     .du = scratch.du,
                     .dq = scratch.dq,
                     .dx = in.reads_rows ? scratch.dk : gradients.dv,
                     .dg = scratch.column_dg ? scratch.column_dg : dlog_decays};
  (is_wide(args) ? launch_sweeps<kMaxHeadSize> : launch_sweeps<kMaxHeadSize / 2>)(all, gradients.d_o, scratch,
                                                                                  stream);

  const FinishParams finish{all, in.reads_rows ? gradients.dv : scratch.dk, gradients.dbeta,
                            scratch.column_dg ? dlog_decays : Output{}};
  launch(finish_kernel, {args.v.shape[0] * args.v.shape[1], kThreads}, stream, finish);
  key_gradient(args.q, args.use_q_l2norm, scratch.dq, gradients.dq, stream);
  key_gradient(args.k, args.use_k_l2norm, scratch.dk, gradients.dk, stream);
  if (args.A_log) {
    raw_gate_gradients(with_channels(args.g), in.gate_rule, in.sequences, dlog_decays,
                       {gradients.dg, gradients.dA_log, gradients.ddt_bias}, scratch.gate_partials, stream);
  }
  zero_unowned_tokens(in.sequences, {gradients.dq, gradients.dk, gradients.dv, gradients.dg, gradients.dbeta},
                      stream);
}

}  // namespace fla_verify::gpu
