// Keeps operands inside fp16's range. A block of them is divided by its unit, a power of two that puts the
// largest just below 2^15, and the product's fp32 sums are multiplied by it again. That is exact, and leaves
// all 11 bits to every element that is at least 2^-28 of the largest, or 2^-25 with a coarse unit.
//
// Features of degree 0, 1 and 2 differ by the size of a key, so each degree has a unit of its own. Channels
// have none: range.cuh says when that is not enough.
#pragma once

#include "gpu/device/units.cuh"
#include "gpu/device/warpgroup.cuh"

namespace fla_verify::gpu::taylor {

// What has a unit: the features of each degree, and the factors of the moments.
enum Part { kConstant, kLinear, kQuadratic, kMoments, kParts };
inline constexpr int kDegrees = kMoments;

struct alignas(16) Units {
  float of[kParts];
};

FLA_DEVICE Units plain_units() { return {{1.0F, 1.0F, 1.0F, 1.0F}}; }

inline constexpr float kLeastUnit = 0x1p-120F;

// Up to 8 times larger than unit_for, so that similar values mostly get the same.
FLA_DEVICE float coarse_unit_for(float largest, float least) {
  constexpr uint32_t kLowExponent = 3U << 23;
  return __uint_as_float((__float_as_uint(unit_for(largest, least)) + kLowExponent) & ~kLowExponent);
}

// The largest value of each part in a warpgroup: each thread posts, then comes a barrier. Another must lie
// between the reads and the next post.
class alignas(16) Maxima {
 public:
  // Of a value that is neither negative nor NaN.
  FLA_DEVICE void post(Part part, float value) {
    const float largest = warp_largest(value);
    if (lane_index() == 0) by_warp_[part][warp_index() % 4] = largest;
  }

  FLA_DEVICE float read(Part part) const {
    const float4 warps = as_vector<float4>(by_warp_[part]);
    return fmaxf(fmaxf(warps.x, warps.y), fmaxf(warps.z, warps.w));
  }

 private:
  float by_warp_[kParts][4];
};

}  // namespace fla_verify::gpu::taylor
