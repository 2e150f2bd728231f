// One step of a recurrence for each sequence. Memory-bound: the state streams through registers once, in
// 16-byte accesses along whichever of its axes is contiguous.
//
// Ownership
//   Block:  one (sequence, head) and a band of M's rows, 32 KB of it. Oja's o sums over all rows, so there a
//           block takes the bands in turn.
//   Thread: a patch of 32 elements. Sums go through shared memory, in a fixed order.
//   A packed sequence that has more tokens after all takes further passes, through final_state. Every element
//   of the state is only ever touched by one thread, so the update may be in place.
//
// Shared memory: 15 KB.
//
// Rounding: all arithmetic is fp32.
#include <algorithm>
#include <bit>

#include "gpu/core/runtime.h"
#include "gpu/recurrences/recurrent/feed.cuh"
#include "gpu/recurrences/recurrent/kernels.h"

namespace fla_verify::gpu {
namespace {

using namespace recurrent;

constexpr int kPatchElements = 32;
constexpr int kBandElements = kThreads * kPatchElements;
constexpr int kPadding = 4;  // of the rows of partial sums, against bank conflicts
static_assert(kThreads == kMaxHeadSize, "a thread finishes one sum");

struct Params {
  Steps in;
  GlobalTensor o;
  Memories final;
  int band_rows, band_columns;  // powers of two
  int splits;                   // the bands, or 1 for Oja
};

struct alignas(16) Shared {
  float vectors[3][kMaxHeadSize];  // q, x and y
  float decay[kMaxHeadSize], beta[kMaxHeadSize], u[kMaxHeadSize];
  float partial[kBandElements / 4 + kMaxHeadSize / 4 * kPadding];
};

// Each of five warps brings one of the token's vectors to shared memory.
FLA_DEVICE void prepare_token(Shared& shared, const Steps& in, const TokenRange& token, int head) {
  constexpr int kHalf = kMaxHeadSize / 2;
  const int warp = warp_index(), column = 4 * lane_index();
  if (warp < 3) {
    const Vectors& vectors = warp == 0 ? in.q : warp == 1 ? in.x : in.y;
    const GlobalMatrix row = vectors.of(token, head);
    const Quad low = load_quad(row, 0, column), high = load_quad(row, 0, column + kHalf);
    const float factor = vectors.factor(low.squares() + high.squares());
    write_quad(shared.vectors[warp] + column, DType::kFp32, low.times(factor));
    write_quad(shared.vectors[warp] + column + kHalf, DType::kFp32, high.times(factor));
  } else if (warp < 5) {
    const int c = column + (warp - 3) * kHalf;
    const GlobalMatrix gate = in.gate.tokens(token, head);
    const Quad gates = in.gate_per_channel ? load_quad(gate, 0, c) : Quad{{gate.load(0)}};
    write_quad(
        shared.decay + c, DType::kFp32,
        token.length > 0 && c < in.columns ? decays_of(in, gates, head, c) : Quad{{1.0F, 1.0F, 1.0F, 1.0F}});
  } else if (warp == 5) {
    const GlobalMatrix beta = in.beta.tokens(token, head);
    const float common = in.beta_rule(beta.load(0));
#pragma unroll 1
    for (int c = lane_index(); c < kMaxHeadSize; c += kWarpSize) {
      shared.beta[c] = in.beta_per_channel ? in.beta_rule(beta.load(0, c)) : common;
    }
  }
}

// The first `length` threads each get one element of the sum of `parts` vectors. This thread holds the values
// from `first` on of vector `part`.
template <int kCount>
FLA_DEVICE float sum_parts(Shared& shared, const Run<kCount>& values, int part, int first, int parts,
                           int length) {
  *reinterpret_cast<Run<kCount>*>(shared.partial + part * (length + kPadding) + first) = values;
  sync_block();
  if (thread_index() >= length) return 0.0F;
  float sums[4] = {};
#pragma unroll 4
  for (int n = 0; n < parts; n += 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += shared.partial[(n + i) * (length + kPadding) + thread_index()];
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// A thread's patch is 4 wide along the axis that is contiguous in memory, and neighbours are neighbours along
// it.
template <bool kTransposed>
struct Band {
  static constexpr int kRows = kTransposed ? 4 : 8, kColumns = kPatchElements / kRows;

  const Params& p;
  Shared& shared;
  int down = p.band_rows / kRows, across = p.band_columns / kColumns;  // patches
  int row = (kTransposed ? thread_index() & (down - 1) : thread_index() / across) * kRows;
  int column = (kTransposed ? thread_index() / down : thread_index() & (across - 1)) * kColumns;
  Patch<kRows, kColumns> patch = {};

  FLA_DEVICE Run<kColumns> columns(const float* values) const { return run_at<kColumns>(values + column); }

  FLA_DEVICE float row_sum(const float* vector) const {
    Run<kRows> sums{};
    patch.add_row_sums(sums.x, columns(vector));
    return sum_parts(shared, sums, column / kColumns, row, across, p.band_rows);
  }

  FLA_DEVICE float column_sum(const float* vector) const {
    Run<kColumns> sums{};
    patch.add_column_sums(sums.x, run_at<kRows>(vector + row));
    return sum_parts(shared, sums, row / kRows, column, down, p.band_columns);
  }

  FLA_DEVICE void write(int first_row) {
    const float *x = shared.vectors[1], *y = shared.vectors[2];
    patch.decay(columns(shared.decay));
    const float predicted = p.in.erased(row_sum(x));
    const int own = first_row + thread_index();
    if (thread_index() < p.band_rows) shared.u[thread_index()] = shared.beta[own] * (y[own] - predicted);
    sync_block();
    patch.add(run_at<kRows>(shared.u + row), columns(x));
  }
};

template <bool kTransposed>
__global__ void __launch_bounds__(kThreads, 4) decode_kernel(const __grid_constant__ Params p) {
  auto& shared = shared_memory<Shared>();
  const auto [split, head, sequence] = Place(p.in, p.splits);
  const TokenRange tokens = p.in.sequences.sequence(sequence);
  const int64_t slot = p.in.slots.of(sequence);
  if (slot < 0) {
    if (split == 0) write_zeros(p.o.tokens(tokens, head));
    return;
  }
  Band<kTransposed> band{p, shared};
  const int begin = split * p.band_rows, end = p.in.reads_rows ? begin + 1 : p.in.rows;

  // An empty sequence makes one pass too, which only copies its state.
  for (int t = 0; t < max(tokens.length, 1); ++t) {
    const TokenRange token = tokens.part(t, 1);
    float o = 0.0F;
    for (int first = begin; first < end; first += p.band_rows) {
      band.patch.load(t == 0 ? p.in.initial : p.final, slot, head, first + band.row, band.column);
      if (first == begin) prepare_token(shared, p.in, token, head);
      sync_block();
      if (token.length > 0) band.write(first);
      band.patch.store(p.final, slot, head, first + band.row, band.column);
      o += p.in.reads_rows ? band.row_sum(shared.vectors[0]) : band.column_sum(shared.vectors[0] + first);
    }
    if (!p.in.reads_rows || thread_index() < p.band_rows)
      p.o.tokens(token, head).store(0, begin + thread_index(), o);
  }
}

}  // namespace

bool is_decode(const RecurrenceArgs& args) {
  const int64_t tokens = args.q.shape[1];
  return tokens <= 1 || (args.cu_seqlens && args.final_state && tokens < args.cu_seqlens.shape[0]);
}

void decode(const RecurrenceArgs& args, Stream stream) {
  const Steps in(args);
  const int columns = std::max(kBandElements / kMaxHeadSize,
                               static_cast<int>(std::bit_ceil(static_cast<unsigned>(in.columns))));
  const int rows = kBandElements / columns;
  const Params p{in,   args.o,  {Input(args.final_state), in.reads_rows},
                 rows, columns, in.reads_rows ? ceil_div(in.rows, rows) : 1};
  const bool transposed = (args.initial_state ? in.initial : p.final).transposed;
  launch(transposed ? decode_kernel<true> : decode_kernel<false>,
         {int64_t{in.sequences.count} * in.heads * p.splits, kThreads, sizeof(Shared)}, stream, p);
  zero_unowned_tokens(in.sequences, {args.o}, stream);
}

}  // namespace fla_verify::gpu
