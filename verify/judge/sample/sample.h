// Judges a very large call of a recurrence at a fraction of the cost, most of which is the noisy runs.
//
//   1. Each sequence is cut into stretches. The chunked form, in fp32 for 16-bit inputs and else in float64,
//   gives every stretch its results, the
//      state before it and the cotangent of the state after it. With those it is a call of its own.
//   2. Every row of every result is compared with that value.
//   3. The first and the last stretch of each head group are judged as any call is. Their ratios tell how
//   much
//      error the rule allows, and a stretch with more than that is judged too.
//
// A stretch starts from an exact state, so its limits lack the error that a kernel's state has gathered by
// then. One that does not pass is therefore widened, in the end to the whole group. Only that can fail.
#pragma once

#include <future>
#include <vector>

#include "verify/judge/tolerance/envelope.h"

namespace fla_verify {

// Among the checks of a case that was judged this way.
inline constexpr const char* kSample = "sample";

// Whether the call is large, and its operator can resume from its states.
bool gains_by_sample(const Call& call);

// As judge(). The first step and part of the third need no candidate, so they are begun while the kernels
// still run.
std::vector<std::vector<TensorVerdict>> judge_by_sample(
    const Call& call, const std::shared_future<std::vector<Candidate>>& candidates);

}  // namespace fla_verify
