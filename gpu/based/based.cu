// Checks a Based call, lays out its workspace and launches its kernels.
#include "gpu/based/based.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "gpu/based/splits.cuh"
#include "gpu/core/check.h"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu {
namespace {

using namespace based_attention;

constexpr int kMaxValueSize = 256;

// Of the workspace, for all passes of one direction.
struct Layout {
  Sweep sweep;
  Spans spans;
  Splits splits;
  DType dtype;
  bool may_fuse;

  bool fuses(Pass pass) const { return may_fuse && can_fuse(dtype, pass, sweep); }
};

// With fp16, the fused kernels' results may have to be made again without them: see range.cuh.
struct Layouts {
  Layout first;
  std::optional<Layout> again;
  size_t bytes;
};

// The cut that takes the fewest steps of one chunk. A cut inside a sequence costs a first launch that sums
// the totals, and each split then reads those before it.
Splits plan_splits(const Sweep& sweep, Arena& arena) {
  constexpr double kStart = 6, kTotalsStep = 0.35, kReadStep = 0.5;
  const Sequences& sequences = sweep.sequences;
  const int columns = sweep.heads * sweep.group * sweep.tiles, processors = device_limits().multiprocessors;
  const int positions = count_positions(sequences), longest = ceil_div(sequences.tokens, kChunk);
  if (positions == 0 || columns == 0 || longest == 0) return {};
  const auto cuts = [&](int length) {
    return length < positions && (sequences.packed() || length % longest != 0);
  };
  const auto steps = [&](int length) {
    const auto waves =
        static_cast<double>(ceil_div(int64_t{ceil_div(positions, length)} * columns, processors));
    return waves * (kStart + length +
                    (cuts(length) ? kStart + kTotalsStep * length + kReadStep * longest / length : 0));
  };
  int best = positions;
  for (int count = 2; count <= std::min(positions, 4 * processors / columns); ++count) {
    const int length = ceil_div(positions, count);
    for (const int candidate : {round_up(length, longest), length}) {
      if (steps(candidate) < steps(best)) best = candidate;
    }
  }
  const int count = ceil_div(positions, best);
  if (!cuts(best)) return {columns, count, 1, positions, static_cast<uint64_t>(best) << 32};
  // Among many sequences most totals are short, which leaves multiprocessors free to halve the long ones.
  const bool halved =
      sequences.packed() && sequences.count >= 2 * count && kTotalsStep * best / 2 > kReadStep * count;
  const int subsplits = halved ? 2 : 1;
  Splits splits{columns, count, subsplits, positions,
                ceil_div(static_cast<uint64_t>(positions) << 32, count * subsplits)};
  splits.totals = arena.take<StoredState>(splits.total_count());
  return splits;
}

// Spans are as long as leaves every multiprocessor one. Splitting costs a second launch, and each span reads
// the totals of all before it, so a sequence is split only into three or more, and never very finely.
int span_segments(const Sweep& sweep, int64_t batch, int segment) {
  const int64_t per_row = std::max(1, ceil_div(sweep.sequences.tokens, segment));
  const int64_t share =
      ceil_div(per_row * batch * sweep.heads * sweep.tiles, device_limits().multiprocessors);
  const int64_t span =
      std::max(share, static_cast<int64_t>(std::ceil(std::sqrt(static_cast<double>(per_row) / 4))));
  return static_cast<int>(2 * span + 1 >= per_row ? per_row : span);
}

Layout lay_out(const BasedArgs& args, bool backward, bool may_fuse, Arena& arena) {
  const int64_t batch = args.q.shape[0], tokens = args.q.shape[1];
  Sweep sweep{
      .sequences = {args.cu_seqlens, batch, tokens},
      .other = args.k,
      .other_values = args.v,
      .heads = static_cast<int>(args.k.shape[2]),
      .group = static_cast<int>(args.q.shape[2] / args.k.shape[2]),
      .tiles = static_cast<int>(ceil_div(args.v.shape[3], kTileWidth)),
      .scale = args.scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(args.q.shape[3]))))};
  const auto boundaries = [&](int64_t spacing) {
    return tokens > spacing ? batch * tokens / spacing * sweep.heads * sweep.tiles : 0;
  };
  const auto fuses = [&](Pass pass) { return may_fuse && can_fuse(args.q.dtype, pass, sweep); };
  Spans spans{};
  Splits splits = fuses(Pass::kOutput) ? plan_splits(sweep, arena) : Splits{};
  with_type(args.q.dtype, [&]<class T>(T) {
    if (fuses(backward ? Pass::kKeyGradients : Pass::kOutput)) return;
    sweep.states = arena.take<State<kPiecesOf<T>>>(boundaries(kSegmentOf<T>));
    spans.segments = span_segments(sweep, batch, kSegmentOf<T>);
    const int64_t totals = boundaries(int64_t{spans.segments} * kSegmentOf<T>);
    if (totals > 0) spans.totals = arena.take<float>(totals * Spans::kFloats);
  });
  if (backward) {
    const bool by_tile = sweep.tiles > 1 && fuses(Pass::kKeyGradients);
    const int64_t rows = batch * tokens * args.q.shape[2] * (by_tile ? sweep.tiles : 1);
    sweep.weights = arena.take<Weights>(rows);
    if (by_tile) splits.parts = arena.take<float>(rows * kChannels);
  }
  return {sweep, spans, splits, args.q.dtype, may_fuse};
}

