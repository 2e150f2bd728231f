// The gradient of beta is D . (y - M x), and there are two ways to it. D . Y - X . R is the finer as a rule.
// But it adds up the rounding of every earlier U in the chunk, even of those that later tokens have erased.
// That shows where keys repeat and D is nearly orthogonal to the contents, so that N = D U^T is far smaller
// than its factors. D . U / beta has only its own U's rounding, and is taken where the two differ by much
// more than N's rounding explains. fp16 keeps to the first way, since its U may have underflowed.
#pragma once

#include "gpu/recurrences/chunked/products.cuh"

namespace fla_verify::gpu::chunked {

// `difference` is the first way's result, and `own` is N's diagonal element.
FLA_DEVICE float choose_beta_gradient(float difference, float own, float beta, const Triangle& n, int token) {
  constexpr float kTolerance = 0x1p-5F;
  const float quotient = own * fast_reciprocal(beta), apart = fabsf(difference - quotient);
  if (!(fabsf(beta) >= 0x1p-20F && apart > kTolerance * fabsf(quotient))) return difference;
  float largest = 0.0F;
#pragma unroll 1
  for (int first = 0; first < token; first += 8) {
    const uint4 row =
        as_vector<uint4>(n.at(token / 16, first / 16).quarter(token / 8 % 2, first / 8 % 2) + token % 8 * 4);
    for (const uint32_t pair : {row.x, row.y, row.z, row.w})
      largest = fmaxf(largest, fmaxf(fabsf(unpack<Bf16>(pair).x), fabsf(unpack<Bf16>(pair).y)));
  }
  return apart > kTolerance * largest ? quotient : difference;
}

}  // namespace fla_verify::gpu::chunked
