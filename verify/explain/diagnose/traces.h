// What one head's inputs and exact state do along one sequence. Each takes a call with B = 1 and H = 1 that
// is not packed, and `head` counts its wide heads. A trace is empty if the operator has no such thing.
#pragma once

#include <cstdint>
#include <vector>

#include "reference/core/call.h"

namespace fla_verify {

using Trace = std::vector<double>;  // a value for each token; NaN marks one that is not finite

// Each token's row of a tensor, reduced to its Euclidean norm.
Trace row_norms(const Field& field, const Tensor& tensor, int64_t head);

// The key that is written into the state, or else the one that is read; null if there is neither.
const Field* key_field(const Call& call);

Trace key_norms(const Call& call, int64_t head);      // after any normalisation that the operator does
Trace key_alignment(const Call& call, int64_t head);  // |cosine| with the token before
Trace log_decays(const Call& call, int64_t head);     // of the fastest channel, after any activation
Trace steps(const Call& call, int64_t head);          // beta of the largest channel, after any activation

// beta |key|^2 of the written key. Above 2, a write amplifies the state that it was to correct.
Trace write_gains(const Call& call, int64_t head);

// The norm of the exact state, taken after every `stride` tokens and repeated for each of them.
Trace state_norms(const Call& call, int64_t head, int64_t stride);

}  // namespace fla_verify