Layouts lay_out(const BasedArgs& args, bool backward, const Workspace& workspace) {
  Arena arena(workspace);
  Layouts layouts{lay_out(args, backward, true, arena)};
  if (args.q.dtype == DType::kFp16 && layouts.first.fuses(backward ? Pass::kQueryGradient : Pass::kOutput)) {
    Layout again = lay_out(args, backward, false, arena);
    again.sweep.peaks = arena.take<Peaks>(1);
    layouts.again = again;
  }
  layouts.bytes = arena.bytes();
  return layouts;
}

// `summed` says that the layout already holds this direction's states or totals.
void run_pass(Pass pass, const Layout& layout, const Own& own, bool summed, Stream stream) {
  const bool reverse = pass == Pass::kKeyGradients;
  if (layout.fuses(pass)) {
    if (!summed) launch_totals(layout.dtype, reverse, layout.sweep, layout.splits, stream);
    launch_fused(layout.dtype, pass, layout.sweep, layout.splits, own, stream);
  } else {
    if (!summed) launch_states(layout.dtype, layout.sweep, layout.spans, reverse, stream);
    launch_segments(layout.dtype, pass, layout.sweep, own, stream);
  }
}

// `saved` is the forward's layout, if its memory was kept.
void run_backward(const BasedArgs& args, const BasedGradients& gradients, Layout layout,
                  const std::optional<Layout>& saved, Stream stream) {
  const bool summed = saved && layout.fuses(Pass::kOutput) == layout.fuses(Pass::kQueryGradient);
  Layout forward = summed ? *saved : layout;
  forward.sweep.weights = layout.sweep.weights;
  forward.splits.parts = layout.splits.parts;
  run_pass(Pass::kQueryGradient, forward,
           {args.q, gradients.d_o, args.o, args.z, gradients.dz, gradients.dq, args.use_norm}, summed,
           stream);

  layout.sweep.other = args.q;
  layout.sweep.other_values = gradients.d_o;
  run_pass(Pass::kKeyGradients, layout,
           {.x = args.k, .values = args.v, .o = gradients.dv, .dx = gradients.dk}, false, stream);
}

}  // namespace

