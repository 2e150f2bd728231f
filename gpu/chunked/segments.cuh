#pragma once

#include "gpu/chunked/problem.cuh"
#include "gpu/core/check.h"

namespace fla_verify::gpu::chunked {

// One segment, unless cutting the scans pays.
Segments plan_segments(Arena& arena, const Problem& problem);

// From each segment's summary to its start.
void chain_segments(const Problem& problem, Stream stream);

}  // namespace fla_verify::gpu::chunked
