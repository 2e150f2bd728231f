// What an operator's spec asks of a case's sizes.
#pragma once

#include <algorithm>

#include "verify/cases/case.h"

namespace fla_verify {

// The most that a case or a file may have: kLargestSize, or more for an axis that is usually wide.
inline int64_t largest_size(const AxisSpec& axis) { return std::max(kLargestSize, 16 * axis.largest); }

// What is left of the axis that the option must divide; 0 if there is none, or the option has no value.
inline int64_t remainder_of(const Case& c, const OptionSpec& option) {
  return option.divides.empty() || !c.holds(option.name) ? 0 : c.size(option.divides) % c.size(option.name);
}

}  // namespace fla_verify