void check(const BasedArgs& args) {
  const Checker check("based");
  check.input("q", args.q, {{"B"}, {"T"}, {"HQ"}, {"K"}}, kFloatTypes);
  const Axis batch{"B", args.q.shape[0]}, tokens{"T", args.q.shape[1]};
  const Axis query_heads{"HQ", args.q.shape[2]}, key_size{"K", args.q.shape[3]};
  check.input("k", args.k, {batch, tokens, {"H"}, key_size}, {args.q.dtype});
  const Axis heads{"H", args.k.shape[2]};
  check.head_groups(query_heads, heads);
  check.input("v", args.v, {batch, tokens, heads, {"V"}}, {args.q.dtype});
  const Axis value_size{"V", args.v.shape[3]};
  check.output("o", args.o, {batch, tokens, query_heads, value_size}, {args.q.dtype});
  check.optional_output("z", args.z, {batch, tokens, query_heads}, {DType::kFp32});
  check.sequences(args.cu_seqlens, batch.size, tokens.size);
  check.head_size(key_size, kChannels);
  check.head_size(value_size, kMaxValueSize);
  check.fits_device();
}

void check(const BasedArgs& args, const BasedGradients& gradients) {
  check(args);
  const Checker check("based");
  const Axis batch{"B", args.q.shape[0]}, tokens{"T", args.q.shape[1]};
  const Axis query_heads{"HQ", args.q.shape[2]}, key_size{"K", args.q.shape[3]};
  const Axis heads{"H", args.v.shape[2]}, value_size{"V", args.v.shape[3]};
  if (args.use_norm) check.input("z", args.z, {batch, tokens, query_heads}, {DType::kFp32});
  check.optional_input("do", gradients.d_o, {batch, tokens, query_heads, value_size}, {args.q.dtype});
  check.optional_input("dz", gradients.dz, {batch, tokens, query_heads}, {DType::kFp32});
  check.output("dq", gradients.dq, {batch, tokens, query_heads, key_size}, {args.q.dtype});
  check.output("dk", gradients.dk, {batch, tokens, heads, key_size}, {args.q.dtype});
  check.output("dv", gradients.dv, {batch, tokens, heads, value_size}, {args.q.dtype});
}

size_t workspace_bytes(const BasedArgs& args) {
  check(args);
  return lay_out(args, false, {}).bytes;
}

size_t backward_workspace_bytes(const BasedArgs& args) {
  check(args);
  return lay_out(args, true, {}).bytes;
}

void based(const BasedArgs& args, const Workspace& workspace, Stream stream) {
  Checker("based").workspace("the workspace", workspace, workspace_bytes(args));
  const auto [layout, again, bytes] = lay_out(args, false, workspace);
  const Own own{.x = args.q, .o = args.o, .z = args.z, .use_norm = args.use_norm};
  if (again) launch_peaks(args.q, args.k, layout.sweep.sequences, again->sweep.peaks, stream);
  run_pass(Pass::kOutput, layout, own, false, stream);
  if (again) run_pass(Pass::kOutput, *again, own, false, stream);
  if (layout.splits.count == 0)  // else the fused kernel does it
    zero_unowned_tokens(layout.sweep.sequences, {args.o, args.z}, stream);
}

void based_backward(const BasedArgs& args, const BasedGradients& gradients, const Workspace& saved,
                    const Workspace& workspace, Stream stream) {
  check(args, gradients);
  Checker("based").workspace("the workspace", workspace, backward_workspace_bytes(args));
  if (saved.data != nullptr) Checker("based").workspace("saved", saved, workspace_bytes(args));
  const auto [layout, again, bytes] = lay_out(args, true, workspace);
  if (again) launch_peaks(args.q, args.k, layout.sweep.sequences, again->sweep.peaks, stream);
  run_backward(args, gradients, layout,
               saved.data != nullptr ? std::optional(lay_out(args, false, saved).first) : std::nullopt,
               stream);
  if (again) run_backward(args, gradients, *again, std::nullopt, stream);
  zero_unowned_tokens(layout.sweep.sequences, {gradients.dq, gradients.dk, gradients.dv}, stream);
}

}  // namespace fla_verify::gpu
