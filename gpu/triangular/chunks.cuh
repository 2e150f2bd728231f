// Chunks of C x C, stored [B, T, H, C], as a block of four warps sees them: 64 tokens make one square with 1,
// 2 or 4 chunks along its diagonal, and each warp has 16 rows of it.
#pragma once

#include <string>

#include "gpu/core/check.h"
#include "gpu/device/rows.cuh"
#include "gpu/device/sequences.cuh"
#include "gpu/triangular/inverse.cuh"

namespace fla_verify::gpu {

inline void check_chunk_size(const Checker& check, int64_t chunk_size) {
  if (chunk_size == 16 || chunk_size == 32 || chunk_size == 64) return;
  check.unsupported("A's last axis, the chunk size, is " + std::to_string(chunk_size) + ".",
                    "the kernel tiles 64 tokens with whole 16x16 blocks.",
                    "use a chunk size of 16, 32 or 64.");
}

struct SyncBlock {
  FLA_DEVICE void operator()() const { sync_block(); }
};

// The blocks of the square's columns that the warp's chunk covers.
struct ChunkSpan {
  int first, end;

  FLA_DEVICE explicit ChunkSpan(int chunk_size)
      : first(warp_index() & -(chunk_size / 16)), end(first + chunk_size / 16) {}

  FLA_DEVICE bool covers(int block) const { return block >= first && block < end; }
  FLA_DEVICE bool covers_lower(int block) const { return block >= first && block <= warp_index(); }
};

// The strictly lower part of the warp's rows. The blocks to the right of the diagonal are not read.
FLA_DEVICE void load_lower(BlockRow& row, const GlobalMatrix& chunks, const ChunkSpan& span) {
  with_type(chunks.dtype, [&]<class T>(T) {
#pragma unroll
    for (int b = 0; b < kSquareBlocks; ++b) {
      row[b] = span.covers_lower(b) ? load_rows<T>(chunks, 16 * warp_index(), 16 * (b - span.first))
                                    : Accumulator{};
    }
  });
#pragma unroll
  for (int b = 0; b < kSquareBlocks; ++b) {
    if (b == warp_index()) keep_strictly_lower(row[b]);
  }
}

FLA_DEVICE void store_chunk_rows(const GlobalMatrix& chunks, const BlockRow& row, const ChunkSpan& span) {
  with_type(chunks.dtype, [&]<class T>(T) {
    if (chunks.columns == kSquareSize) {
      store_rows<T>(chunks, 16 * warp_index(), 0, row);
      return;
    }
#pragma unroll
    for (int b = 0; b < kSquareBlocks; ++b) {
      if (span.covers(b)) store_rows<T>(chunks, 16 * warp_index(), 16 * (b - span.first), row[b]);
    }
  });
}

// Puts the warp's rows, up to the diagonal block, where the inverse expects them.
FLA_DEVICE void stage_lower(Square& square, const BlockRow& row, const ChunkSpan& span) {
#pragma unroll
  for (int b = 0; b < kSquareBlocks; ++b) {
    if (span.covers_lower(b)) store_block(square, 16 * warp_index(), 16 * b, row[b]);
  }
  sync_warp();
}

}  // namespace fla_verify::gpu
