// The two CPU forms of every operator. Both return each of Call::results() as fp64, with zeros for tokens
// that belong to no sequence, and give the same bits on any number of threads.
#pragma once

#include <cstdint>

#include "reference/core/call.h"
#include "reference/tensor/rounding.h"

namespace fla_verify {

// The definition, token by token, in float64.
Tensors evaluate_oracle(const Call& call);

// The algorithm that a GPU uses. The two random kinds also round each head's results, to the finer of
// their stored type and the precision. Rounding never overflows: `peak`, if given, receives the largest
// magnitude that was rounded, which tells whether a kernel's intermediate values would.
Tensors evaluate_chunked(const Call& call, const Rounding& rounding, double* peak = nullptr);

}  // namespace fla_verify
