// Compares two answers to one call without an oracle. Only the rows that a kernel is judged on count.
#pragma once

#include <string>
#include <vector>

#include "reference/core/call.h"

namespace fla_verify {

// The names of the results that differ in any bit. Any two NaNs are alike.
std::vector<std::string> differing_results(const Call& call, const Tensors& first, const Tensors& second);

// The head groups in which two answers lie further apart than rounding usually takes them, worst first.
// A head that is not finite, or all zero, counts too: such answers agree without being right.
std::vector<int64_t> suspect_groups(const Call& call, const Tensors& first, const Tensors& second,
                                    Precision precision);

}  // namespace fla_verify
