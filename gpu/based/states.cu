// Sums the state at every segment boundary, over the tokens before it or, in reverse, after it:
//
//   State[f, :] = weight_f sum_t r_t phi_f(y_t) [values_t, e_t]              forward, r = e = 1
//
// Ownership
//   Block: one (span, narrow head, tile of values); in reverse it sums over the head's group too.
//   Warps 0-9 hold one slot of features each, in fp32; 10 and 11 only fill up their warpgroup; 12-15 load.
//   Where a sequence has several spans, a first launch writes each span's total, and the second starts from
//   the sum of the earlier totals, in order. There are no atomics.
//
// Shared memory: two stages of one segment, 104 KB (bf16, fp16) or 156 KB (fp32); one if the GPU has too
// little.
//
// Rounding, to the type's pieces: r y; the features; e; the stored copy of the state, but not its moments.
#include "gpu/based/sweep.cuh"
#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"

namespace fla_verify::gpu::based_attention {
namespace {

constexpr int kSummers = 3 * kWarpgroupSize;
constexpr int kThreads = kSummers + kWarpgroupSize;

// A feature is the product of two rows of a chunk's factors, which have a column for each token.
enum FactorRow { kRowsY = 0, kRowOne = 16, kRowR = 17, kRowE = 18, kRowsWeightedY = 24, kFactorRows = 40 };

template <class T>
struct Stage {
  SwizzledTile<Bf16, kSegmentOf<T>> values[kPiecesOf<T>];
  SwizzledTile<Bf16, kFactorRows> factors[kSegmentOf<T> / kChunk][kPiecesOf<T>];
};

struct Params {
  Sweep sweep;
  Spans spans;
  bool reverse;
  bool totals_only;
  int stages;  // 1 or 2
};

// A block's work. Step i adds the i-th segment in the sweep's direction; the last one is never needed.
struct Job {
  TokenRange whole;
  int span, head, tile;
  int segments, first_step, steps, members;
  bool reverse;

  FLA_DEVICE int stages() const { return steps * members; }
  FLA_DEVICE int segment(int step) const { return reverse ? segments - 1 - step : step; }
  FLA_DEVICE int boundary_after(int step) const { return reverse ? segment(step) : step + 1; }

  FLA_DEVICE int head_of(int stage) const { return head * members + stage % members; }
  template <class T>
  FLA_DEVICE TokenRange tokens_of(int stage) const {
    return whole.part(segment(first_step + stage / members) * kSegmentOf<T>, kSegmentOf<T>);
  }
};

template <class T>
FLA_DEVICE Job find_job(const Params& p) {
  const Sweep& sweep = p.sweep;
  const int column = block_index() % (sweep.heads * sweep.tiles);
  const Chunk span =
      sweep.sequences.chunk(block_index() / (sweep.heads * sweep.tiles), p.spans.segments * kSegmentOf<T>);
  const int segments = ceil_div(span.whole.length, kSegmentOf<T>), first_step = span.index * p.spans.segments;
  const int left = segments - 1 - first_step;
  const bool idle = span.tokens.length == 0 || (p.totals_only && left <= p.spans.segments);
  return {span.whole,
          span.index,
          column / sweep.tiles,
          column % sweep.tiles,
          segments,
          first_step,
          idle ? 0 : min(left, p.spans.segments),
          p.reverse ? sweep.group : 1,
          p.reverse};
}

template <int kPieces>
FLA_DEVICE void store_factor(SwizzledTile<Bf16, kFactorRows> (&factors)[kPieces], int row, int token,
                             float value) {
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
    const Bf16 piece = from_float<Bf16>(value);
    *factors[p].at(row, token) = piece;
    value -= to_float(piece);
  }
}

template <class T>
FLA_DEVICE void load_stage(Stage<T>& stage, const Sweep& sweep, const Job& job, int index) {
  constexpr int kChunks = kSegmentOf<T> / kChunk;
  const TokenRange range = job.tokens_of<T>(index);
  const int head = job.head_of(index), row = warp_index() % 4 * 16;
  const GlobalMatrix other = sweep.other.tokens(range, head);

  Pieces<kPiecesOf<T>> y[kChunks][1];
  Weights weights[kChunks][2];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    load_pieces<T>(y[c], other, c * kChunk + row, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = c * kChunk + row + lane_row(half);
      weights[c][half] = job.reverse ? Weights{0.0F, 0.0F} : Weights{1.0F, 1.0F};
      if (job.reverse && token < range.length) weights[c][half] = sweep.weights_of(range, head)[token];
    }
  }
  load_tiles<T>(stage.values, sweep.other_values.tokens(range, head).from(0, job.tile * kTileWidth), 0,
                kSegmentOf<T>);
  commit_copies();

#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    store_pieces<true>(stage.factors[c], kRowsY, row, y[c][0]);
    Accumulator weighted = join(y[c][0]);
    scale_rows(weighted, {weights[c][0].r, weights[c][1].r});
    store_pieces<true>(stage.factors[c], kRowsWeightedY, row, split<kPiecesOf<T>>(weighted));
    const int factor = kRowOne + lane_index() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float value = factor == kRowR ? weights[c][half].r : factor == kRowE ? weights[c][half].e : 1.0F;
      store_factor(stage.factors[c], factor, row + lane_row(half), value);
    }
  }
}

