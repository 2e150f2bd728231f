// The backward of a recurrence, token by token. In the notation of steps.cuh, with the read's cotangent a b^T
// (q do^T for Oja, else do q^T), one token is
//
//   dM += a b^T       du = dM x       de = beta du       dD = dM - de x^T       dM = dD diag(exp g)
//
//   dy = de      dbeta = du e      dx = dM^T u - D^T de      dg = the column sums of dD * D      dq = M b or
//   M^T a
//
// GLA, which erases nothing, drops the terms with de from dD and dx.
//
// Rows of M are independent. And once e and du are known, so are its columns. Three sweeps use that:
//   1. Forward, by rows: e, Oja's dq, and a checkpoint of M every 128 tokens.
//   2. In reverse, by rows: du and the initial state's gradient. This needs no M.
//   3. In reverse, by columns: dx, dg and the others' dq. From each checkpoint it finds M before every 8
//   tokens (in
//      local memory), and from those D at every token (in registers).
// So every sum lies within one warp, each result has one writer, and no step is ever inverted.
//
// Ownership
//   Sweeps 1 and 2: a warp has 8 rows, with its lanes across the columns.
//   Sweep 3:        a warp has 4 columns (2 if K or V is above 128), with its lanes down the rows.
//
// Shared memory: up to 56 KB, or 112 KB if K or V is above 128.
//
// Rounding: all arithmetic is fp32.
#pragma once

#include "gpu/device/fold.cuh"
#include "gpu/recurrences/recurrent/feed.cuh"

namespace fla_verify::gpu::recurrent {

inline constexpr int kSpanBatches = 16;
inline constexpr int kSpan = kSpanBatches * kBatch;  // tokens between checkpoints
inline constexpr int kWarpRows = 8;

// What each sweep is fed: b, then y or a, then e and du.
enum { kRight = 0, kTarget = 1, kLeft = 1, kError = 2, kDu = 3 };

struct Backward {
  Steps in;
  Memories dfinal, dinitial, checkpoints;
  GlobalTensor errors, du;  // [B, T, HV, rows], in fp32
  GlobalTensor dq, dx, dg;  // for each value head; dq is fp32, and dg has every column

  // The memory before a multiple of kSpan tokens. Such points are at least kSpan apart, also across
  // sequences.
  FLA_DEVICE int64_t checkpoint(const TokenRange& tokens, int token) const {
    return (int64_t{tokens.batch} * in.sequences.tokens + tokens.begin + token) / kSpan - 1;
  }
};

template <int kCount>
struct SweepParams : Backward {
  Wanted<kCount> wanted;
  int splits;
};

// Sweeps 1 and 2. After a fold, each row's sum is held by four neighbouring lanes.
template <int kWidth>
struct RowSweep {
  static constexpr int kColumns = kWidth / kWarpSize;
  static constexpr int kHolders = kWarpSize / kWarpRows;

  Place place;
  TokenRange tokens;
  int row, column, held;
  Patch<kWarpRows, kColumns> patch;

  FLA_DEVICE explicit RowSweep(const SweepParams<2>& p)
      : place(p.in, p.splits),
        tokens(p.in.sequences.sequence(place.sequence)),
        row((place.split * kWarps + warp_index()) * kWarpRows),
        column(lane_index() * kColumns),
        held(row + lane_index() / kHolders) {}

  FLA_DEVICE Run<kColumns> columns(const float* values) const { return run_at<kColumns>(values + column); }

  FLA_DEVICE float held_row_times(const Run<kColumns>& vector) const {
    float sums[kWarpRows] = {};
    patch.add_row_sums(sums, vector);
    fold_lanes<kWarpRows, kWarpSize / 2>(sums);
    return sums[0];
  }

  static FLA_DEVICE Run<kWarpRows> gather(float of_held_row) {
    Run<kWarpRows> all;
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) all.x[r] = shuffle(of_held_row, r * kHolders);
    return all;
  }

