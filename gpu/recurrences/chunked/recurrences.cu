// Each recurrence as a Problem (see problem.cuh), and as a sequence of launches over one workspace.
//
//                  forward                               backward
//   Oja            addresses, scan and along y           probes, reverse scan, gradients and along x
//   channel gates  both factors, scan and along x        reverse scan, gradients and along y
//   head gates     token factors, scan and along x       reverse scan, gradients and along y
//
// l2 norms, raw gates and beta's sigmoid are inside those kernels. A last pass sums dq and dk over a group of
// heads under channel gates, and takes them through their norms where the gradient kernel cannot.
#include "gpu/recurrences/chunked/recurrences.h"

#include <utility>

#include "gpu/recurrences/arguments.h"
#include "gpu/recurrences/chunked/fused_token_gradients.cuh"
#include "gpu/recurrences/chunked/stages.cuh"
#include "gpu/recurrences/preprocess/activations.cuh"
#include "gpu/recurrences/preprocess/inputs.cuh"

namespace fla_verify::gpu {
namespace {

using namespace chunked;

static_assert(kChunk == kChunkTokens);

bool is_oja(const RecurrenceArgs& args) { return args.op == Recurrence::kGatedOjaRule; }

// A tensor like another but for its heads and type, whose rows start on 16-byte boundaries.
Output take_tensor(Arena& arena, const Input& like, int64_t heads, DType dtype) {
  const int64_t batch = like.shape[0], tokens = like.shape[1];
  const int64_t pitch = round_up(like.shape[3], 8);
  void* data = arena.take<char>(batch * tokens * heads * pitch * element_bytes(dtype));
  Output tensor = dense(data, dtype, {batch, tokens, heads, pitch});
  tensor.shape[3] = like.shape[3];
  return tensor;
}

Trace take_trace(Arena& arena, const Problem& p) {
  return {arena.take<Square>(p.records() * p.y_tiles),
          arena.take<Square>(p.records() * p.x_tiles * p.y_tiles),
          p.is_bf16() ? nullptr : arena.take<TraceScaling>(p.records() * p.y_tiles * kSide)};
}

void take_x_weights(Arena& arena, Problem& p) {
  p.x_weights = arena.take<Triangle>(p.records());
  if (!p.is_bf16()) p.x_weight_scale_factors = arena.take<float>(p.records());
}

// A state, or its cotangent, as the memory.
GlobalTensor as_memory(const RecurrenceArgs& args, Input state) {
  if (!is_oja(args)) {
    std::swap(state.shape[2], state.shape[3]);
    std::swap(state.strides[2], state.strides[3]);
  }
  return state;
}

// The forward's problem, laid out in its workspace.
struct Forward {
  RecurrenceInputs in;
  Problem problem{};
  OpenEnds ends;
  bool by_token;

  Forward(Arena& arena, const RecurrenceArgs& args) : in(args), by_token(!is_oja(args) && in.g.columns <= 1) {
    bind(args);
    lay_out(arena, args);
  }

  void bind(const RecurrenceArgs& args) {
    Problem& p = problem;
    const Grouped q{in.q, in.group, in.normalize_q}, k{in.k, in.group, in.normalize_k};
    const Grouped v{in.v};
    p.x = is_oja(args) ? v : k;
    p.y = is_oja(args) ? k : v;
    (is_oja(args) ? p.b : p.a) = q;
    (is_oja(args) ? p.along_y : p.along_x) = args.o;
    p.gates = in.g;
    p.beta = in.beta;
    p.first = as_memory(args, args.initial_state);
    if (stores_final_state(args)) p.last = as_memory(args, args.final_state);
    p.checkpoints = in.checkpoints;
    p.at_intervals = as_memory(args, args.checkpoints);
    p.near_offsets = as_memory(args, args.checkpoint_state);

    p.sequences = in.sequences;
    p.slots = in.slots;
    p.heads = in.heads;
    p.x_tiles = ceil_div(p.x.tensor.columns, kChunk);
    p.y_tiles = ceil_div(p.y.tensor.columns, kChunk);
    p.y_blocks = ceil_div(p.y.tensor.columns, 16);
    p.corrects = args.op != Recurrence::kSimpleGla && args.op != Recurrence::kGla;
    p.forward_only = args.forward_only;
    p.scale = in.scale;
    p.beta_rule = in.beta_rule;
    p.gate_rule = in.gate_rule;
  }

