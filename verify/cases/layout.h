// How a call's tensors are placed in memory. The values never depend on it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fla_verify {

enum class Layout { dense, head_first, fused, padded, offset, broadcast, far };  // layouts() describes each

struct LayoutInfo {
  Layout layout;
  std::string name, summary;
};

const std::vector<LayoutInfo>& layouts();

}  // namespace fla_verify
