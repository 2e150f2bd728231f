// A recurrence token by token, with the memory in registers. Bound by fp32 issue: 4 instructions for each
// element of M and token.
//
// Ownership
//   Block:  one (sequence, head) and a band of M's rows. Oja's o sums over all rows: if there are several
//           bands, each writes its share to the workspace and a second kernel adds them in order.
//   Feeder: one of the first 8 warps. For each batch of 8 tokens, feeder w stores token w of an earlier
//           batch, converts token w to fp32, and starts fetching that of the next.
//   Thread: of the other 8 warps, a few rows and 8 columns. Sums along a row go through shuffles. Oja's sums
//           down the columns go through shared memory, off the chain from one token to the next.
//
// Shared memory: two batches, so that both kinds of warp work at once. If those do not fit, they take turns
// at one.
//
// Rounding: all arithmetic is fp32.
#include "gpu/core/check.h"
#include "gpu/core/runtime.h"
#include "gpu/device/fold.cuh"
#include "gpu/recurrences/recurrent/feed.cuh"
#include "gpu/recurrences/recurrent/kernels.h"

namespace fla_verify::gpu {
namespace {

using namespace recurrent;

template <int kRowLanes, int kThreadRows, int kFeedWidth>
struct Shape {
  static constexpr int kLanes = kRowLanes;  // that share a row
  static constexpr int kOwnRows = kThreadRows;
  static constexpr int kWidth = kFeedWidth;  // at least M's rows and its columns
  static constexpr int kColumns = kLanes * 8;
  static constexpr int kRows = kThreads / kLanes * kOwnRows;

  static FLA_DEVICE int first_row() { return (thread_index() - kThreads) / kLanes * kOwnRows; }
  // A thread's columns are two quads, so that neighbouring lanes touch neighbouring 16 bytes.
  static FLA_DEVICE int column(int own) { return own / 4 * 4 * kLanes + lane_index() % kLanes * 4 + own % 4; }
};

// Calls use(shape) with the smallest shape that serves.
template <class Use>
auto with_shape(const Steps& in, Use use) {
  if (in.columns <= 64 && in.rows <= 128) return use(Shape<8, 2, 128>{});    // 64 x 64
  if (in.columns <= 128 && in.rows <= 128) return use(Shape<16, 8, 128>{});  // 128 x 128
  return use(Shape<32, 8, 256>{});                                           // 64 x 256
}

enum { kTarget, kQuery, kWanted };

struct Params {
  Steps in;
  Wanted<kWanted> wanted;
  GlobalTensor o;
  GlobalTensor shares;  // of Oja's o, with `splits` heads for each of its heads; o itself if there is one
  int splits;
  int buffers = 1;
  int resume_step = 0;      // see resume_to_offsets
  StateSlots callers = {};  // which then says what is padding
};

template <class S, bool kReadsRows>
struct Shared {
  struct Buffer {
    Token<S::kWidth, kWanted> tokens[kBatch];
    float outputs[kBatch][kReadsRows ? 1 : kWarps][kReadsRows ? S::kRows : S::kColumns];
  };

  Staged<S::kWidth, kWanted> staged[kBatch];
  Buffer buffers[2];  // the second may be missing

  static size_t bytes(int count) { return sizeof(Shared) - (2 - count) * sizeof(Buffer); }
};

template <class S>
struct Band {
  // After a fold, each run of kCopies lanes holds the whole sum of one row.
  static constexpr int kCopies = S::kLanes / S::kOwnRows;
  using Step = Token<S::kWidth, kWanted>;

  Patch<S::kOwnRows, 4> halves[2];
  int row;

  static FLA_DEVICE int held() { return lane_index() % S::kLanes / kCopies; }
  static FLA_DEVICE Run<4> columns(const float* values, int half) {
    return run_at<4>(values + S::column(4 * half));
  }

  FLA_DEVICE float held_row_times(const Run<4>& left, const Run<4>& right) const {
    float sums[S::kOwnRows] = {};
    halves[0].add_row_sums(sums, left);
    halves[1].add_row_sums(sums, right);
    fold_lanes<S::kOwnRows, S::kLanes / 2>(sums);
    return sums[0];
  }

  FLA_DEVICE void write(const Steps& in, const Step& token) {
    const Run<4> left = columns(token.x, 0), right = columns(token.x, 1);
    halves[0].decay(columns(token.decay, 0));
    halves[1].decay(columns(token.decay, 1));
    const float correction = token.beta[row + held()] *
                             (token.wanted[kTarget][row + held()] - in.erased(held_row_times(left, right)));
    Run<S::kOwnRows> u;
#pragma unroll
    for (int r = 0; r < S::kOwnRows; ++r)
      u.x[r] = shuffle(correction, (lane_index() & -S::kLanes) + r * kCopies);
    halves[0].add(u, left);
    halves[1].add(u, right);
  }