  void lay_out(Arena& arena, const RecurrenceArgs& args) {
    Problem& p = problem;
    ends = take_open_ends(arena, p, args.unfinished_sequences);
    if (!args.batch_invariant) p.segments = plan_segments(arena, p, ends, is_oja(args) && can_fuse(p));
    if (p.corrects) p.solvers = arena.take<Solver>(p.records());
    if (by_token) p.token_factors = arena.take<TokenFactors>(p.records());
    if (by_token && !args.forward_only) {
      p.token_gates = arena.take<TokenGates>(p.records());
      p.token_slopes = arena.take<TokenSlopes>(p.records());
    }
    if (!by_token) p.addresses = arena.take<Addresses>(p.records() * p.x_tiles);
    if (!by_token && !is_oja(args)) p.decayed = arena.take<Square>(p.records() * p.x_tiles);
    if (!is_oja(args)) take_x_weights(arena, p);
    take_schedule(arena, p);
    if (!is_oja(args) && args.forward_only) return;
    p.forward = take_trace(arena, p);
    if (in.normalize_q || in.normalize_k) p.norms = arena.take<Norms>(p.records());
  }
};

// The backward's problem: the forward's, with the other probe and reading, and more scratch memory.
struct Backward {
  Output dq, dk;       // what a last pass turns into the caller's gradient; absent if none is needed
  ChunkSpans spans{};  // of gate_partials
  Problem problem;
  OpenEnds ends;
  int* progress = nullptr;  // of the fused reverse scan

