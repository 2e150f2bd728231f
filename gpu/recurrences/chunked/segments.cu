// Chains or joins the segments of a sequence, in fp32: see segments.cuh.
//
// Ownership
//   Block:  4 or 16 rows of one (sequence, head), through all its segments.
//   Thread: one column.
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
constexpr int kBatch = 64;

// Every block reads all of F. So it takes more rows where enough heads are left to fill the GPU.
constexpr int kFewRows = 4;
constexpr int kManyRows = 16;
constexpr int kFewestHeadsForManyRows = 16;

template <int kRows>
struct ChainShared {
  float4 columns[kThreads][kRows / 4];
};

// A block's rows of a memory, or of a summary.
template <int kRows>
struct Rows {
  int first;
  float values[kRows] = {};

  FLA_DEVICE void load(const GlobalMatrix& matrix) {
    StoredNumber stored[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int64_t offset = matrix.offset(first + r, thread_index()) * element_bytes(matrix.dtype);
      stored[r] = {matrix.data + offset, matrix.dtype, matrix.contains(first + r, thread_index())};
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) values[r] = stored[r].get(matrix.dtype);
  }

  FLA_DEVICE void store(const GlobalMatrix& matrix) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) matrix.store(first + r, thread_index(), values[r]);
  }

  // M <- M F + E. Rows past those of E belong to an earlier F, and are only multiplied.
  FLA_DEVICE void pass(const Problem& p, const GlobalMatrix& segment) {
    constexpr int kAtOnce = kRows == kFewRows ? kBatch : kBatch / 2;
    auto& [columns] = shared_memory<ChainShared<kRows>>();
    const int column = thread_index(), width = summary_columns(p);
    sync_block();
#pragma unroll
    for (int r = 0; r < kRows; r += 4)
      columns[column][r / 4] = {values[r], values[r + 1], values[r + 2], values[r + 3]};
    sync_block();
    if (column >= width) return;
    const float* summary = reinterpret_cast<const float*>(in_global_memory(segment.data)) + column;
#pragma unroll
    for (int r = 0; r < kRows; ++r) values[r] = first < 16 * p.y_blocks ? summary[(first + r) * width] : 0.0F;
    const float* transition = summary + 16 * p.y_blocks * width;
#pragma unroll 1
    for (int done = 0; done < width; done += kAtOnce) {
      float f[kAtOnce] = {};  // all on their way at once
#pragma unroll
      for (int block = 0; block < kAtOnce; block += 16) {
        if (done + block >= width) break;
        const float* rows = transition + (done + block) * width;
#pragma unroll
        for (int k = 0; k < 16; ++k) f[block + k] = rows[int64_t{k} * width];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kRows; i += 4) {
        const int k = i / kRows, r = i % kRows;
        const float4 start = columns[done + k][r / 4];
        values[r] = fmaf(start.x, f[k], values[r]);
        values[r + 1] = fmaf(start.y, f[k], values[r + 1]);
        values[r + 2] = fmaf(start.z, f[k], values[r + 2]);
        values[r + 3] = fmaf(start.w, f[k], values[r + 3]);
      }
    }
  }
};

// Replaces each E by that segment's start.
template <int kRows>
__global__ void __launch_bounds__(kThreads, 2) chain_kernel(const __grid_constant__ Problem p) {
  const int groups = 16 * p.y_blocks / kRows, head = block_index() / groups % p.heads;
  const Segment second = Segment::after_cut(p, block_index() / groups / p.heads);
  if (!second.exists() || second.index != 1) return;
  const int64_t slot = p.slots.source(second.sequence, p.slots.of(second.sequence));
  Rows<kRows> memory{block_index() % groups * kRows};
  if (slot >= 0) memory.load(p.first.state(slot, head));
  for (int segment = 0; segment < second.count; ++segment) {
    const GlobalMatrix summary = second.summary(p, segment, head);
    const Rows<kRows> start = memory;
    if (segment + 1 < second.count) memory.pass(p, summary);
    start.store(summary);
  }
}

struct JoinParams {
  Problem problem;
  OpenEnds ends;
  GlobalTensor joined;
  int groups;  // of rows
};

template <int kRows>
__global__ void __launch_bounds__(kThreads, 2) join_kernel(const __grid_constant__ JoinParams launch) {
  const Problem& p = launch.problem;
  const int head = block_index() / launch.groups % p.heads, number = block_index() / launch.groups / p.heads;
  const Segment first(p, launch.ends.sequence(p, number));
  const auto summary = [&](int segment) {
    return segment + 1 < first.count ? first.summary(p, segment, head)
                                     : launch.ends.summaries.state(number, head);
  };
  Rows<kRows> rows{block_index() % launch.groups * kRows};
  rows.load(summary(0));
  for (int segment = 1; segment < first.count; ++segment) rows.pass(p, summary(segment));
  GlobalMatrix joined = launch.joined.state(number, head);
  if (rows.first < 16 * p.y_blocks) {
    joined.rows = p.y.tensor.columns;
  } else {
    rows.first -= 16 * p.y_blocks - p.y.tensor.columns;
  }
  rows.store(joined);
}

int rows_in_block(const Problem& p) { return p.heads < kFewestHeadsForManyRows ? kFewRows : kManyRows; }

Grid grid_of(const Problem& p, int64_t sequences, int groups) {
  return {sequences * p.heads * groups, round_up(summary_columns(p), kBatch), sizeof(ChainShared<kManyRows>)};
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
  const int groups = rows / rows_in_block(p);
  launch(rows_in_block(p) == kFewRows ? join_kernel<kFewRows> : join_kernel<kManyRows>,
         grid_of(p, ends.count, groups), stream, {p, ends, summaries, groups});
}

void chain_segments(const Problem& p, Stream stream) {
  launch(rows_in_block(p) == kFewRows ? chain_kernel<kFewRows> : chain_kernel<kManyRows>,
         grid_of(p, p.segments.cuts, 16 * p.y_blocks / rows_in_block(p)), stream, p);
}

}  // namespace fla_verify::gpu::chunked
