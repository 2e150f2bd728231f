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
#include "gpu/based/segment_loads.cuh"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu::taylor {
namespace {

// Blocks on one multiprocessor.
template <class T>
constexpr int kResidentOf = 4 - kPiecesOf<T>;

template <class T, Pass kPass, bool kPlain>
class Segment {
 public:
  FLA_DEVICE explicit Segment(const SegmentParams& p)
      : sweep_(p.sweep), own_(p.own), shared_(panel_memory<SegmentShared<T>>()), place_(p) {}

  FLA_DEVICE void run() {
#pragma unroll 1
    for (int chunk = place_.first_chunk; chunk < place_.end_chunk; ++chunk) run_chunk(chunk);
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

  // What the query gradient needs of the forward's results; of o, the first tile.
  struct Outputs {
    Operand o[kPanelBlocks];
    float z[2], dz[2];
  };

  FLA_DEVICE GlobalMatrix keys(const GlobalTensor& tensor) const { return place_.keys(tensor, place_.head); }
  FLA_DEVICE GlobalMatrix values(const GlobalTensor& tensor) const {
    return place_.values(tensor, place_.head);
  }

  FLA_DEVICE void run_chunk(int chunk) {
    Rows rows;
    rows.chunk = chunk;
    rows.first = chunk * kChunk + warp_index() * 16;
    rows.dx[0] = {};
    load_pieces<T>(rows.x, keys(own_.x), rows.first, 0);
    for (int tile = place_.first_tile; tile < place_.end_tile; ++tile) {
      if constexpr (kPulls) load_pieces<T>(rows.u, values(own_.values), rows.first, tile * kPanelWidth);
      Outputs outputs;
      if (kPass == Pass::kQueryGradient && tile == 0) load_outputs(outputs, rows.first);
      clear_output(rows);
      for (int member = 0; member < place_.members; ++member) {
        if (chunk == place_.first_chunk) place_.load_other_side(shared_, tile, member);
        if (kPass == Pass::kQueryGradient && tile == 0) find_weights(rows, outputs);
        if (place_.has_state && member == 0) add_state(rows, tile == 0);
        for (int other = place_.first_other(chunk); other < place_.end_other(chunk); ++other)
          add_pairs(rows, other, tile == 0);
      }
      if constexpr (kReads) store_output(rows, tile);
    }
    if constexpr (kPass == Pass::kQueryGradient) scale_rows(rows.dx, rows.r);
    if constexpr (kPulls) store_rows<T>(keys(own_.dx), rows.first, 0, rows.dx[0]);
  }

  FLA_DEVICE void load_outputs(Outputs& outputs, int first) const {
    GlobalMatrix o = values(own_.o);
    if (!own_.use_norm) o.rows = 0;
    load_pieces<T>(outputs.o, o, first, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      outputs.z[half] = place_.scalars(own_.z).load(first + lane_row(half));
      outputs.dz[half] = place_.scalars(own_.dz).load(first + lane_row(half));
    }
  }

  template <int kBlocks>
  static FLA_DEVICE void add_dots(float (&dot)[2], const Operand (&u)[kBlocks], const Operand (&o)[kBlocks]) {
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      const Accumulator a = join(u[n]), b = join(o[n]);
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) dot[row_half(i)] += a.x[i] * b.x[i];
    }
  }

  // r and e of the warp's queries, which the reverse sweep reads too. rows.u holds the first tile of do.
  FLA_DEVICE void find_weights(Rows& rows, const Outputs& outputs) const {
    float dot[2] = {};
    add_dots(dot, rows.u, outputs.o);
#pragma unroll 1
    for (int column = kPanelWidth; own_.use_norm && column < values(own_.values).columns; column += 32) {
      Operand u[2], o[2];
      load_pieces<T>(u, values(own_.values), rows.first, column);
      load_pieces<T>(o, values(own_.o), rows.first, column);
      add_dots(dot, u, o);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = rows.first + lane_row(half);
      const float divisor = own_.use_norm ? outputs.z[half] + kEpsilon : 1.0F;
      rows.r[half] = 1.0F / divisor;
      rows.e[half] = outputs.dz[half] * divisor - warp_sum<4>(dot[half]);
      if (lane_index() % 4 == 0 && token < place_.segment.tokens.length) {
        sweep_.weights_of(place_.segment.tokens, place_.head)[token] = {rows.r[half], rows.e[half]};
      }
    }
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
        const float least = 0.5F * static_cast<float>(place_.segment.index * kSegmentOf<T> + token + 1);
        const float sum = warp_sum<4>(rows.z[half]), z = sum < least ? least : sum;
        if (tile == 0 && lane_index() % 4 == 0) place_.scalars(own_.z).store(token, 0, z);
        factor[half] = own_.use_norm ? 1.0F / (z + kEpsilon) : 1.0F;
      }
      scale_rows(rows.out, factor);
    }
    store_rows<T>(values(own_.o), rows.first, tile * kPanelWidth, rows.out);
  }

  const Sweep& sweep_;
  const Own& own_;
  SegmentShared<T>& shared_;
  const Place<T, kPass, kPlain> place_;
};

template <class T, Pass kPass, bool kPlain>
__global__ void __launch_bounds__(kWarpgroupSize, kResidentOf<T>)
    segment_kernel(const __grid_constant__ SegmentParams p) {
  Segment<T, kPass, kPlain>(p).run();
}

// Only bf16 has kernels that use this.
bool is_plain(const Sweep& sweep, const Own& own, Pass pass) {
  const auto keys = [](const GlobalTensor& tensor) {
    return tensor.vectorized && tensor.columns == kChannels;
  };
  const auto values = [](const GlobalTensor& tensor) {
    return tensor.vectorized && tensor.columns == kPanelWidth;
  };
  return keys(sweep.other) && values(sweep.other_values) && keys(own.x) && values(own.o) &&
         (pass == Pass::kOutput || (values(own.values) && keys(own.dx)));
}

template <class T, Pass kPass>
void launch_pass(const Sweep& sweep, const Own& own, Stream stream) {
  constexpr bool kReverse = kPass == Pass::kKeyGradients;
  const bool streams = sweep.tiles * (kReverse ? sweep.group : 1) > 1;
  const int splits = kPass == Pass::kOutput ? sweep.tiles : streams ? kSegmentOf<T> / kChunk : 1;
  const SegmentParams params{sweep, own, sweep.heads * (kReverse ? 1 : sweep.group), splits};
  const Grid grid{sweep.sequences.chunk_slots(kSegmentOf<T>) * params.heads * params.splits, kWarpgroupSize,
                  sizeof(SegmentShared<T>)};
  const bool plain = !streams && is_plain(sweep, own, kPass);
  launch(plain ? segment_kernel<T, kPass, std::is_same_v<T, Bf16>> : segment_kernel<T, kPass, false>, grid,
         stream, params);
}

}  // namespace

void launch_segments(DType dtype, Pass pass, const Sweep& sweep, const Own& own, Stream stream) {
  with_type(dtype, [&]<class T>(T) {
    if (pass == Pass::kOutput) launch_pass<T, Pass::kOutput>(sweep, own, stream);
    if (pass == Pass::kQueryGradient) launch_pass<T, Pass::kQueryGradient>(sweep, own, stream);
    if (pass == Pass::kKeyGradients) launch_pass<T, Pass::kKeyGradients>(sweep, own, stream);
  });
}

}  // namespace fla_verify::gpu::taylor
