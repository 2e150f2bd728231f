// The pass of a block of queries over the blocks before it, which path_attn and path_fwd_stage share.
#pragma once

#include <span>
#include <vector>

#include "reference/core/tape.h"

namespace fla_verify::path {

// Keys carried to the right edge of their block, and the block's transform x -> x - (x w1^T) w2. All three
// are already rounded.
struct KeyBlock {
  Chunk tokens;
  Var k, w1, w2;
};

// x.k_j for each of the blocks, in their order. The queries x stand at the right edge of the last, and are
// carried back through one block after another. They stay in fp32; only their uses are rounded.
// `first_query` keeps one block of queries' noise apart from another's.
std::vector<Var> scores_with_earlier(Var x, Index first_query, std::span<const KeyBlock> blocks);

// The sums of a softmax, relative to exp(top).
struct Attention {
  Var numerator, total;
};

Attention attend(Var logits, Var top, Var v);

}  // namespace fla_verify::path
