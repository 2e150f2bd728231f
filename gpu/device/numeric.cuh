// Conversions, warp sums and index arithmetic.
#pragma once

#include "gpu/device/ptx.cuh"
#include "gpu/tensor.h"

namespace fla_verify::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, Bf16>   ? DType::kBf16
                                  : std::is_same_v<T, Fp16> ? DType::kFp16
                                                            : DType::kFp32;

// Calls visit with a value of the float type, on the host or on the device.
template <class Visit>
constexpr void with_type(DType dtype, Visit visit) {
  if (dtype == DType::kFp32) {
    visit(float{});
  } else if (dtype == DType::kBf16) {
    visit(Bf16{});
  } else {
    visit(Fp16{});
  }
}

template <class Integer>
FLA_HOST_DEVICE constexpr Integer ceil_div(Integer x, std::type_identity_t<Integer> step) {
  return (x + step - 1) / step;
}

template <class Integer>
FLA_HOST_DEVICE constexpr Integer round_up(Integer x, std::type_identity_t<Integer> step) {
  return ceil_div(x, step) * step;
}

// Of a length that was clamped to 64. Not `==`: ptxas 13.0 folds that into the clamp, and gets it wrong.
FLA_DEVICE bool is_64(int length) { return (pinned(length) & 64) != 0; }

FLA_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
FLA_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
FLA_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
FLA_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

FLA_DEVICE float to_float(float x) { return x; }
FLA_DEVICE float to_float(Bf16 x) { return unpack<Bf16>(x.bits).x; }
FLA_DEVICE float to_float(Fp16 x) { return unpack<Fp16>(x.bits).x; }

template <class T>
FLA_DEVICE T from_float(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    return {static_cast<uint16_t>(pack<T>(x, 0.0F))};
  }
}

// One element of an array whose type is known only at run time.
FLA_DEVICE float load_float(const void* array, DType dtype, int64_t index) {
  if (dtype == DType::kFp32) return static_cast<const float*>(array)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array)[index];
  return dtype == DType::kBf16 ? to_float(Bf16{bits}) : to_float(Fp16{bits});
}

FLA_DEVICE void store_float(void* array, DType dtype, int64_t index, float x) {
  if (dtype == DType::kFp32) {
    static_cast<float*>(array)[index] = x;
  } else {
    static_cast<uint16_t*>(array)[index] =
        dtype == DType::kBf16 ? from_float<Bf16>(x).bits : from_float<Fp16>(x).bits;
  }
}

FLA_DEVICE int64_t load_index(const void* array, DType dtype, int64_t index) {
  return dtype == DType::kInt32 ? static_cast<const int32_t*>(array)[index]
                                : static_cast<const int64_t*>(array)[index];
}

// The memory at `pointer` as one vector, such as a uint4 or a float2. It must be aligned to that size.
template <class Vector, class T>
FLA_DEVICE auto& as_vector(T* pointer) {
#ifdef FLA_EMULATED
  emulation::require_aligned(pointer, sizeof(Vector));
#endif
  return *reinterpret_cast<std::conditional_t<std::is_const_v<T>, const Vector, Vector>*>(pointer);
}

// The sum or maximum over each aligned group of kLanes lanes, the same bits in each of them.
template <int kLanes = kWarpSize>
FLA_DEVICE float warp_sum(float x) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

template <int kLanes = kWarpSize>
FLA_DEVICE float warp_max(float x) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) x = fmaxf(x, shuffle_xor(x, mask));
  return x;
}

// The sum over this lane and all below it.
template <class T>
FLA_DEVICE T warp_prefix_sum(T x) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = shuffle_up(x, distance);
    if (lane_index() >= distance) x += below;
  }
  return x;
}

}  // namespace fla_verify::gpu
