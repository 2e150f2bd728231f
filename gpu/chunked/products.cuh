// A warpgroup's products over 64 indices. The result is a strip of 64 x 64, in which each warp has 16 rows.
// A factor in shared memory is a TokenPanel, a Square or a Triangle, summed over its rows or its columns. The
// left factor may also be a rounded strip in registers. Products are ordered as device/warpgroup.cuh says.
#pragma once

#include "gpu/chunked/panels.cuh"
#include "gpu/device/panel_mma.cuh"
#include "gpu/device/rows.cuh"
#include "gpu/device/units.cuh"

namespace fla_verify::gpu::chunked {

using Strip = Accumulator[kSide];
template <class T>
using Rounded = OperandA<T>[kSide];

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

// Calls `start`, and waits for the products that it starts in these accumulators.
template <class Start, class... Registers>
FLA_DEVICE void run_products(Start start, Registers&... sums) {
  begin_products(sums...);
  start();
  commit_products();
  wait_products(sums...);
}

namespace detail {

// The 16 indices of a factor from block `k` on, and its other index from block `n` on. On sm_90a that is a
// descriptor; elsewhere, the one block as [other index, summed index].
#ifdef FLA_WGMMA

template <Over kOver, class T, int kDown>
FLA_DEVICE uint64_t describe(Block<kDown> corner) {
  // In units of 16 bytes: the address, then the distance between quarters along each index. No swizzle.
  constexpr uint32_t kAcross = kQuarterWords / 4, kBelow = kDown / 4;
  constexpr uint32_t kSummed = kOver == Over::kRows ? kBelow : kAcross, kOther = kAcross + kBelow - kSummed;
  return (shared_address(corner.words) / 16 + (kSummed << 16)) | uint64_t{kOther} << 32;
}

template <Over kOver, class T>
FLA_DEVICE uint64_t slice(const TokenPanel<T>& panel, int k, int /*n, which is 0*/) {
  return slice_descriptor<kOver>(panel, 16 * k);
}

template <Over kOver, class T, class Blocks>
FLA_DEVICE uint64_t slice(const Blocks& matrix, int k, int n) {
  constexpr int kRight = 2 * kQuarterWords / 4, kLower = 2 * Blocks::kDown / 4;
  const uint64_t first = describe<kOver, T>(matrix.at(0, 0));
  const int row = kOver == Over::kRows ? k : n, column = k + n - row;
  const int offset = std::is_same_v<Blocks, Triangle> ? (row * (row + 1) / 2 + column) * kLower
                                                      : row * kLower + column * kRight;
  return (static_cast<uint32_t>(first) + offset) | (first >> 32 << 32);
}

#else

template <Over kOver, class T>
FLA_DEVICE OperandA<T> slice(const TokenPanel<T>& panel, int k, int n) {
  return kOver == Over::kRows ? get_block<true>(panel, k, n) : get_block(panel, n, k);
}

template <Over kOver, class T, class Blocks>
FLA_DEVICE OperandA<T> slice(const Blocks& matrix, int k, int n) {
  return kOver == Over::kRows ? matrix.at(k, n).template a_transposed<T>()
                              : matrix.at(n, k).template get<T>();
}

#endif

// kBlocks blocks of the result, from block `first` on, over block `k` of the summed index.
template <Over kOver, int kBlocks, class T, class Right>
FLA_DEVICE void multiply(Accumulator* c, const OperandA<T>& a, const Right& b, int k, int first, bool add) {
#ifdef FLA_WGMMA
  static_assert(kBlocks == 1 || kBlocks == kSide);
  descriptor_mma<kOver, kBlocks>(c, a, slice<kOver, T>(b, k, first), add);
#else
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) {
    if (!add) c[n] = {};
    mma(c[n], a, to_b(slice<kOver, T>(b, k, first + n)));
  }
#endif
}

}  // namespace detail

// Starts c = a b or c += a b.
template <Over kOver, class T, class Right>
FLA_DEVICE void start_product(Strip& c, const Rounded<T>& a, const Right& b, bool add) {
#pragma unroll
  for (int k = 0; k < kSide; ++k) detail::multiply<kOver, kSide>(c, a[k], b, k, 0, add || k > 0);
}

template <Over kOver, class T>
FLA_DEVICE void start_product(Strip& c, const Rounded<T>& a, const Triangle& b, bool add) {
#pragma unroll
  for (int turn = 0; turn < kSide; ++turn) {
    const int k = kOver == Over::kRows ? kSide - 1 - turn : turn;
#pragma unroll
    for (int n = 0; n < kSide; ++n) {
      if (kOver == Over::kRows ? n <= k : n >= k)
        detail::multiply<kOver, 1>(c + n, a[k], b, k, n, add || turn > 0);
    }
  }
}

// The same with both factors in shared memory. If b is a Square, c may be half a strip, from block `first`
// on.
template <class T, Over kOverA, Over kOverB, int kBlocks, class Left, class Right>
FLA_DEVICE void start_product(Accumulator (&c)[kBlocks], const Left& a, const Right& b, bool add,
                              int first = 0) {
  static_assert(kBlocks == kSide || std::is_same_v<Right, Square>);
#pragma unroll
  for (int k = 0; k < kSide; ++k) {
#ifdef FLA_WGMMA
    descriptor_mma<T, kOverA, kOverB, kBlocks>(c, detail::slice<kOverA, T>(a, k, 0),
                                               detail::slice<kOverB, T>(b, k, first), add || k > 0);
#else
    detail::multiply<kOverB, kBlocks>(c, detail::slice<kOverA, T>(a, k, warp_in_group()), b, k, first,
                                      add || k > 0);
#endif
  }
}

}  // namespace fla_verify::gpu::chunked