  FLA_DEVICE void read_rows(const Step& token, float* outputs) const {
    const float o = held_row_times(columns(token.wanted[kQuery], 0), columns(token.wanted[kQuery], 1));
    if (lane_index() % kCopies == 0) outputs[S::first_row() + held()] = o;
  }

  // This warp's share.
  FLA_DEVICE void read_columns(const Step& token, float* outputs) const {
    constexpr int kKept = 8 * S::kLanes / kWarpSize;
    const auto q = run_at<S::kOwnRows>(token.wanted[kQuery] + row);
    float o[8] = {};
    halves[0].add_column_sums(o, q);
    halves[1].add_column_sums(o + 4, q);
    fold_lanes<8, kWarpSize / 2, S::kLanes>(o);
#pragma unroll
    for (int i = 0; i < kKept; i += 4) {
      float* target = outputs + S::column(lane_index() / S::kLanes * kKept + i);
      if constexpr (kKept == 2) {
        as_vector<float2>(target) = {o[0], o[1]};
      } else {
        as_vector<float4>(target) = {o[i], o[i + 1], o[i + 2], o[i + 3]};
      }
    }
  }
};

template <int kParts, int kColumns>
FLA_DEVICE void store_output(const GlobalMatrix& o, int t, const float (&parts)[kParts][kColumns]) {
  for (int column = 4 * lane_index(); column < kColumns; column += 4 * kWarpSize) {
    Quad sum{};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Run<4> quad = run_at<4>(parts[part] + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.x[i] += quad.x[i];
    }
    store_quad(o, t, column, sum);
  }
}

// All warps go through the batches together. A buffer passes from every `before` to every `after`, and back.
template <class S, bool kReadsRows, class Before, class After>
FLA_DEVICE void for_each_batch(const Params& p, int tokens, Before before, After after) {
  constexpr int kBarrier = 1;
#pragma unroll 1
  for (int first = 0; first < tokens + p.buffers * kBatch; first += kBatch) {
    auto& buffer = shared_memory<Shared<S, kReadsRows>>().buffers[first / kBatch & (p.buffers - 1)];
    before(buffer, first);
    sync_named(kBarrier, 2 * kThreads);
    after(buffer, first);
    if (p.buffers == 1) sync_named(kBarrier, 2 * kThreads);
  }
}

template <class S, bool kReadsRows>
__global__ void __launch_bounds__(2 * kThreads, S::kOwnRows > 2 ? 1 : 2)
    forward_kernel(const __grid_constant__ Params p) {
  const auto [split, head, sequence] = Place(p.in, p.splits);
  TokenRange tokens = p.in.sequences.sequence(sequence);
  if (p.resume_step > 0) {
    const int offset = p.in.checkpoints.offset(sequence, tokens.length), rest = offset % p.resume_step;
    if (offset == 0 || p.callers.of(sequence) < 0) return;
    tokens = tokens.part(offset - rest, rest);
  }
  const int64_t slot = p.in.slots.of(sequence);
  const GlobalMatrix o = kReadsRows ? p.o.tokens(tokens, head).from(0, split * S::kRows)
                                    : p.shares.tokens(tokens, head * p.splits + split);
  if (slot < 0) {
    if (!kReadsRows || split == 0) write_zeros(o);
    return;
  }
  const auto nothing = [](auto& /*buffer*/, int /*first*/) {};

  if (shuffle(warp_index(), 0) < kWarps) {
    Feed<S::kWidth, kWanted> feed(p.in, p.wanted, tokens, head, 0);
    const auto serve = [&](auto& buffer, int first) {
      if (const int done = first - p.buffers * kBatch + warp_index(); done >= 0 && done < tokens.length)
        store_output(o, done, buffer.outputs[warp_index()]);
      if (first < tokens.length) feed.bring(buffer.tokens, first + kBatch);
    };
    for_each_batch<S, kReadsRows>(p, tokens.length, serve, nothing);
    return;
  }

  Band<S> band;
  band.row = split * S::kRows + S::first_row();
#pragma unroll
  for (int half = 0; half < 2; ++half)
    band.halves[half].load(p.in.initial, p.in.slots.source(sequence, slot), head, band.row,
                           S::column(4 * half));
  for_each_batch<S, kReadsRows>(p, tokens.length, nothing, [&](auto& buffer, int first) {
    const int count = min(int{kBatch}, tokens.length - first);
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      band.write(p.in, buffer.tokens[i]);
      if constexpr (kReadsRows) {
        band.read_rows(buffer.tokens[i], buffer.outputs[i][0]);
      } else {
        band.read_columns(buffer.tokens[i], buffer.outputs[i][warp_index() - kWarps]);
      }
    }
  });
  const int own = pinned(sequence);  // so that its slot does not wait in registers
  const int64_t target = p.in.slots.target(own, p.in.slots.of(own));
#pragma unroll
  for (int half = 0; half < 2; ++half)
    band.halves[half].store(p.in.final, target, head, band.row, S::column(4 * half));
}

// A block adds the shares of one token; a warp, those of one head at a time.
__global__ void __launch_bounds__(kThreads) add_shares_kernel(const __grid_constant__ Params p) {
  const TokenRange token{block_index() / p.in.sequences.tokens, block_index() % p.in.sequences.tokens, 1};
  for (int head = warp_index(); head < p.in.heads; head += kWarps) {
    for (int column = lane_index(); column < p.o.columns; column += kWarpSize) {
      float sum = 0.0F;
      for (int split = 0; split < p.splits; ++split)
        sum += p.shares.tokens(token, head * p.splits + split).load(0, column);
      p.o.tokens(token, head).store(0, column, sum);
    }
  }
}

Params params_of(const RecurrenceArgs& args, Arena& arena) {
  const Steps in(args);
  const int splits = with_shape(in, [&](auto shape) { return ceil_div(in.rows, shape.kRows); });
  Params p{in, {{in.y, in.q}}, args.o, args.o, splits};
  if (!in.reads_rows && splits > 1) {
    const auto [batch, tokens, heads, width] = args.v.shape;
    void* data = arena.take<float>(batch * tokens * heads * splits * width);
    p.shares = dense(data, DType::kFp32, {batch, tokens, heads * splits, width});
  }
  return p;
}

template <class S, bool kReadsRows>
void launch_forward(Params p, Stream stream) {
  using Memory = Shared<S, kReadsRows>;
  p.buffers = Memory::bytes(2) <= device_limits().shared_bytes ? 2 : 1;
  const int64_t blocks = int64_t{p.in.sequences.count} * p.in.heads * p.splits;
  launch(forward_kernel<S, kReadsRows>, {blocks, 2 * kThreads, Memory::bytes(p.buffers)}, stream, p);
}

void launch_in_shape(const Params& p, Stream stream) {
  with_shape(p.in, [&]<class S>(S) {
    (p.in.reads_rows ? launch_forward<S, true> : launch_forward<S, false>)(p, stream);
  });
}

bool takes_drafts_kernel(const RecurrenceArgs& args) {
  return has_drafts(args) || args.checkpoints || args.checkpoint_state || args.batch_invariant;
}

}  // namespace

