// For tests that go through all operators, of which some have no heads or cannot pack sequences.
#pragma once

#include <string>
#include <vector>

#include "verify/cases/case.h"
#include "verify/text/split.h"

namespace fla_verify::testing {

// A case with those of the shape keys that the operator has, and with every free size at `size`.
inline Case case_for(const Operator& op, const std::string& keys, int64_t size) {
  Case c(op);
  for (const AxisSpec& axis : op.sizes) {
    if (axis.choices.empty() && axis.option.empty()) c.set(axis.name, size);
  }
  for (const std::string& word : words_of(keys)) {
    const std::vector<std::string> pair = split(word, '=');
    c.set(pair[0], pair[1]);
  }
  return c;
}

}  // namespace fla_verify::testing
