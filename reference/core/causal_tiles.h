// Cuts the pairs of a query i and a key j <= i into rectangles that fit in cache. No tile holds a pair with
// j > i, so nothing is masked, and not even a NaN passes from a token to an earlier one.
#pragma once

#include <algorithm>
#include <vector>

#include "reference/core/tape.h"

namespace fla_verify {

struct CausalTile {
  Chunk queries, keys;
};

// The tiles of one block of queries: `width` keys at a time before the block, then a strip for each query
// within it. So every query meets its keys in order.
inline std::vector<CausalTile> causal_tiles(const Chunk& block, Index width) {
  std::vector<CausalTile> tiles;
  for (Index j = 0; j < block.begin; j += width)
    tiles.push_back({block, {j, std::min(width, block.begin - j)}});
  for (Index i = 0; i < block.size; ++i) tiles.push_back({{block.begin + i, 1}, {block.begin, i + 1}});
  return tiles;
}

template <class Rows>
auto rows_in(Rows& matrix, const Chunk& tokens) {
  return matrix.middleRows(tokens.begin, tokens.size);
}

}  // namespace fla_verify