size_t recurrent_shared_bytes(const RecurrenceArgs& args, bool resumes) {
  if (!resumes && (takes_drafts_kernel(args) || is_decode(args))) return 0;
  const Steps in(args);
  return with_shape(
      in, [&]<class S>(S) { return in.reads_rows ? Shared<S, true>::bytes(1) : Shared<S, false>::bytes(1); });
}

size_t recurrent_workspace_bytes(const RecurrenceArgs& args) {
  Arena arena;
  if (!takes_drafts_kernel(args) && !is_decode(args)) params_of(args, arena);
  return arena.bytes();
}

void recurrent_forward(const RecurrenceArgs& args, const Workspace& workspace, Stream stream) {
  if (takes_drafts_kernel(args) || is_decode(args)) {
    (takes_drafts_kernel(args) ? take_drafts : decode)(args, stream);
    return;
  }
  Arena arena(workspace);
  const Params p = params_of(args, arena);
  launch_in_shape(p, stream);
  if (!p.in.reads_rows && p.splits > 1)
    launch(add_shares_kernel, {args.v.shape[0] * args.v.shape[1], kThreads}, stream, p);
  zero_unowned_tokens(p.in.sequences, {args.o}, stream);
}

void resume_to_offsets(const RecurrenceArgs& args, const Input& states, int step, Stream stream) {
  Arena none;
  Params p = params_of(args, none);
  p.o = p.shares = {};
  p.resume_step = step;
  p.callers = std::exchange(p.in.slots, {});
  p.in.initial = {states, p.in.reads_rows};
  p.in.final = {args.checkpoint_state, p.in.reads_rows};
  launch_in_shape(p, stream);
}

}  // namespace fla_verify::gpu
