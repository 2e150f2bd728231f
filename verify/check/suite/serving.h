// What a run must show about a kernel that engines call. It has these cases only as far as the kernel lists
// their features, or the user names them: see explored_features().
#pragma once

#include <span>
#include <string_view>

namespace fla_verify {

// As a row of obligations.cc. One without an example shares the one above.
struct ServingRow {
  std::string_view example, what, shows;
  bool every_option = false;  // with a raw gate, the l2 norms, a scale and so on
};

std::span<const ServingRow> serving_rows();

}  // namespace fla_verify
