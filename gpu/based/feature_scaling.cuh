// The scale factors of fp16 features (see device/scaling.cuh). Features of degree 0, 1 and 2 differ by the
// size of a key, so each degree has its own. Channels have none: range.cuh says when that is not enough.
#pragma once

#include "gpu/device/scaling.cuh"
#include "gpu/device/warpgroup.cuh"

namespace fla_verify::gpu::based_attention {

// What has a scale factor: the features of each degree, and the factors of the moments.
enum Part { kConstant, kLinear, kQuadratic, kMoments, kParts };
inline constexpr int kDegrees = kMoments;

struct alignas(16) ScaleFactors {
  float of[kParts];
};

FLA_DEVICE ScaleFactors no_scaling() { return {{1.0F, 1.0F, 1.0F, 1.0F}}; }

inline constexpr float kLeastScaleFactor = 0x1p-120F;

// Up to 8 times larger than scale_factor_for, so that similar values mostly get the same.
FLA_DEVICE float coarse_scale_factor_for(float largest, float least) {
  constexpr uint32_t kLowExponent = 3U << 23;
  return __uint_as_float((__float_as_uint(scale_factor_for(largest, least)) + kLowExponent) & ~kLowExponent);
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

}  // namespace fla_verify::gpu::based_attention
