// How a call's tensors are placed in memory. The values never depend on it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fla_verify {

enum class Layout {
  dense,       // token-major, aligned to 256 bytes
  head_first,  // [B, heads, T, dim] in memory
  fused,       // slices of a wider buffer, as of a fused projection; rows stay aligned to 16 bytes
  padded,      // rows of an odd pitch, with poison between them
  offset,      // dense, but one element past an aligned address
  broadcast,   // cotangents that are constant along tokens and heads have stride 0 there
  far,         // strides that carry the last batch entries, tokens or slots past element 2^31
};

struct LayoutInfo {
  Layout layout;
  std::string name, summary;
};

const std::vector<LayoutInfo>& layouts();

}  // namespace fla_verify
