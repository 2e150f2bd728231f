// The reverse scan fused with the gradients, for heads with one gate for each token.
#pragma once

#include "gpu/recurrences/chunked/schedule.cuh"

namespace fla_verify::gpu::chunked {

// It rounds each head's dq and dk before a group's sum, which would cost a larger group too many digits.
inline bool can_fuse_reverse(const Problem& p) {
  return p.is_bf16() && p.x_tiles == kFusedTiles && p.y_tiles == kFusedTiles && p.x.group <= 2;
}

FusionRule reverse_fusion_rule(const Problem& problem);

inline int64_t progress_counters(const Problem& p) { return p.scan_blocks() + 1; }

// Once the segments' starts are there. `progress` is memory for that many counters.
void scan_and_find_gradients(const Problem& problem, int* progress, Stream stream);

}  // namespace fla_verify::gpu::chunked