  FLA_DEVICE void store_held(GlobalMatrix target, int token, float value) const {
    target.dtype = DType::kFp32;
    if (lane_index() % kHolders == 0) target.store(token, held, value);
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 256 / kWidth)
    errors_kernel(const __grid_constant__ SweepParams<2> p) {
  RowSweep<kWidth> own(p);
  const int head = own.place.head;
  Feed<kWidth, 2> feed(p.in, p.wanted, own.tokens, head, 0);
  const GlobalMatrix errors = p.errors.tokens(own.tokens, head), dq = p.dq.tokens(own.tokens, head);
  own.patch.load(p.in.initial, own.place.sequence, head, own.row, own.column);
  for (int first = 0; first < own.tokens.length; first += kBatch) {
    if (first > 0 && first % kSpan == 0)
      own.patch.store(p.checkpoints, p.checkpoint(own.tokens, first), head, own.row, own.column);
    const auto* batch = feed.take(first + kBatch);
#pragma unroll 2
    for (int i = 0; i < kBatch; ++i) {
      const auto& token = batch[i];
      const auto x = own.columns(token.x);
      own.patch.decay(own.columns(token.decay));
      const float e = token.wanted[kTarget][own.held] - p.in.erased(own.held_row_times(x));
      own.patch.add(own.gather(token.beta[own.held] * e), x);
      own.store_held(errors, first + i, e);
      if (!p.in.reads_rows)
        own.store_held(dq, first + i, p.in.q.scale * own.held_row_times(own.columns(token.wanted[kRight])));
    }
  }
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 256 / kWidth)
    cotangents_kernel(const __grid_constant__ SweepParams<2> p) {
  RowSweep<kWidth> own(p);
  const int head = own.place.head, last = round_up(own.tokens.length, kBatch) - kBatch;
  Feed<kWidth, 2> feed(p.in, p.wanted, own.tokens, head, last);
  const GlobalMatrix results = p.du.tokens(own.tokens, head);
  own.patch.load(p.dfinal, own.place.sequence, head, own.row, own.column);
  for (int first = last; first >= 0; first -= kBatch) {
    const auto* batch = feed.take(first - kBatch);
#pragma unroll 2
    for (int i = kBatch - 1; i >= 0; --i) {
      const auto& token = batch[i];
      const auto x = own.columns(token.x);
      own.patch.add(run_at<kWarpRows>(token.wanted[kLeft] + own.row), own.columns(token.wanted[kRight]));
      const float du = own.held_row_times(x);
      own.patch.add(own.gather(p.in.erased(token.beta[own.held] * du)), x, -1.0F);
      own.patch.decay(own.columns(token.decay));
      own.store_held(results, first + i, du);
    }
  }
  own.patch.store(p.dinitial, own.place.sequence, head, own.row, own.column);
}

template <int kWidth>
class ColumnSweep {
 public:
  static constexpr int kRows = kWidth / kWarpSize;
  static constexpr int kColumns = 16 / kRows;

  FLA_DEVICE explicit ColumnSweep(const SweepParams<4>& p)
      : p_(p),
        place_(p.in, p.splits),
        tokens_(p.in.sequences.sequence(place_.sequence)),
        row_(lane_index() * kRows),
        column_((place_.split * kWarps + warp_index()) * kColumns) {}

  FLA_DEVICE void run() {
    const int last_span = round_up(tokens_.length, kSpan) - kSpan;
    Feed<kWidth, 4> feed(p_.in, p_.wanted, tokens_, place_.head, last_span);
    Memory cotangent, starts[kSpanBatches];
    cotangent.load(p_.dfinal, place_.sequence, place_.head, row_, column_);
    for (int span = last_span; span >= 0; span -= kSpan) {
      const int batches = ceil_div(min(tokens_.length - span, int{kSpan}), kBatch);
      Memory memory;
      memory.load(span == 0 ? p_.in.initial : p_.checkpoints,
                  span == 0 ? place_.sequence : p_.checkpoint(tokens_, span), place_.head, row_, column_);
      starts[0] = memory;
      for (int b = 1; b < batches; ++b) {
        const Step* batch = feed.take(span + b * kBatch);
#pragma unroll 4
        for (int i = 0; i < kBatch; ++i) advance(memory, batch[i]);
        starts[b] = memory;
      }
      for (int b = batches - 1; b >= 0; --b) {
        memory = starts[b];
        reverse_batch(cotangent, memory, feed.take(b > 0 ? span + (b - 1) * kBatch : span - kSpan),
                      span + b * kBatch);
      }
    }
  }

