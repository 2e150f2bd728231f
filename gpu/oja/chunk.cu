// The chunked Oja rule, as a sequence of launches over one workspace.
//
//   forward    factors -> scan -> output
//   backward   cotangent factors -> dq -> reverse scan -> the other gradients
//
// l2 norms, raw gates and the sums over a group of heads are passes of their own, before and after.
#include "gpu/oja/chunk.cuh"

#include "gpu/oja/kernels.h"
#include "gpu/recurrences/inputs.cuh"
#include "gpu/recurrent/activations.cuh"

namespace fla_verify::gpu {
namespace {

using namespace chunked;

// A tensor of `like`'s shape with this many heads, whose rows start on 16-byte boundaries.
Output take_tensor(Arena& arena, const Input& like, int64_t heads, DType dtype) {
  const int64_t batch = like.shape[0], tokens = like.shape[1], pitch = round_up(like.shape[3], 8);
  void* data = arena.take<char>(batch * tokens * heads * pitch * element_bytes(dtype));
  Output tensor = dense(data, dtype, {batch, tokens, heads, pitch});
  tensor.shape[3] = like.shape[3];
  return tensor;
}

// What the forward leaves in its workspace.
struct Saved {
  RecurrenceInputs in;
  Geometry size;
  Factors factors;
  Trace trace;
  Output unit_q, unit_k, log_decays;  // each absent unless its option is on
  GlobalTensor q, k, gates;           // as the kernels are to read them

  Saved(Arena& arena, const RecurrenceArgs& args)
      : in(args),
        size(in.sequences, in.heads, in.v.columns, in.k.columns),
        factors(arena, size),
        trace(arena, size),
        q(in.q),
        k(in.k),
        gates(in.g) {
    if (args.use_q_l2norm) q = unit_q = take_tensor(arena, args.q, in.q.rows, args.q.dtype);
    if (args.use_k_l2norm) k = unit_k = take_tensor(arena, args.k, in.k.rows, args.k.dtype);
    if (args.A_log) gates = log_decays = take_tensor(arena, args.g, in.heads, DType::kFp32);
  }
};

struct BackwardScratch {
  Trace trace;
  Square* decayed;
  Output dq, dk, dlog_decays;  // each absent if the kernels can write the caller's gradient themselves
  float2* gate_partials = nullptr;

  BackwardScratch(Arena& arena, const RecurrenceArgs& args, const Geometry& size)
      : trace(arena, size), decayed(arena.take<Square>(size.records() * size.x_panels)) {
    const bool grouped = size.heads != args.q.shape[2];
    if (grouped || args.use_q_l2norm) dq = take_tensor(arena, args.q, size.heads, DType::kFp32);
    if (grouped || args.use_k_l2norm) dk = take_tensor(arena, args.k, size.heads, args.k.dtype);
    if (args.A_log) {
      dlog_decays = take_tensor(arena, args.g, size.heads, DType::kFp32);
      gate_partials = take_gate_partials(arena, args.g);
    }
  }
};

}  // namespace

RecurrencePlan plan_chunked_oja(const RecurrenceArgs& args) {
  Arena forward, backward;
  const Saved saved(forward, args);
  const BackwardScratch scratch(backward, args, saved.size);
  return {.kernel = RecurrenceKernel::kChunk,
          .forward_workspace_bytes = forward.bytes(),
          .saved_bytes = forward.bytes(),
          .backward_workspace_bytes = backward.bytes()};
}

void chunked_oja(const RecurrenceArgs& args, const Workspace& workspace, Stream stream) {
  Arena arena(workspace);
  const Saved s(arena, args);
  const RecurrenceInputs& in = s.in;
  if (s.unit_q) normalize_rows(args.q, s.unit_q, stream);
  if (s.unit_k) normalize_rows(args.k, s.unit_k, stream);
  if (s.log_decays) activate_gates(args.g, in.gate_rule, s.log_decays, stream);

  compute_factors({s.size, in.v, s.gates, in.beta, in.beta_rule, s.factors}, stream);
  scan_forward({s.size, s.factors, s.trace, s.k, in.group, in.initial_state, args.final_state, in.slots},
               stream);
  compute_oja_output({s.size, s.trace, s.q, in.v, s.gates, args.o, in.slots, in.group, in.scale}, stream);
  zero_unowned_tokens(in.sequences, {args.o}, stream);
}

void chunked_oja_backward(const RecurrenceArgs& args, const RecurrenceGradients& d, const Workspace& saved,
                          const Workspace& workspace, Stream stream) {
  Arena kept(saved), arena(workspace);
  const Saved s(kept, args);
  const BackwardScratch b(arena, args, s.size);
  const RecurrenceInputs& in = s.in;
  const OjaGradientParams gradients{.size = s.size,
                                    .factors = s.factors,
                                    .forward = s.trace,
                                    .reverse = b.trace,
                                    .decayed = b.decayed,
                                    .k = s.k,
                                    .v = in.v,
                                    .gates = s.gates,
                                    .beta = in.beta,
                                    .o = args.o,
                                    .d_o = d.d_o,
                                    .dq = b.dq ? b.dq : d.dq,
                                    .dk = b.dk ? b.dk : d.dk,
                                    .dv = d.dv,
                                    .dgates = b.dlog_decays ? b.dlog_decays : d.dg,
                                    .dbeta = d.dbeta,
                                    .beta_rule = in.beta_rule,
                                    .group = in.group,
                                    .scale = in.scale};

  compute_cotangent_factors({s.size, in.v, s.gates, {}, {}, s.factors, d.d_o, b.decayed, b.trace.weights},
                            stream);
  compute_oja_query_gradient(gradients, stream);
  scan_reverse({s.size, s.factors, b.trace, s.q, in.group, d.dfinal_state, d.dinitial_state, in.slots,
                b.decayed, in.scale},
               stream);
  compute_oja_other_gradients(gradients, stream);

  if (b.dq) key_gradient(args.q, args.use_q_l2norm, b.dq, d.dq, stream);
  if (b.dk) key_gradient(args.k, args.use_k_l2norm, b.dk, d.dk, stream);
  if (b.dlog_decays) {
    raw_gate_gradients(args.g, in.gate_rule, in.sequences, b.dlog_decays, {d.dg, d.dA_log, d.ddt_bias},
                       b.gate_partials, stream);
  }
  zero_unowned_tokens(in.sequences, {d.dq, d.dk, d.dv, d.dg, d.dbeta}, stream);
}

}  // namespace fla_verify::gpu
