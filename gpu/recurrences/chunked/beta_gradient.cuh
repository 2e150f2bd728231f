// The gradient of beta is D . (y - M x), and there are two ways to it. D . Y - X . R is the finer as a rule.
// But it adds up the rounding of every earlier U in the chunk, even of those that later tokens have erased,
// which shows where keys repeat. D . U / beta does not, so it is taken where the two disagree.
#pragma once

#include "gpu/device/scaling.cuh"

namespace fla_verify::gpu::chunked {

// NaN if U may have underflowed.
template <class T>
FLA_DEVICE float beta_quotient(float d_dot_u, float beta) {
  return fabsf(beta) >= (kNeedsScaling<T> ? 0.25F : 0x1p-20F) ? d_dot_u * fast_reciprocal(beta) : NAN;
}

FLA_DEVICE float beta_gradient(float difference, float quotient) {
  return fabsf(difference - quotient) > 0x1p-6F * fabsf(quotient) ? quotient : difference;
}

}  // namespace fla_verify::gpu::chunked
