#include "reference/operators/path_attn/blocks.h"

namespace fla_verify::path {

std::vector<Var> scores_with_earlier(Var x, Index first_query, std::span<const KeyBlock> blocks) {
  std::vector<Var> scores(blocks.size());
  for (Index b = std::ssize(blocks) - 1; b >= 0; --b) {
    const KeyBlock& block = blocks[b];
    x.tape->begin_chunk({(first_query << 24) + block.tokens.begin, block.tokens.size});
    const Var used = round(x);
    scores[b] = matmul(used, transpose(block.k));
    if (b > 0) x = x - round_cotangent(matmul(round(matmul(used, transpose(block.w1))), block.w2));
  }
  return scores;
}

Attention attend(Var logits, Var top, Var v) {
  const Var p = exp(logits - top);
  return {matmul(round(p), v), row_sums(p)};
}

}  // namespace fla_verify::path
