// One segment's results: the state's share, then the pairs inside the segment, 64 x 64 at a time. sweep.cuh
// has the sums. x and u are the own side's (q, do) or (k, v); y and w are the other side's.
//
//   out += phi(x) State + a W                      o, or dv
//   dx  += phi'(x) (State [u, e]) + ds Y           dq, or dk
//
// Ownership
//   Block: one warpgroup, for one (segment, head); the output pass also has a block for each tile of values.
//          It loads the other side once and visits the segment's chunks. If gradients must be summed over
//          several tiles or heads, a block takes one chunk only and streams those past it.
//   Warp:  16 tokens of the chunk. Every result has one writer, and sums have a fixed order.
//   Past the sequence's end, y, w and r load as zero.
//
// Shared memory: 63 KB (bf16; three blocks on each multiprocessor), 82 KB (fp16) or 122 KB (fp32).
//
// Rounding, to the type's pieces: phi(x); a, times r in reverse; ds. z, r and e stay in fp32.
#pragma once

#include "gpu/based/sweep.cuh"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu::taylor {

template <class T>
struct SegmentShared {
  Panel<Bf16, kSegmentOf<T>> w[kPiecesOf<T>];
  Panel<Bf16, kFeatures> state[kPiecesOf<T>];
  Panel<Bf16, kSegmentOf<T> / kChunk * kChannels> y[kPiecesOf<T>];  // transposed; 16 rows for each chunk
  float extra[kFeatures];
  float r[kSegmentOf<T>], e[kSegmentOf<T>];  // in reverse
};

struct SegmentParams {
  Sweep sweep;
  Own own;
  int heads;   // on the own side
  int splits;  // blocks for each (segment, head): tiles in the output pass, else 1 or the segment's chunks
};

template <class T, Pass kPass>
class Segment {
 public:
  FLA_DEVICE explicit Segment(const SegmentParams& p)
      : sweep_(p.sweep), own_(p.own), shared_(panel_memory<SegmentShared<T>>()) {
    const int split = block_index() % p.splits, item = block_index() / p.splits;
    head_ = item % p.heads;
    segment_ = sweep_.sequences.chunk(item / p.heads, kSegmentOf<T>);
    const int chunks = ceil_div(segment_.tokens.length, kChunk);
    const bool one_chunk = kPulls && p.splits > 1;
    first_chunk_ = one_chunk ? split : 0;
    end_chunk_ = one_chunk ? min(split + 1, chunks) : chunks;
    first_tile_ = kPulls ? 0 : split;
    has_state_ =
        kReverse ? segment_.index + 1 < ceil_div(segment_.whole.length, kSegmentOf<T>) : segment_.index > 0;
  }

  FLA_DEVICE void run() {
    for (int chunk = first_chunk_; chunk < end_chunk_; ++chunk) run_chunk(chunk);
  }

 private:
  static constexpr int kPieces = kPiecesOf<T>;
  static constexpr bool kReverse = kPass == Pass::kKeyGradients;
  static constexpr bool kReads = kPass != Pass::kQueryGradient;
  static constexpr bool kPulls = kPass != Pass::kOutput;
  using Operand = Pieces<kPieces>;
  using Square = Accumulator[kPanelBlocks];

  // A warp's 16 tokens.
  struct Rows {
    int chunk, first;
    Operand x[1], u[kPanelBlocks];
    float r[2], e[2];  // the queries' weights, in the query gradient
    Square out;
    float z[2];
    Accumulator dx[1];
  };

  FLA_DEVICE GlobalMatrix own(const GlobalTensor& tensor) const {
    return tensor.tokens(segment_.tokens, head_);
  }
  FLA_DEVICE int first_other(int chunk) const { return kReverse ? chunk : 0; }
  FLA_DEVICE int end_other(int chunk) const {
    return kReverse ? ceil_div(segment_.tokens.length, kChunk) : chunk + 1;
  }