 private:
  using Memory = Patch<kRows, kColumns>;
  using Step = Token<kWidth, 4>;

  FLA_DEVICE Run<kRows> rows(const float* values) const { return run_at<kRows>(values + row_); }
  FLA_DEVICE Run<kColumns> columns(const float* values) const { return run_at<kColumns>(values + column_); }

  FLA_DEVICE Run<kRows> times_beta(const Step& token, int wanted) const {
    Run<kRows> product = rows(token.wanted[wanted]);
    const Run<kRows> beta = rows(token.beta);
#pragma unroll
    for (int r = 0; r < kRows; ++r) product.x[r] *= beta.x[r];
    return product;
  }

  // Returns D.
  FLA_DEVICE Memory advance(Memory& memory, const Step& token) const {
    memory.decay(columns(token.decay));
    const Memory decayed = memory;
    memory.add(times_beta(token, kError), columns(token.x));
    return decayed;
  }

  // Folds kCount sums across the warp. Sum n belongs to column n % kColumns, and goes to the lane's `target`.
  template <int kCount>
  FLA_DEVICE void store_sums(const GlobalMatrix& target, int token, float* sums, float factor = 1.0F) const {
    constexpr int kHolders = kWarpSize / kCount;
    fold_lanes<kCount, kWarpSize / 2>(sums);
    if (lane_index() % kHolders == 0)
      target.store(token, column_ + lane_index() / kHolders % kColumns, factor * sums[0]);
  }

  FLA_DEVICE void reverse_batch(Memory& cotangent, Memory& memory, const Step* batch, int first) const {
    Memory decayed[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      decayed[i] = advance(memory, batch[i]);
      if (!p_.in.reads_rows) continue;
      float sums[kColumns] = {};
      memory.add_column_sums(sums, rows(batch[i].wanted[kLeft]));
      store_sums<kColumns>(p_.dq.tokens(tokens_, place_.head), first + i, sums, p_.in.q.scale);
    }

    // The fold leaves dx in the lower half of the warp and dg in the upper.
    const GlobalMatrix target = (lane_index() < kWarpSize / 2 ? p_.dx : p_.dg).tokens(tokens_, place_.head);
#pragma unroll
    for (int i = kBatch - 1; i >= 0; --i) {
      const Step& token = batch[i];
      const Run<kRows> de = times_beta(token, kDu);
      float sums[2 * kColumns] = {};
      cotangent.add(rows(token.wanted[kLeft]), columns(token.wanted[kRight]));
      cotangent.add_column_sums(sums, times_beta(token, kError));
      decayed[i].add_column_sums(sums, de, -1.0F);
      cotangent.add(de, columns(token.x), -1.0F);
      Memory::for_each([&](int r, int c) {
        sums[kColumns + c] = fmaf(cotangent.m[r][c], decayed[i].m[r][c], sums[kColumns + c]);
      });
      cotangent.decay(columns(token.decay));
      store_sums<2 * kColumns>(target, first + i, sums);
    }
  }

  const SweepParams<4>& p_;
  const Place place_;
  const TokenRange tokens_;
  const int row_, column_;
};

// GLA is fed no du, so its de is zero.
template <int kWidth>
__global__ void __launch_bounds__(kThreads, 1) columns_kernel(const __grid_constant__ SweepParams<4> p) {
  ColumnSweep<kWidth>(p).run();
}

}  // namespace fla_verify::gpu::recurrent
