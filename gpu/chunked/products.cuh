// What the chunked kernels add to device/product.cuh: a Square or a Triangle as a factor, and rounding in units.
#pragma once

#include "gpu/chunked/panels.cuh"
#include "gpu/device/product.cuh"
#include "gpu/device/rows.cuh"
#include "gpu/device/units.cuh"

namespace fla_verify::gpu::chunked {

// The least unit of weights and other operands that may be all zero. It keeps the sums finite.
inline constexpr float kLeastUnit = 0x1p-30F;

// The result is ready for any begin_products that follows.
template <class T>
FLA_DEVICE void round_strip(Rounded<T>& rounded, const Strip& strip, float unit = 1.0F) {
#pragma unroll
  for (int i = 0; i < kSide; ++i) rounded[i] = to_a<T>(strip[i] * inverse(unit));
  pin(rounded);
}

// The unit for a warp's rows.
template <class T, class Blocks>
FLA_DEVICE float warp_unit(const Blocks& blocks) {
  return kNeedsUnits<T> ? usual_unit_for(warp_largest(lane_largest(blocks))) : 1.0F;
}

// Rounds a warp's rows in their unit, and returns that.
template <class T>
FLA_DEVICE float round_in_unit(Rounded<T>& rounded, const Strip& strip) {
  const float unit = warp_unit<T>(strip);
  round_strip(rounded, strip, unit);
  return unit;
}

template <class Matrix>
concept InBlocks = std::is_same_v<Matrix, Square> || std::is_same_v<Matrix, Triangle>;

template <Over kOver, class T, InBlocks Matrix>
FLA_DEVICE auto slice(const Matrix& matrix, int k, int n) {
#ifdef FLA_WGMMA
  // In units of 16 bytes: the address, then the distance between quarters along each index. No swizzle.
  constexpr uint32_t kAcross = kQuarterWords / 4, kBelow = Matrix::kDown / 4;
  constexpr uint32_t kSummed = kOver == Over::kRows ? kBelow : kAcross, kOther = kAcross + kBelow - kSummed;
  const int row = kOver == Over::kRows ? k : n, column = k + n - row;
  const int offset = std::is_same_v<Matrix, Triangle> ? (row * (row + 1) / 2 + column) * 2 * kBelow
                                                      : 2 * (row * kBelow + column * kAcross);
  return (shared_address(matrix.words) / 16 + (kSummed << 16) + offset) | uint64_t{kOther} << 32;
#else
  return kOver == Over::kRows ? matrix.at(k, n).template a_transposed<T>() : matrix.at(n, k).template get<T>();
#endif
}

// As start_product, without the blocks above the diagonal.
template <Over kOver, class T>
FLA_DEVICE void start_triangle_product(Strip& c, const Rounded<T>& a, const Triangle& b, bool add) {
#pragma unroll
  for (int turn = 0; turn < kSide; ++turn) {
    const int k = kOver == Over::kRows ? kSide - 1 - turn : turn;
#pragma unroll
    for (int n = 0; n < kSide; ++n) {
      if (kOver == Over::kRows ? n <= k : n >= k) start_blocks<kOver, 1>(c + n, a[k], b, k, n, add || turn > 0);
    }
  }
}

}  // namespace fla_verify::gpu::chunked
