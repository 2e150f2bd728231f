// Chains or joins the segments of a sequence, in fp32: see segments.cuh.
//
// Ownership
//   Block:  some rows of one (sequence, head), through all its segments.
//   Thread: 4 rows of one column, in a block of 4 rows. Every block reads all of F, so where there are enough
//           rows to fill the GPU it takes 8 rows of 4 columns, in a block of 32.
#include "gpu/recurrences/chunked/segments.cuh"

#include <algorithm>

#include "gpu/core/runtime.h"

namespace fla_verify::gpu::chunked {
namespace {

// Short segments do not pay.
constexpr int kMostSegments = 16;
constexpr int kFewestChunks = 8;
constexpr int kFewestChunksForFusion = 32;
constexpr int kRowsInScanBlock = 128;

constexpr int kThreads = kMaxHeadSize;
constexpr int kBatch = 64;  // the elements of F that a thread loads at once

// A thread's part of a memory, or of a summary.
template <int kRows, int kColumns>
class Part {
 public:
  static constexpr int kRowsInBlock = kRows * kColumns;

  struct Shared {
    alignas(16) float rows[kRowsInBlock][kThreads];
  };

  // Of a matrix with so many rows, which several blocks share.
  FLA_DEVICE Part(const Problem& p, int block, int rows)
      : group_(thread_index() / (threads(p) / kColumns)),
        row_(kRowsInBlock * block + kRows * group_),
        column_(thread_index() % (threads(p) / kColumns) * kColumns),
        live_(row_ < rows && column_ < summary_columns(p)) {}

  static FLA_HOST_DEVICE int threads(const Problem& p) { return round_up(summary_columns(p), kBatch); }
  static FLA_HOST_DEVICE int blocks(int rows) { return ceil_div(rows, kRowsInBlock); }

  FLA_DEVICE void load_state(const GlobalMatrix& state) {
    StoredNumber stored[kRows * kColumns];
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int row = row_ + i / kColumns, column = column_ + i % kColumns;
      stored[i] = {state.data + state.offset(row, column) * element_bytes(state.dtype), state.dtype,
                   state.contains(row, column)};
    }
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i)
      values_[i / kColumns].x[i % kColumns] = stored[i].get(state.dtype);
  }

  // Without the padding of E and of F.
  FLA_DEVICE void store_joined(const Problem& p, GlobalMatrix joined) const {
    if (!in_transition(p)) joined.rows = p.y.tensor.columns;
    joined.dtype = DType::kFp32;  // as a constant
    const int first = in_transition(p) ? row_ - 16 * p.y_blocks + p.y.tensor.columns : row_;
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i)
      joined.store(first + i / kColumns, column_ + i % kColumns, values_[i / kColumns].x[i % kColumns]);
  }

  FLA_DEVICE void load(const GlobalMatrix& summary, bool wanted = true) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) values_[r] = live_ && wanted ? run_at(summary, row_ + r) : Run{};
  }

  FLA_DEVICE void store(const GlobalMatrix& summary) const {
#pragma unroll
    for (int r = 0; live_ && r < kRows; ++r) run_at(summary, row_ + r) = values_[r];
  }

  // M <- M F + E. Rows that belong to an earlier F are only multiplied.
  FLA_DEVICE void pass(const Problem& p, const GlobalMatrix& summary) {
    const Part start = *this;
    load(summary, !in_transition(p));
    const GlobalMatrix transition = summary.from(16 * p.y_blocks);
    p.corrects ? add_product(start, transition) : add_decayed(start, transition);
  }

 private:
  struct alignas(sizeof(float) * kColumns) Run {
    float x[kColumns];
  };

  FLA_DEVICE bool in_transition(const Problem& p) const { return row_ >= 16 * p.y_blocks; }

  FLA_DEVICE Run& run_at(const GlobalMatrix& summary, int row) const {
    return as_vector<Run>(reinterpret_cast<float*>(in_global_memory(summary.data)) +
                          (row * summary.columns + column_));
  }

  // A linear rule's F is diagonal.
  FLA_DEVICE void add_decayed(const Part& start, const GlobalMatrix& transition) {
#pragma unroll
    for (int c = 0; live_ && c < kColumns; ++c) {
      const float decay = run_at(transition, column_ + c).x[c];
#pragma unroll
      for (int r = 0; r < kRows; ++r) values_[r].x[c] = fmaf(start.values_[r].x[c], decay, values_[r].x[c]);
    }
  }

  FLA_DEVICE void add_product(const Part& start, const GlobalMatrix& transition) {
    constexpr int kAtOnce = kBatch / kColumns;
    auto* const rows = shared_memory<Shared>().rows + kRows * group_;
    sync_block();
#pragma unroll
    for (int r = 0; r < kRows; ++r) as_vector<Run>(rows[r] + column_) = start.values_[r];
    sync_block();
#pragma unroll 1
    for (int done = 0; live_ && done < transition.columns; done += kAtOnce) {
      Run f[kAtOnce] = {};
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (k % 16 == 0 && done + k >= transition.columns) break;
        f[k] = run_at(transition, done + k);
      }
#pragma unroll
      for (int n = 0; n < kAtOnce / 4 * kRows; ++n) {
        const int k = n / kRows * 4, r = n % kRows;
        alignas(16) float m[4];
        as_vector<float4>(m) = as_vector<float4>(rows[r] + done + k);
#pragma unroll
        for (int i = 0; i < 4 * kColumns; ++i) {
          float& sum = values_[r].x[i % kColumns];
          sum = fmaf(m[i / kColumns], f[k + i / kColumns].x[i % kColumns], sum);
        }
      }
    }
  }

  int group_, row_, column_;
  bool live_;
  Run values_[kRows] = {};
};

