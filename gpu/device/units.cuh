// A unit is a power of two that operands are divided by to fit fp16, and that their product's sums are
// multiplied by.
#pragma once

#include <type_traits>

#include "gpu/device/numeric.cuh"

namespace fla_verify::gpu {

template <class T>
inline constexpr bool kNeedsUnits = std::is_same_v<T, Fp16>;

FLA_DEVICE float inverse(float unit) { return __uint_as_float(0x7f000000U - __float_as_uint(unit)); }

}  // namespace fla_verify::gpu
