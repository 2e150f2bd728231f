// Brings all rows of each record of a trace to the same units, in place: see trace_units.cuh.
//
// Ownership
//   Block: one record.  Warp: the same row of blocks in each of its Squares.
#include "gpu/chunked/trace_units.cuh"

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
  TraceUnits* units = trace.units_of(record.index, p.y_panels);
  const CommonUnits common(units, p.y_blocks);
  if (!common.differ) return;

#pragma unroll 1
  for (int block = warp_index(); block < p.y_blocks; block += kSide) {
    const TraceUnits own = units[block];
    const int y_panel = block / kSide;
    convert_rows(trace.tokens[record.index * p.y_panels + y_panel], warp_index(), own.tokens,
                 common.largest.tokens);
#pragma unroll 1
    for (int panel = 0; panel < p.x_panels; ++panel) {
      convert_rows(trace.memories[(record.index * p.x_panels + panel) * p.y_panels + y_panel], warp_index(),
                   own.memory, common.largest.memory);
    }
  }
  sync_block();
  if (thread_index() == 0) units[0] = common.largest;
}

}  // namespace

void unify_units(const Problem& problem, const Trace& trace, Stream stream) {
  if (trace.units != nullptr)
    launch(unify_kernel, {problem.records(), kChunkThreads}, stream, {problem, trace});
}

}  // namespace fla_verify::gpu::chunked
