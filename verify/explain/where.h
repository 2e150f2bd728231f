#pragma once

#include <string>
#include <vector>

#include "reference/core/call.h"
#include "verify/findings/verdict.h"

namespace fla_verify {

// Where the error starts in the first tensor that fails, and whether it jumps or grows there:
// "dv: head 1, tokens 64–511, from place 0 of its 64-token chunk; it jumps from 0.2× to 31× the limit; head 0
// is clean". Empty if none fails.
std::string describe_where(const Call& call, const std::vector<TensorVerdict>& verdicts);

}  // namespace fla_verify
