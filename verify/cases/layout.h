// How a call's tensors are placed in memory. The values never depend on it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fla_verify {

// layouts() describes each.
enum class Layout { dense, head_first, fused, padded, offset, broadcast, far, paged, paged_far };

struct LayoutInfo {
  Layout layout;
  std::string name, summary;
  bool serving = false;  // only serving cases draw it
};

const std::vector<LayoutInfo>& layouts();

}  // namespace fla_verify