  Backward(Arena& arena, const RecurrenceArgs& args, const RecurrenceGradients& d, const Forward& forward)
      : problem(forward.problem) {
    Problem& p = problem;
    const bool summed = forward.by_token || forward.in.group == 1;
    p.pulls_through_norms = (args.use_q_l2norm || args.use_k_l2norm) &&
                            forward.in.k.columns <= kPulledTiles * kChunk &&
                            (forward.by_token || (summed && p.is_bf16()));
    const auto before_last_pass = [&](const Input& x, bool normalized, const Output& dx) {
      if (summed && (!normalized || p.pulls_through_norms)) return Output{};
      const int64_t heads = summed ? x.shape[2] : p.heads;
      if (!p.is_bf16()) return take_tensor(arena, x, heads, DType::kFp32);  // see epilogue.cuh
      return summed ? dx : take_tensor(arena, x, heads, x.dtype);
    };
    dq = before_last_pass(args.q, args.use_q_l2norm, d.dq);
    dk = before_last_pass(args.k, args.use_k_l2norm, d.dk);
    if (args.A_log) {
      spans = {p.sequences, kChunk, forward.by_token ? 2 : 1};
      p.gate_partials = arena.take<float2>(spans.count() * p.heads * p.gates.columns);
    }
    ends = take_open_ends(arena, p, args.resumed_sequences);
    if (!args.batch_invariant) p.segments = plan_segments(arena, p, ends);
    p.reverse = take_trace(arena, p);
    if (forward.by_token) {
      take_schedule(arena, p);
      progress = arena.take<int>(progress_counters(p));
    }
    if (forward.by_token && p.x_tiles > 2) p.token_partials = arena.take<TokenSlopes>(p.records());
    if (is_oja(args)) {
      take_x_weights(arena, p);
      p.decayed = arena.take<Square>(p.records() * p.x_tiles);
    }

    (is_oja(args) ? p.a : p.b) = {d.d_o};
    p.along_x = p.along_y = {};
    (is_oja(args) ? p.along_x : p.along_y) = dq ? dq : d.dq;
    (is_oja(args) ? p.dy : p.dx) = dk ? dk : d.dk;
    (is_oja(args) ? p.dx : p.dy) = d.dv;
    p.dgates = d.dg;
    p.dbeta = d.dbeta;
    p.first = as_memory(args, d.dfinal_state);
    p.last = as_memory(args, d.dinitial_state);
  }
};

// A scan's, with one stage. The other kernels need at most kLeastSharedBytes, or are optional.
template <int kTiles = kMaxHeadSize / kChunk>
size_t least_shared_bytes(const Forward& forward, bool with_probes) {
  if constexpr (kTiles > 1) {
    if (forward.problem.x_tiles < kTiles) return least_shared_bytes<kTiles - 1>(forward, with_probes);
  }
  return kTileAlignment + (forward.by_token ? stage_bytes<TokenStage<Bf16, kTiles>>(with_probes)
                                            : stage_bytes<ChannelStage<Bf16, kTiles>>(with_probes));
}

// Oja's fused kernel sums in another order than the two apart.
bool may_fuse_reading(const RecurrenceArgs& args) { return is_oja(args) && !args.batch_invariant; }

// The kernel that may take the place of the factors and the scan, if there is one.
ScanWithFactors scan_with_factors(const RecurrenceArgs& args, const Forward& forward) {
  if (!forward.problem.is_bf16() || args.unfinished_sequences) return {};
  if (forward.by_token) return fused_token_scan(forward.problem);
  if (!is_oja(args)) return fused_channel_scan();
  return may_fuse_reading(args) && !args.resumed_sequences ? fused_oja_scan() : ScanWithFactors{};
}

// These two launch all that comes before the scan's start is needed.
void prepare_scan(const RecurrenceArgs& args, const Forward& forward, Stream stream) {
  const Problem& p = forward.problem;
  (is_oja(args) ? factor_addresses : forward.by_token ? factor_by_token : factor_by_channel)(p, stream);
  summarize_forward(p, forward.ends, stream);
}

void prepare_reverse_scan(const RecurrenceArgs& args, const Backward& backward, Stream stream) {
  if (is_oja(args)) factor_probes(backward.problem, stream);
  summarize_reverse(backward.problem, backward.ends, stream);
}

// These two launch the reverse scan and the gradients.
void backward_by_token(const RecurrenceArgs& args, Backward& backward, Stream stream) {
  Problem& p = backward.problem;
  if (!args.resumed_sequences) prepare_reverse_scan(args, backward, stream);
  chain_segments(p, stream);
  plan_schedule(p, reverse_fusion_rule(p), stream);
  if (!p.fusion.certain) {
    scan_reverse(p, stream);
    unify_scaling(p, p.reverse, stream);
    find_gradients_by_token(p, args.batch_invariant && can_fuse_reverse(p), stream);
  }
  if (p.fusion.possible()) scan_and_find_gradients(p, backward.progress, stream);
}

void backward_by_channel(const RecurrenceArgs& args, const Forward& forward, Backward& backward,
                         Stream stream) {
  Problem& p = backward.problem;
  if (is_oja(args)) plan_fusion(p, scan_with_factors(args, forward).rule);
  if (!p.fusion.certain) {
    if (!args.resumed_sequences) prepare_reverse_scan(args, backward, stream);
    chain_segments(p, stream);
    scan_reverse(p, stream);
  }
  if (p.fusion.possible()) factor_probes_and_scan_reverse(p, stream);
  unify_scaling(p, p.reverse, stream);
  find_gradients(p, stream);
}

}  // namespace

RecurrencePlan plan_chunked(const RecurrenceArgs& args) {
  Arena saved, scratch;
  const Forward forward(saved, args);
  const Backward backward(scratch, args, {}, forward);
  Checker(traits_of(args.op).name)
      .fits_device(least_shared_bytes(forward, !is_oja(args) || !args.forward_only),
                   "use a head size of at most 128.");
  return {.kernel = RecurrenceKernel::kChunk,
          .forward_workspace_bytes = saved.bytes(),
          .saved_bytes = args.forward_only ? 0 : saved.bytes(),
          .backward_workspace_bytes = args.forward_only ? 0 : scratch.bytes()};
}

void chunked_forward(const RecurrenceArgs& args, const Workspace& workspace, Stream stream) {
  Arena arena(workspace);
  Forward forward(arena, args);
  Problem& p = forward.problem;
  const ScanWithFactors fused = scan_with_factors(args, forward);
  plan_schedule(p, fused.rule, stream);
  if (!p.fusion.certain) {
    if (!args.unfinished_sequences) prepare_scan(args, forward, stream);
    chain_segments(p, stream);
    may_fuse_reading(args) ? scan_and_read_along_y(p, stream) : scan_forward(p, stream);
  }
  if (p.fusion.possible()) {
    p.segments = {};
    fused.launch(p, stream);
  }
  if (!may_fuse_reading(args)) {
    unify_scaling(p, p.forward, stream);
    if (is_oja(args)) read_along_y(p, stream);
  }
  zero_unowned_tokens(p.sequences, {args.o}, stream);
}

void chunked_backward(const RecurrenceArgs& args, const RecurrenceGradients& d, const Workspace& saved,
                      const Workspace& workspace, Stream stream) {
  Arena kept(saved), arena(workspace);
  const Forward forward(kept, args);
  Backward backward(arena, args, d, forward);
  const Problem& p = backward.problem;
  forward.by_token ? backward_by_token(args, backward, stream)
                   : backward_by_channel(args, forward, backward, stream);

  if (backward.dq) key_gradient(args.q, args.use_q_l2norm, backward.dq, d.dq, stream);
  if (backward.dk) key_gradient(args.k, args.use_k_l2norm, backward.dk, d.dk, stream);
  if (args.A_log)
    sum_gate_partials(p.gate_partials, backward.spans, p.gates.columns, d.dA_log, d.ddt_bias, stream);
  zero_unowned_tokens(p.sequences, {d.dq, d.dk, d.dv, d.dg, d.dbeta}, stream);
}

void chunked_summaries(const RecurrenceArgs& args, const Output& summaries, const Workspace& workspace,
                       Stream stream) {
  Arena arena(workspace);
  const Forward forward(arena, args);
  prepare_scan(args, forward, stream);
  join_segments(forward.problem, forward.ends, summaries, stream);
}

void chunked_backward_summaries(const RecurrenceArgs& args, const RecurrenceGradients& d,
                                const Output& summaries, const Workspace& saved, const Workspace& workspace,
                                Stream stream) {
  Arena kept(saved), arena(workspace);
  const Backward backward(arena, args, d, Forward(kept, args));
  prepare_reverse_scan(args, backward, stream);
  join_segments(backward.problem, backward.ends, summaries, stream);
}

}  // namespace fla_verify::gpu
