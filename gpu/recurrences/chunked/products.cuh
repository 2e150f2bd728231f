// What the chunked kernels add to device/product.cuh: a Square or a Triangle as a factor, and scaled
// rounding.
#pragma once

#include "gpu/device/product.cuh"
#include "gpu/device/rows.cuh"
#include "gpu/device/scaling.cuh"
#include "gpu/recurrences/chunked/token_tile.cuh"

namespace fla_verify::gpu::chunked {

// The least scale factor of weights and other operands that may be all zero. It keeps the sums finite.
inline constexpr float kLeastScaleFactor = 0x1p-30F;

// The result is ready for any begin_products that follows.
template <class T>
FLA_DEVICE void round_fragment(OperandFragment<T>& rounded, const Fragment& fragment,
                               float scale_factor = 1.0F) {
#pragma unroll
  for (int i = 0; i < kSide; ++i) rounded[i] = to_a<T>(fragment[i] * inverse(scale_factor));
  pin(rounded);
}

// A warp's rows of a Square in shared memory.
template <class T>
FLA_DEVICE void put_rows(Square& square, const OperandFragment<T>& fragment) {
  const int row = warp_in_group();
#pragma unroll
  for (int i = 0; i < kSide; ++i) square.at(row, i).put_shared(fragment[i]);
}

// The scale factor for a warp's rows.
template <class T, class Blocks>
FLA_DEVICE float warp_scale_factor(const Blocks& blocks) {
  return kNeedsScaling<T> ? usual_scale_factor_for(warp_largest(lane_largest(blocks))) : 1.0F;
}

// Divides a warp's rows by their scale factor, rounds them, and returns it.
template <class T>
FLA_DEVICE float round_scaled(OperandFragment<T>& rounded, const Fragment& fragment) {
  const float scale_factor = warp_scale_factor<T>(fragment);
  round_fragment(rounded, fragment, scale_factor);
  return scale_factor;
}

// Adds the lane's share of each row's dot product.
FLA_DEVICE void add_dots(float (&sums)[2], const Accumulator& a, const Accumulator& b) {
#pragma unroll
  for (int e = 0; e < Accumulator::kSize; ++e) sums[row_half(e)] = fmaf(a.x[e], b.x[e], sums[row_half(e)]);
}

// Adds the diagonal of a b^T, which holds the dot products of their rows, to the lane's shares.
FLA_DEVICE void add_diagonal(float (&sums)[2], const Accumulator& product) {
  const int apart = Accumulator::row(0) - Accumulator::column(0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float even = product.x[6 * half], odd = product.x[6 * half + 1];
    const float own = (apart & 1) == 0 ? even : odd;
    sums[half] += (apart & ~1) == 0 ? own : 0.0F;
  }
}

// Writes that of the warp's 16 rows.
FLA_DEVICE void put_diagonal(float (&by_token)[kChunk], const Accumulator& product) {
  float diagonal[2] = {};
  add_diagonal(diagonal, product);
  if (Accumulator::row(0) / 2 != lane_index() % 4) return;
  float* const upper = by_token + 16 * warp_in_group() + thread_in_group() % kWarpSize / 4;
  upper[0] = diagonal[0];
  upper[8] = diagonal[1];
}

template <class Matrix>
concept InBlocks = std::is_same_v<Matrix, Square> || std::is_same_v<Matrix, Triangle>;

template <Over kOver, class T, InBlocks Matrix>
FLA_DEVICE auto slice(const Matrix& matrix, int k, int n) {
#ifdef FLA_WGMMA
  // In multiples of 16 bytes: the address, then the distance between quarters along each index. No swizzle.
  constexpr uint32_t kAcross = kQuarterWords / 4, kBelow = Matrix::kDown / 4;
  constexpr uint32_t kSummed = kOver == Over::kRows ? kBelow : kAcross, kOther = kAcross + kBelow - kSummed;
  const int row = kOver == Over::kRows ? k : n, column = k + n - row;
  const int offset = std::is_same_v<Matrix, Triangle> ? (row * (row + 1) / 2 + column) * 2 * kBelow
                                                      : 2 * (row * kBelow + column * kAcross);
  return (shared_address(matrix.words) / 16 + (kSummed << 16) + offset) | uint64_t{kOther} << 32;
#else
  return kOver == Over::kRows ? matrix.at(k, n).template a_transposed<T>()
                              : matrix.at(n, k).template get<T>();
#endif
}

// As start_product, without the blocks above the diagonal.
template <Over kOver, class T>
FLA_DEVICE void start_triangle_product(Fragment& c, const OperandFragment<T>& a, const Triangle& b,
                                       bool add) {
#pragma unroll
  for (int turn = 0; turn < kSide; ++turn) {
    const int k = kOver == Over::kRows ? kSide - 1 - turn : turn;
#pragma unroll
    for (int n = 0; n < kSide; ++n) {
      if (kOver == Over::kRows ? n <= k : n >= k)
        start_blocks<kOver, 1>(c + n, a[k], b, k, n, add || turn > 0);
    }
  }
}

}  // namespace fla_verify::gpu::chunked
