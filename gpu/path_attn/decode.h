// One more token of path_attn, for each of B sequences: its transform is applied to the cached keys in place,
// its key, value and gate are appended, and its query attends to the cache.
//
// After a prefill, k_cache is what path_attn wrote, and v_cache and g_cache are the prefill's v and g.
#pragma once

#include <optional>

#include "gpu/error.h"
#include "gpu/tensor.h"

namespace fla_verify::gpu {

// Any mix of float types works. A 16-bit k_cache is rounded again at every step; an fp32 one is not.
struct PathDecodeArgs {
  Input q;         // [B, 1, HQ, K], K <= 128
  Input k;         // [B, 1, H, K]
  Input v;         // [B, 1, H, V], V <= 128
  Input w;         // [B, 1, H, K]
  Input beta;      // [B, 1, H]
  Input g;         // [B, 1, HQ], optional
  Output k_cache;  // [B, S, H, K], with room for S tokens
  Output v_cache;  // [B, S, H, V]
  Output g_cache;  // [B, S, HQ], given exactly when g is
  Output o;        // [B, 1, HQ, V]
  Output lse;      // [B, 1, HQ], fp32, optional

  // How many tokens each sequence has cached before this one: `lengths` [B] on the device if given, and else
  // `length`. The step does not advance them. An entry of `lengths` outside [0, S) marks padding, whose
  // caches are left alone and whose outputs are zero.
  Input lengths;
  int64_t length = 0;

  std::optional<float> scale;  // K^-1/2 if absent
};

// Throws the Error that the call would, without launching anything.
void check(const PathDecodeArgs& args);

// The same for every length.
size_t workspace_bytes(const PathDecodeArgs& args);

void path_attn_decode(const PathDecodeArgs& args, const Workspace& workspace, Stream stream);

}  // namespace fla_verify::gpu