  FLA_DEVICE void run_chunk(int chunk) {
    Rows rows;
    rows.chunk = chunk;
    rows.first = chunk * kChunk + warp_index() * 16;
    rows.dx[0] = {};
    rows.x[0] = load_pieces<T>(own(own_.x), rows.first, 0);
    for (int tile = first_tile_; tile < (kPulls ? sweep_.tiles : first_tile_ + 1); ++tile) {
      if constexpr (kPulls) {
#pragma unroll
        for (int n = 0; n < kPanelBlocks; ++n)
          rows.u[n] = load_pieces<T>(own(own_.values), rows.first, tile * kPanelWidth + 16 * n);
      }
      clear_output(rows);
      for (int member = 0; member < (kReverse ? sweep_.group : 1); ++member) {
        if (chunk == first_chunk_) load_other_side(tile, member);
        if (kPass == Pass::kQueryGradient && tile == 0) find_weights(rows);
        if (has_state_ && member == 0) add_state(rows, tile == 0);
        for (int other = first_other(chunk); other < end_other(chunk); ++other)
          add_pairs(rows, other, tile == 0);
      }
      if constexpr (kReads) store_output(rows, tile);
    }
    if constexpr (kPass == Pass::kQueryGradient) scale_rows(rows.dx, rows.r);
    if constexpr (kPulls) store_rows<T>(own(own_.dx), rows.first, 0, rows.dx[0]);
  }

  FLA_DEVICE void load_other_side(int tile, int member) {
    const TokenRange& range = segment_.tokens;
    const int head = kReverse ? head_ * sweep_.group + member : head_ / sweep_.group;
    const int first = first_other(first_chunk_), end = end_other(end_chunk_ - 1);
    sync_block();
    if (has_state_ && member == 0) load_state(tile);
    load_panels<T>(shared_.w, sweep_.other_values.tokens(range, head).from(0, tile * kPanelWidth),
                   first * kChunk, (end - first) * kChunk);
    commit_copies();

    constexpr int kChunks = kSegmentOf<T> / kChunk;
    Operand y[kChunks];
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      y[c] = load_pieces<T>(sweep_.other.tokens(range, head), c * kChunk + warp_index() * 16, 0);
    if (end_chunk_ - first_chunk_ > 1) prefetch_own_side();
    if constexpr (kReverse) {
#pragma unroll
      for (int step = 0; step < kSegmentOf<T>; step += kWarpgroupSize) {
        const int token = step + thread_index();
        const Weights weights = token < range.length ? sweep_.weights_of(range, head)[token] : Weights{};
        shared_.r[token] = weights.r;
        shared_.e[token] = weights.e;
      }
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c) store_pieces<true>(shared_.y, c * kChannels, warp_index() * 16, y[c]);
    wait_copies();
    publish_panels();
    sync_block();
  }

