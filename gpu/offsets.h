#pragma once

#include "gpu/tensor.h"

namespace fla_verify::gpu {

// Throws an Error that names the first wrong offset, unless `cu_seqlens` starts at 0, never decreases and
// ends at or before `tokens`. The kernels only clamp broken offsets, so call this where they come from
// outside. Unlike a kernel it copies to the host and waits for `stream`, and so cannot be captured in a
// graph.
void validate_offsets(const Input& cu_seqlens, int64_t tokens, Stream stream);

}  // namespace fla_verify::gpu