using SmallPart = Part<4, 1>;
using LargePart = Part<8, 4>;

// Replaces each E by that segment's start.
template <class Own>
__global__ void __launch_bounds__(kThreads, std::is_same_v<Own, SmallPart> ? 2 : 1)
    chain_kernel(const __grid_constant__ Problem p) {
  const int rows = 16 * p.y_blocks, blocks = Own::blocks(rows), head = block_index() / blocks % p.heads;
  const Segment second = Segment::after_cut(p, block_index() / blocks / p.heads);
  if (!second.exists() || second.index != 1) return;
  const int64_t slot = p.slots.source(second.sequence, p.slots.of(second.sequence));
  Own memory(p, block_index() % blocks, rows);
  if (slot >= 0) memory.load_state(p.first.state(slot, head));
  for (int segment = 0; segment < second.count; ++segment) {
    const GlobalMatrix summary = second.summary(p, segment, head);
    const Own start = memory;
    if (segment + 1 < second.count) memory.pass(p, summary);
    start.store(summary);
  }
}

struct JoinParams {
  Problem problem;
  OpenEnds ends;
  GlobalTensor joined;
  int rows;  // with their padding
};

template <class Own>
__global__ void __launch_bounds__(kThreads, std::is_same_v<Own, SmallPart> ? 2 : 1)
    join_kernel(const __grid_constant__ JoinParams launch) {
  const Problem& p = launch.problem;
  const int blocks = Own::blocks(launch.rows);
  const int head = block_index() / blocks % p.heads, number = block_index() / blocks / p.heads;
  const Segment first(p, launch.ends.sequence(p, number));
  const auto summary = [&](int segment) {
    return segment + 1 < first.count ? first.summary(p, segment, head)
                                     : launch.ends.summaries.state(number, head);
  };
  Own part(p, block_index() % blocks, launch.rows);
  part.load(summary(0));
  for (int segment = 1; segment < first.count; ++segment) part.pass(p, summary(segment));
  part.store_joined(p, launch.joined.state(number, head));
}

template <class Params>
void launch_on_rows(void (*small)(Params), void (*large)(Params), const Problem& p, int64_t sequences,
                    int rows, Stream stream, const Params& params) {
  const int64_t matrices = sequences * p.heads;
  if (4 * int64_t{p.heads} * LargePart::blocks(rows) >= 3 * kBlocksToFill) {
    launch(large, {matrices * LargePart::blocks(rows), LargePart::threads(p), sizeof(LargePart::Shared)},
           stream, params);
  } else {
    launch(small, {matrices * SmallPart::blocks(rows), SmallPart::threads(p), sizeof(SmallPart::Shared)},
           stream, params);
  }
}

GlobalTensor take_summaries(Arena& arena, const Problem& p, int64_t count) {
  void* data = arena.take<float>(count * p.heads * summary_rows(p) * summary_columns(p));
  return dense(data, DType::kFp32, {count, p.heads, summary_rows(p), summary_columns(p)});
}

}  // namespace

OpenEnds take_open_ends(Arena& arena, const Problem& p, const Input& sequences) {
  if (!sequences) return {};
  return {sequences, static_cast<int>(sequences.shape[0]), take_summaries(arena, p, sequences.shape[0])};
}

Segments plan_segments(Arena& arena, const Problem& p, const OpenEnds& ends, bool for_fusion) {
  const int64_t tokens = p.sequences.tokens, batch = p.sequences.packed() ? 1 : p.sequences.count;
  const auto blocks_for = [&](int rows) { return int64_t{p.heads} * ceil_div(rows, kRowsInScanBlock); };
  const int64_t blocks = blocks_for(summary_rows(p));
  if (p.sequences.count == 0 || blocks == 0 || blocks > kBlocksToFill) return {};
  const int64_t chunks = ceil_div(tokens, kChunk);
  const auto chunks_to_fill = [&](int64_t blocks_in_segment) {
    return std::max({ceil_div(batch * chunks, kBlocksToFill / blocks_in_segment),
                     ceil_div(chunks, kMostSegments), int64_t{kFewestChunks}});
  };
  const int64_t coarse = chunks_to_fill(blocks), fine = chunks_to_fill(blocks_for(16 * p.y_blocks));
  const bool finer =
      (for_fusion && fine >= kFewestChunksForFusion) || (ends.count > 0 && chunks <= kUncutSegments * coarse);
  const int64_t length = kChunk * (finer ? fine : coarse);
  if (tokens <= kUncutSegments * length) return {};
  const int64_t cuts = (batch * tokens - 1) / length;
  return {static_cast<int>(length), static_cast<int>(cuts),
          take_summaries(arena, p, cuts + cuts / kUncutSegments + 1)};
}

void join_segments(const Problem& p, const OpenEnds& ends, const Output& summaries, Stream stream) {
  const int rows = summaries.shape[2] > p.y.tensor.columns ? summary_rows(p) : 16 * p.y_blocks;
  launch_on_rows(join_kernel<SmallPart>, join_kernel<LargePart>, p, ends.count, rows, stream,
                 {p, ends, summaries, rows});
}

void chain_segments(const Problem& p, Stream stream) {
  launch_on_rows(chain_kernel<SmallPart>, chain_kernel<LargePart>, p, p.segments.cuts, 16 * p.y_blocks,
                 stream, p);
}

}  // namespace fla_verify::gpu::chunked