// One warp's slot of the state.
template <class T>
class Slot {
 public:
  static constexpr int kPieces = kPiecesOf<T>;

  FLA_DEVICE void add_total(const float* total) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sum(i) += total[i * kSummers + thread_index()];
  }

  FLA_DEVICE void store_total(float* total) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) total[i * kSummers + thread_index()] = sum(i);
  }

  FLA_DEVICE void add(const Stage<T>& stage) {
    const int slot = min(warp_index(), kSlots - 1), channel = lane_index() % 16;
    const bool constant = is_constant(slot, channel);
    const int first_row = constant ? kRowR : kRowsWeightedY + channel;
    const int second_row = constant || slot == 0 ? kRowOne : kRowsY + partner_channel(slot, channel);
#pragma unroll 1
    for (int c = 0; c < kSegmentOf<T> / kChunk; ++c) {
      Pieces<kPieces> phi[kTileBlocks];
#pragma unroll
      for (int step = 0; step < kTileBlocks; ++step) {
        phi[step] = multiply_elements(load_factor(stage.factors[c], first_row, 16 * step),
                                      load_factor(stage.factors[c], second_row, 16 * step));
        add_extra(phi[step], stage.factors[c], 16 * step);
      }
      multiply<Over::kRows, true>(values_, phi, stage.values, c * kChunk, 0);
    }
  }

  FLA_DEVICE void store(State<kPieces>& state, float scale) const {
    const int slot = warp_index();
    if (slot >= kSlots) return;
    const float weight[2] = {feature_weight(slot, 0, scale), feature_weight(slot, 8, scale)};
#pragma unroll
    for (int n = 0; n < kTileBlocks; n += 2) {
      Accumulator blocks[2] = {values_[n], values_[n + 1]};
      scale_rows(blocks, weight);
      const Pieces<kPieces> left = split<kPieces>(blocks[0]), right = split<kPieces>(blocks[1]);
#pragma unroll
      for (int p = 0; p < kPieces; ++p) {
        store_operands(dense_matrix(state.values[p], kFeatures, kTileWidth, kTileWidth), 16 * slot, 16 * n,
                       left.piece[p], right.piece[p]);
      }
    }
    if (lane_index() % 4 != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) state.moments.set(slot, lane_row(half), extra_[half]);
  }

 private:
  static constexpr int kSums = kTileBlocks * Accumulator::kSize + 2;
  static_assert(kSums * kSummers == Spans::kFloats);
  using Factors = SwizzledTile<Bf16, kFactorRows>[kPieces];

  FLA_DEVICE float& sum(int i) { return i < 2 ? extra_[i] : values_[(i - 2) / 8].x[(i - 2) % 8]; }

  static FLA_DEVICE Pieces<kPieces> load_factor(const Factors& factors, int row, int token) {
    Pieces<kPieces> a;
#pragma unroll
    for (int p = 0; p < kPieces; ++p)
      load_matrices(a.piece[p].r, factors[p].at(row, token + lane_index() / 16 * 8));
    return a;
  }

  FLA_DEVICE void add_extra(const Pieces<kPieces>& phi, const Factors& factors, int token) {
    float part[4] = {};
    for_each_pair<kPieces>([&](int i, int j) {
      mma_16x8x16<Bf16>(part, phi.piece[i].r,
                        as_vector<uint32_t>(factors[j].at(kRowE, token + Accumulator::column(0))),
                        as_vector<uint32_t>(factors[j].at(kRowE, token + Accumulator::column(4))));
    });
    extra_[0] += part[0];
    extra_[1] += part[2];
  }

  Accumulator values_[kTileBlocks] = {};
  float extra_[2] = {};
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) states_kernel(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const auto stage = [&](int i) -> Stage<T>& { return (&tile_memory<Stage<T>>())[i & (p.stages - 1)]; };
  const Sweep& sweep = p.sweep;
  if (kNeedsScaling<T> && sweep.is_done()) return;
  const Job job = find_job<T>(p);
  if (job.steps <= 0) return;

  // The barrier that publishes stage i also tells the producers that stage i - 1 has been read. With one
  // stage that takes a barrier of its own.
  if (warpgroup_index() == kSummers / kWarpgroupSize) {
    for (int i = 0; i < job.stages(); ++i) {
      load_stage(stage(i), sweep, job, i);
      wait_copies();
      publish_tiles();
      sync_named(1, kThreads);
      if (p.stages == 1) sync_named(1, kThreads);
    }
    return;
  }

  const int span_tokens = p.spans.segments * kSegmentOf<T>;
  const auto total_of = [&](int span) {
    return p.spans.totals +
           sweep.boundary(job.whole, (span + 1) * span_tokens, span_tokens, job.head, job.tile) *
               Spans::kFloats;
  };
  Slot<T> slot;
#pragma unroll 2
  for (int span = 0; span < (p.totals_only ? 0 : job.span); ++span) slot.add_total(total_of(span));
  for (int step = job.first_step, i = 0; step < job.first_step + job.steps; ++step) {
    for (int member = 0; member < job.members; ++member, ++i) {
      sync_named(1, kThreads);
      slot.add(stage(i));
      if (p.stages == 1) sync_named(1, kThreads);
    }
    if (!p.totals_only)
      slot.store(sweep.state<T>(job.whole, job.boundary_after(step), job.head, job.tile), sweep.scale);
  }
  if (p.totals_only) slot.store_total(total_of(job.span));
}

}  // namespace

void launch_states(DType dtype, const Sweep& sweep, const Spans& spans, bool reverse, Stream stream) {
  with_type(dtype, [&]<class T>(T) {
    if (sweep.sequences.tokens <= kSegmentOf<T>) return;
    const int stages = 2 * sizeof(Stage<T>) <= device_limits().shared_bytes ? 2 : 1;
    const Grid grid{sweep.sequences.chunk_slots(spans.segments * kSegmentOf<T>) * sweep.heads * sweep.tiles,
                    kThreads, stages * sizeof(Stage<T>)};
    if (spans.totals != nullptr)
      launch(states_kernel<T>, early(grid), stream, Params{sweep, spans, reverse, true, stages});
    launch(states_kernel<T>, early(grid), stream, Params{sweep, spans, reverse, false, stages});
  });
}

}  // namespace fla_verify::gpu::based_attention
