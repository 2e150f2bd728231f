// In fp16 each warp of a scan rounds its 16 rows of a trace with scale factors of its own, since finding
// common ones would lengthen the chain from chunk to chunk. The kernels that read a trace sum over those
// rows, so the rows are first brought to the largest scale factor of their record. Nearly always all scale
// factors are 1, and nothing is done.
#pragma once

#include "gpu/device/scaling.cuh"
#include "gpu/recurrences/chunked/problem.cuh"

namespace fla_verify::gpu::chunked {

// What the warps that will convert one record's rows agree on.
struct CommonScaling {
  TraceScaling largest;
  bool differ;

  FLA_DEVICE CommonScaling(const TraceScaling* of_blocks, int y_blocks) {
    const TraceScaling some = of_blocks[min(lane_index(), y_blocks - 1)];
    largest = {warp_largest(some.tokens), warp_largest(some.memory)};
    differ = ballot(some.tokens != largest.tokens || some.memory != largest.memory) != 0;
  }
};

// A warp converts one row of blocks.
FLA_DEVICE void convert_rows(Square& square, int row, float scale_factor, float new_scale_factor) {
  if (scale_factor == new_scale_factor) return;
  OperandA<Fp16> blocks[kSide];
#pragma unroll
  for (int c = 0; c < kSide; ++c) blocks[c] = square.at(row, c).get<Fp16>();
#pragma unroll
  for (int c = 0; c < kSide; ++c)
    square.at(row, c).put(to_a<Fp16>(to_accumulator(blocks[c]) * (scale_factor * inverse(new_scale_factor))));
}

}  // namespace fla_verify::gpu::chunked
