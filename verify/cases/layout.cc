#include "verify/cases/layout.h"

namespace fla_verify {

const std::vector<LayoutInfo>& layouts() {
  static const std::vector<LayoutInfo> all = {
      {Layout::dense, "dense", "token-major, aligned to 256 bytes"},
      {Layout::head_first, "head_first", "[B, heads, T, dim] in memory"},
      {Layout::fused, "fused", "slices of a wider buffer, with tokens aligned to 16 bytes"},
      {Layout::padded, "padded", "rows of an odd pitch, with poison between them"},
      {Layout::offset, "offset", "dense, but one element past an aligned address"},
      {Layout::broadcast, "broadcast",
       "cotangents that are constant along tokens and heads, with stride 0 there"},
      {Layout::far, "far", "strides that carry the last batch entries, tokens or slots past element 2^31"},
      {Layout::paged, "paged", "dense, but for a gap after each state, as in an engine's pool", true},
      {Layout::paged_far, "paged_far", "dense, but the last states lie past element 2^31", true}};
  return all;
}

}  // namespace fla_verify
