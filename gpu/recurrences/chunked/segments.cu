// Chains the segments of each sequence that is cut, in fp32: see segments.cuh.
//
// Ownership
//   Block:  4 rows of one (sequence, head), through all its segments. It replaces each E by that segment's
//           start.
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

constexpr int kRows = 4;
constexpr int kBatch = 64;
constexpr int kThreads = kMaxHeadSize;

struct ChainShared {
  float4 columns[kThreads];
};

__global__ void __launch_bounds__(kThreads, 2) chain_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_memory<ChainShared>();
  const int groups = 16 * p.y_blocks / kRows, row = block_index() % groups * kRows, column = thread_index();
  const int head = block_index() / groups % p.heads, width = p.segments.summaries.columns;
  const Segment second = Segment::after_cut(p, block_index() / groups / p.heads);
  if (!second.exists() || second.index != 1) return;
  const int64_t slot = p.slots.source(second.sequence, p.slots.of(second.sequence));

  float memory[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r)
    memory[r] = slot < 0 ? 0.0F : p.first.state(slot, head).load(row + r, column);
  for (int segment = 0; segment < second.count; ++segment) {
    const bool last = segment + 1 == second.count;
    auto* summary = reinterpret_cast<float*>(second.summary(p, segment, head).data) + column;
    sync_block();
    shared.columns[column] = {memory[0], memory[1], memory[2], memory[3]};
    sync_block();
    if (column >= width) continue;
    float next[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!last) next[r] = summary[(row + r) * width];
    }
    const float* transition = summary + 16 * p.y_blocks * width;
#pragma unroll 1
    for (int first = 0; !last && first < width; first += kBatch) {
      float f[kBatch] = {};  // all on their way at once
#pragma unroll
      for (int block = 0; block < kBatch; block += 16) {
        if (first + block >= width) break;
        const float* rows = transition + (first + block) * width;
#pragma unroll
        for (int k = 0; k < 16; ++k) f[block + k] = rows[int64_t{k} * width];
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const float4 start = shared.columns[first + k];
        next[0] = fmaf(start.x, f[k], next[0]);
        next[1] = fmaf(start.y, f[k], next[1]);
        next[2] = fmaf(start.z, f[k], next[2]);
        next[3] = fmaf(start.w, f[k], next[3]);
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      summary[(row + r) * width] = memory[r];
      memory[r] = next[r];
    }
  }
}

}  // namespace

Segments plan_segments(Arena& arena, const Problem& p, bool for_fusion) {
  const int width = round_up(p.x.tensor.columns, 16), rows = 16 * p.y_blocks + width;
  const int64_t tokens = p.sequences.tokens, batch = p.sequences.packed() ? 1 : p.sequences.count;
  const int64_t blocks = int64_t{p.heads} * ceil_div(rows, kRowsInScanBlock);
  if (p.sequences.count == 0 || blocks == 0 || blocks > kBlocksToFill) return {};
  const int64_t chunks = ceil_div(tokens, kChunk);
  const auto chunks_to_fill = [&](int64_t blocks_in_segment) {
    return std::max({ceil_div(batch * chunks, kBlocksToFill / blocks_in_segment),
                     ceil_div(chunks, kMostSegments), int64_t{kFewestChunks}});
  };
  const bool finer = for_fusion && chunks_to_fill(p.heads) >= kFewestChunksForFusion;
  const int64_t length = kChunk * chunks_to_fill(finer ? p.heads : blocks);
  if (tokens <= kUncutSegments * length) return {};
  const int64_t cuts = (batch * tokens - 1) / length, count = cuts + cuts / kUncutSegments + 1;
  void* data = arena.take<float>(count * p.heads * rows * width);
  return {static_cast<int>(length), static_cast<int>(cuts),
          dense(data, DType::kFp32, {count, p.heads, rows, width})};
}

void chain_segments(const Problem& p, Stream stream) {
  const int64_t blocks = int64_t{p.segments.cuts} * p.heads * (16 * p.y_blocks / kRows);
  const int threads = round_up(p.segments.summaries.columns, kBatch);
  launch(chain_kernel, {blocks, threads, sizeof(ChainShared)}, stream, p);
}

}  // namespace fla_verify::gpu::chunked
