// One segment's results, from a stored state: the state's share, then the pairs inside the segment, 64 x 64
// at a time. results.cuh has the sums and their rounding.
//
// Ownership
//   Block: one warpgroup, for one (segment, head); the output pass also has a block for each tile of values.
//          It loads the other side once and visits the segment's chunks. If gradients must be summed over
//          several tiles or heads, a block takes one chunk only and streams those past it.
//   Warp:  16 tokens of the chunk. Every result has one writer, and sums have a fixed order.
//   Past the sequence's end, y, w and r load as zero.
//
// Shared memory: 63 KB (bf16; three blocks on each multiprocessor), 82 KB (fp16) or 92 KB (fp32).
#include "gpu/based/results.cuh"
#include "gpu/based/segment_loads.cuh"
#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"

namespace fla_verify::gpu::based_attention {
namespace {

// Blocks on one multiprocessor.
template <class T>
constexpr int kResidentOf = 4 - kPiecesOf<T>;

template <class T, Pass kPass>
class Segment {
 public:
  FLA_DEVICE explicit Segment(const SegmentParams& p)
      : sweep_(p.sweep), own_(p.own), shared_(tile_memory<SegmentShared<T>>()), place_(p) {}

  FLA_DEVICE void run() {
#pragma unroll 1
    for (int chunk = place_.first_chunk; chunk < place_.end_chunk; ++chunk) run_chunk(chunk);
  }

 private:
  using Rows = Results<T, kPass>;
  using Operand = typename Rows::Operand;

  FLA_DEVICE TokenRange tokens(int chunk) const { return place_.segment.tokens.part(chunk * kChunk, kChunk); }

  template <class Element = T>
  FLA_DEVICE GlobalMatrix own(const GlobalTensor& tensor, int chunk) const {
    return tokens_as<Element>(tensor, tokens(chunk), place_.head);
  }

  FLA_DEVICE void run_chunk(int chunk) {
    Rows rows(sweep_.scale);
    load_pieces<T>(rows.x, own(own_.x, chunk), first_row(), 0);
    for (int tile = place_.first_tile; tile < place_.end_tile; ++tile) {
      const bool with_extra = tile == place_.first_tile;
      if constexpr (Rows::kPulls)
        load_pieces<T>(rows.u, own(own_.values, chunk), first_row(), tile * kTileWidth);
      if (kPass == Pass::kQueryGradient && tile == 0) find_weights(rows, chunk);
      rows.clear_output();
      for (int member = 0; member < place_.members; ++member) {
        const int first = place_.first_other(chunk);
        const bool fresh = chunk == place_.first_chunk;
        if (fresh) place_.load_other_side(shared_, tile, member, first, member == 0);
        if (place_.has_state && member == 0) {
          rows.pull_state(shared_.state);
          rows.read_state(shared_.state);
          if (with_extra) rows.add_moments(shared_.moments);
        }
        for (int other = first; other < place_.end_other(chunk); ++other) {
          if (!kHoldsSegment<T> && (!fresh || other > first))
            place_.load_other_side(shared_, tile, member, other, false);
          rows.add_pairs(shared_.others, kHoldsSegment<T> ? other : 0, other == chunk, with_extra);
        }
      }
      if constexpr (kPass == Pass::kOutput) {
        const int summed = place_.segment.index * kSegmentOf<T>;
        rows.normalize(own<float>(own_.z, chunk).from(0, tile * kTileWidth), summed, summed + chunk * kChunk,
                       own_.use_norm);
      }
      if constexpr (Rows::kReads)
        store_rows<T>(own(own_.o, chunk), first_row(), tile * kTileWidth, rows.output());
    }
    if constexpr (Rows::kPulls) store_rows<T>(own(own_.dx, chunk), pinned(first_row()), 0, rows.gradient());
  }

  FLA_DEVICE void find_weights(Rows& rows, int chunk) const {
    const GlobalMatrix d_o = own(own_.values, chunk), o = own(own_.o, chunk);
    float z[2], dz[2], dot[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      z[half] = own<float>(own_.z, chunk).load(first_row() + lane_row(half));
      dz[half] = own<float>(own_.dz, chunk).load(first_row() + lane_row(half));
    }
#pragma unroll 1
    for (int column = 0; own_.use_norm && column < d_o.columns; column += kTileWidth) {
      Operand left[kTileBlocks], right[kTileBlocks];
      load_pieces<T>(left, d_o, first_row(), column);
      load_pieces<T>(right, o, first_row(), column);
      Rows::add_dots(dot, left, right);
    }
    rows.find_weights(z, dz, dot, own_.use_norm, sweep_.weights_of(tokens(chunk), place_.head),
                      tokens(chunk).length);
  }

  const Sweep& sweep_;
  const Own& own_;
  SegmentShared<T>& shared_;
  const Place<T, kPass> place_;
};

template <class T, Pass kPass>
__global__ void __launch_bounds__(kWarpgroupSize, kResidentOf<T>)
    segment_kernel(const __grid_constant__ SegmentParams p) {
  await_earlier_kernels();
  if (kNeedsScaling<T> && p.sweep.is_done()) return;
  Segment<T, kPass>(p).run();
}

template <class T, Pass kPass>
void launch_pass(const Sweep& sweep, const Own& own, Stream stream) {
  constexpr bool kReverse = kPass == Pass::kKeyGradients;
  const bool streams = sweep.tiles * (kReverse ? sweep.group : 1) > 1;
  const int splits = kPass == Pass::kOutput ? sweep.tiles : streams ? kSegmentOf<T> / kChunk : 1;
  const SegmentParams params{sweep, own, sweep.heads * (kReverse ? 1 : sweep.group), splits};
  const Grid grid{sweep.sequences.chunk_slots(kSegmentOf<T>) * params.heads * params.splits, kWarpgroupSize,
                  sizeof(SegmentShared<T>)};
  launch(segment_kernel<T, kPass>, early(grid), stream, params);
}

}  // namespace

void launch_segments(DType dtype, Pass pass, const Sweep& sweep, const Own& own, Stream stream) {
  with_type(dtype, [&]<class T>(T) {
    if (pass == Pass::kOutput) launch_pass<T, Pass::kOutput>(sweep, own, stream);
    if (pass == Pass::kQueryGradient) launch_pass<T, Pass::kQueryGradient>(sweep, own, stream);
    if (pass == Pass::kKeyGradients) launch_pass<T, Pass::kKeyGradients>(sweep, own, stream);
  });
}

}  // namespace fla_verify::gpu::based_attention