  FLA_DEVICE void load_state(int tile) {
    const auto& state = sweep_.state<T>(segment_.whole, segment_.index + (kReverse ? 1 : 0),
                                        kReverse ? head_ : head_ / sweep_.group, tile);
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      load_panel<kWarpgroupSize>(shared_.state[p],
                                 dense_matrix(state.values[p], kFeatures, kPanelWidth, kPanelWidth),
                                 thread_index());
    }
    if (4 * thread_index() < kFeatures)
      copy_async(shared_.extra + 4 * thread_index(), state.extra + 4 * thread_index());
  }

  FLA_DEVICE void prefetch_own_side() const {
    prefetch_rows(own(own_.x));
    if constexpr (kPulls) prefetch_rows(own(own_.values));
    if (kPass == Pass::kQueryGradient && own_.use_norm) prefetch_rows(own(own_.o));
  }

  // r and e of the warp's queries, which the reverse sweep reads too. rows.u holds the first tile of do.
  FLA_DEVICE void find_weights(Rows& rows) const {
    float z[2], dz[2], dot[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      z[half] = load_scalar(own(own_.z), rows.first + lane_row(half));
      dz[half] = load_scalar(own(own_.dz), rows.first + lane_row(half));
    }
    const auto add_dot = [&](const Operand& u, const Operand& o) {
      const Accumulator a = join(u), b = join(o);
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) dot[row_half(i)] += a.x[i] * b.x[i];
    };
    if (own_.use_norm) {
      Operand o[kPanelBlocks];
#pragma unroll
      for (int n = 0; n < kPanelBlocks; ++n) o[n] = load_pieces<T>(own(own_.o), rows.first, 16 * n);
#pragma unroll
      for (int n = 0; n < kPanelBlocks; ++n) add_dot(rows.u[n], o[n]);
      for (int column = kPanelWidth; column < own_.values.columns; column += 16) {
        add_dot(load_pieces<T>(own(own_.values), rows.first, column),
                load_pieces<T>(own(own_.o), rows.first, column));
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = rows.first + lane_row(half);
      const float divisor = own_.use_norm ? z[half] + kEpsilon : 1.0F;
      rows.r[half] = 1.0F / divisor;
      rows.e[half] = dz[half] * divisor - warp_sum<4>(dot[half]);
      if (lane_index() % 4 == 0 && token < segment_.tokens.length) {
        sweep_.weights_of(segment_.tokens, head_)[token] = {rows.r[half], rows.e[half]};
      }
    }
  }

  static FLA_DEVICE float load_scalar(GlobalMatrix column, int row) {
    column.dtype = DType::kFp32;  // known here, which saves the branch
    return column.load(row);
  }

  // The extra column (1 beside v, e beside do) counts for one tile only.
  FLA_DEVICE void add_state(Rows& rows, bool with_extra) const {
    const Features features(join(rows.x[0]));
    if constexpr (kPulls) {
      FeatureGradient gradient;
      pull_slots<0, 4>(gradient, features, rows, with_extra);
      pull_slots<4, 4>(gradient, features, rows, with_extra);
      pull_slots<8, 2>(gradient, features, rows, with_extra);
      gradient.add_total_to(rows.dx[0]);
    }
    if constexpr (kReads) {
      read_slots<0, kSlots / 2>(features, rows);
      read_slots<kSlots / 2, kSlots / 2>(features, rows);
    }
  }

  template <int kFirst, int kCount>
  FLA_DEVICE void read_slots(const Features& features, Rows& rows) const {
    Operand phi[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const Accumulator block = features.slot(kFirst + n);
      phi[n] = split<kPieces>(block);
      if constexpr (!kReverse) {
        const Accumulator extra = broadcast_columns(shared_.extra + 16 * (kFirst + n));
#pragma unroll
        for (int i = 0; i < Accumulator::kSize; ++i) rows.z[row_half(i)] += block.x[i] * extra.x[i];
      }
    }
    multiply<Over::kRows, true>(rows.out, phi, shared_.state, 16 * kFirst, 0);
  }

  template <int kFirst, int kCount>
  FLA_DEVICE void pull_slots(FeatureGradient& gradient, const Features& features, Rows& rows,
                             bool with_extra) const {
    Accumulator dphi[kCount];
    const float own_extra[2] = {!with_extra ? 0.0F
                                : kReverse  ? 1.0F
                                            : rows.e[0],
                                !with_extra ? 0.0F
                                : kReverse  ? 1.0F
                                            : rows.e[1]};
#pragma unroll
    for (int n = 0; n < kCount; ++n) dphi[n] = broadcast_columns(shared_.extra + 16 * (kFirst + n));
    scale_rows(dphi, own_extra);
    multiply<Over::kColumns, true>(dphi, rows.u, shared_.state, 16 * kFirst, 0);
#pragma unroll
    for (int n = 0; n < kCount; ++n) gradient.add(features, kFirst + n, dphi[n]);
  }

  // Zeroes the pairs of a diagonal square that are not causal.
  static FLA_DEVICE void mask(Square& square) {
    const int lead = warp_index() * 16 + Accumulator::row(0) - Accumulator::column(0);
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) {
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) {
        const int ahead = 16 * n + i % 2 + i / 4 * 8 - row_half(i) * 8;  // column - row, given lead = 0
        if (kReverse ? ahead < lead : ahead > lead) square[n].x[i] = 0.0F;
      }
    }
  }

  FLA_DEVICE void add_pairs(Rows& rows, int other, bool with_extra) const {
    Square dots;
    multiply<Over::kRows, false>(dots, rows.x, shared_.y, other * kChannels, 0);
    if constexpr (kPulls) pull_pairs(rows, dots, other, with_extra);
    if constexpr (kReads) read_pairs(rows, dots, other);
  }

  FLA_DEVICE void pull_pairs(Rows& rows, const Square& dots, int other, bool with_extra) const {
    const float scale = sweep_.scale, squared = scale * scale;
    Square ds;
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) {
      if constexpr (kReverse) ds[n] = broadcast_columns(shared_.e + other * kChunk + 16 * n);
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i)
        ds[n].x[i] = !with_extra ? 0.0F : kReverse ? ds[n].x[i] : rows.e[row_half(i)];
    }
    multiply<Over::kColumns, true>(ds, rows.u, shared_.w, other * kChunk, 0);
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) {
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) ds[n].x[i] *= fmaf(dots[n].x[i], squared, scale);
    }
    Operand operands[kPanelBlocks];
    weigh_pairs(ds, rows.chunk, other);
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) operands[n] = split<kPieces>(ds[n]);
    multiply<Over::kColumns, true>(rows.dx, operands, shared_.y, other * kChannels, 0);
  }

  FLA_DEVICE void read_pairs(Rows& rows, Square& a, int other) const {
    const float scale = sweep_.scale, half_squared = 0.5F * scale * scale;
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) {
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i)
        a[n].x[i] = fmaf(a[n].x[i], fmaf(a[n].x[i], half_squared, scale), 1.0F);
    }
    weigh_pairs(a, rows.chunk, other);
    Operand operands[kPanelBlocks];
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) {
      operands[n] = split<kPieces>(a[n]);
      if constexpr (!kReverse) {
        rows.z[0] += (a[n].x[0] + a[n].x[1]) + (a[n].x[4] + a[n].x[5]);
        rows.z[1] += (a[n].x[2] + a[n].x[3]) + (a[n].x[6] + a[n].x[7]);
      }
    }
    multiply<Over::kRows, true>(rows.out, operands, shared_.w, other * kChunk, 0);
  }

  // Applies causality and, in reverse, each query's r.
  FLA_DEVICE void weigh_pairs(Square& square, int chunk, int other) const {
    if constexpr (kReverse) {
#pragma unroll
      for (int n = 0; n < kPanelBlocks; ++n) {
        const Accumulator r = broadcast_columns(shared_.r + other * kChunk + 16 * n);
#pragma unroll
        for (int i = 0; i < Accumulator::kSize; ++i) square[n].x[i] *= r.x[i];
      }
    }
    if (other == chunk) mask(square);
  }

  static FLA_DEVICE void clear_output(Rows& rows) {
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) rows.out[n] = {};
    rows.z[0] = rows.z[1] = 0.0F;
  }

  FLA_DEVICE void store_output(Rows& rows, int tile) const {
    if constexpr (!kReverse) {
      float factor[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Every a is at least 1/2. Rounded features that cancel must not take z below that, or to zero.
        const int token = rows.first + lane_row(half);
        const float least = 0.5F * static_cast<float>(segment_.index * kSegmentOf<T> + token + 1);
        const float sum = warp_sum<4>(rows.z[half]), z = sum < least ? least : sum;
        if (tile == 0 && lane_index() % 4 == 0) own(own_.z).store(token, 0, z);
        factor[half] = own_.use_norm ? 1.0F / (z + kEpsilon) : 1.0F;
      }
      scale_rows(rows.out, factor);
    }
    store_rows<T>(own(own_.o), rows.first, tile * kPanelWidth, rows.out);
  }

  const Sweep& sweep_;
  const Own& own_;
  SegmentShared<T>& shared_;
  Chunk segment_;
  int head_, first_chunk_, end_chunk_, first_tile_;
  bool has_state_;
};

template <class T, Pass kPass>
__global__ void __launch_bounds__(kWarpgroupSize, 4 - kPiecesOf<T>)
    segment_kernel(const __grid_constant__ SegmentParams p) {
  Segment<T, kPass>(p).run();
}

template <class T, Pass kPass>
void launch_pass(const Sweep& sweep, const Own& own, Stream stream) {
  constexpr bool kReverse = kPass == Pass::kKeyGradients;
  const bool streams = sweep.tiles * (kReverse ? sweep.group : 1) > 1;
  const SegmentParams params{sweep, own, sweep.heads * (kReverse ? 1 : sweep.group),
                             kPass == Pass::kOutput ? sweep.tiles
                             : streams              ? kSegmentOf<T> / kChunk
                                                    : 1};
  const Grid grid{sweep.sequences.chunk_slots(kSegmentOf<T>) * params.heads * params.splits, kWarpgroupSize,
                  sizeof(SegmentShared<T>)};
  launch(segment_kernel<T, kPass>, grid, stream, params);
}

}  // namespace fla_verify::gpu::taylor
