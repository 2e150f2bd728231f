// Cuts the scans of a few long sequences into segments that run side by side, exactly.
//
// A segment maps the memory that it starts from to  M F + E.  Rows of M never meet, so one scan finds both:
// rows that start from zero give E, and X more rows that start from the identity and are given no contents
// give F. The kernel here then chains the segments in fp32, and a second scan runs each from its true start.
//
// Ownership
//   Block: 4 rows of one (sequence, head), through all its segments. It replaces each E by that segment's
//   start. Thread: one column.
#include "gpu/chunked/segments.cuh"

#include <algorithm>

#include "gpu/core/runtime.h"

namespace fla_verify::gpu::chunked {
namespace {

// The two scans do three times the work of one, so a few segments, or short ones, do not pay. The number of
// blocks is Hopper's, and is fixed so that sizes and results do not depend on the GPU.
constexpr int kFewestSegments = 4, kMostSegments = 16;
constexpr int kFewestChunks = 8;
constexpr int kBlocksToFill = 132;
constexpr int kRowsInScanBlock = 128;

constexpr int kRows = 4;
constexpr int kThreads = kMaxHeadSize;

struct ChainShared {
  float4 columns[kThreads];
};

__global__ void __launch_bounds__(kThreads) chain_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_memory<ChainShared>();
  const Segments& segments = p.segments;
  const int groups = 16 * p.y_blocks / kRows, row = block_index() % groups * kRows, column = thread_index();
  const int head = block_index() / groups % p.heads, sequence = block_index() / groups / p.heads;
  const int width = segments.summaries.columns;
  const int64_t slot = p.slots.of(sequence);

  float memory[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r)
    memory[r] = slot < 0 ? 0.0F : p.first.state(slot, head).load(row + r, column);
  for (int segment = 0; segment < segments.count; ++segment) {
    const bool last = segment + 1 == segments.count;
    auto* summary = reinterpret_cast<float*>(segments.of(sequence, segment, head).data) + column;
    sync_block();
    shared.columns[column] = {memory[0], memory[1], memory[2], memory[3]};
    sync_block();
    if (column >= width) continue;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float start = memory[r];
      if (!last) memory[r] = summary[(row + r) * width];
      summary[(row + r) * width] = start;
    }
    if (last) break;
    const float* transition = summary + 16 * p.y_blocks * width;
#pragma unroll 16
    for (int k = 0; k < width; ++k) {
      const float4 start = shared.columns[k];
      const float f = transition[k * width];
      memory[0] = fmaf(start.x, f, memory[0]);
      memory[1] = fmaf(start.y, f, memory[1]);
      memory[2] = fmaf(start.z, f, memory[2]);
      memory[3] = fmaf(start.w, f, memory[3]);
    }
  }
}

}  // namespace

Segments plan_segments(Arena& arena, const Problem& p) {
  const int chunks = ceil_div(p.sequences.tokens, kChunk), width = round_up(p.x.tensor.columns, 16);
  const int rows = 16 * p.y_blocks + width;
  const int64_t blocks = int64_t{p.sequences.count} * p.heads * ceil_div(rows, kRowsInScanBlock);
  const int room = blocks == 0 ? 0 : static_cast<int>(kBlocksToFill / blocks);
  const int count = std::min({kMostSegments, room, chunks / kFewestChunks});
  if (count < kFewestSegments) return {.count = 1, .chunks = chunks};
  const int64_t total = int64_t{p.sequences.count} * count;
  void* data = arena.take<float>(total * p.heads * rows * width);
  return {count, ceil_div(chunks, count), dense(data, DType::kFp32, {total, p.heads, rows, width})};
}

void chain_segments(const Problem& p, Stream stream) {
  const int64_t blocks = int64_t{p.sequences.count} * p.heads * (16 * p.y_blocks / kRows);
  launch(chain_kernel, {blocks, kThreads, sizeof(ChainShared)}, stream, p);
}

}  // namespace fla_verify::gpu::chunked
