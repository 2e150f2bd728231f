// Brings all rows of each record of a trace to the same scale factors, in place: see trace_scaling.cuh.
//
// Ownership
//   Block: one record.  Warp: the same row of blocks in each of its Squares.
#include "gpu/recurrences/chunked/trace_scaling.cuh"

#include "gpu/core/runtime.h"

namespace fla_verify::gpu::chunked {
namespace {

struct UnifyParams {
  Problem problem;
  Trace trace;
};

__global__ void __launch_bounds__(kChunkThreads) unify_kernel(const __grid_constant__ UnifyParams launch) {
  const Problem& p = launch.problem;
  const Trace& trace = launch.trace;
  if (p.forward_only && p.fusion.on()) return;  // no trace was written
  const Record record(p);
  if (record.idle()) return;
  TraceScaling* scale_factors = trace.scaling_of(record.index, p.y_tiles);
  const CommonScaling common(scale_factors, p.y_blocks);
  if (!common.differ) return;

#pragma unroll 1
  for (int block = warp_index(); block < p.y_blocks; block += kSide) {
    const TraceScaling own = scale_factors[block];
    const int y_tile = block / kSide;
    convert_rows(trace.tokens[record.index * p.y_tiles + y_tile], warp_index(), own.tokens,
                 common.largest.tokens);
#pragma unroll 1
    for (int tile = 0; tile < p.x_tiles; ++tile) {
      convert_rows(trace.memories[(record.index * p.x_tiles + tile) * p.y_tiles + y_tile], warp_index(),
                   own.memory, common.largest.memory);
    }
  }
  sync_block();
  if (thread_index() == 0) scale_factors[0] = common.largest;
}

}  // namespace

void unify_scaling(const Problem& problem, const Trace& trace, Stream stream) {
  if (trace.scale_factors != nullptr)
    launch(unify_kernel, {problem.records(), kChunkThreads}, stream, {problem, trace});
}

}  // namespace fla_verify::gpu::chunked
