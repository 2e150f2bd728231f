// A warpgroup's products over 64 indices, ordered as warpgroup.cuh says. The result is a fragment of 64 x 64,
// of which each warp has 16 rows. A factor in shared memory is summed over its rows or its columns, and may
// be of any type that has a `slice`. The left factor may also be a rounded fragment in registers.
#pragma once

#include "gpu/device/warpgroup.cuh"

namespace fla_verify::gpu {

using Fragment = Accumulator[kTileBlocks];
template <class T>
using OperandFragment = OperandA<T>[kTileBlocks];

// The 16 summed indices of a factor from block `k` on, and its other index from block `n` on. On sm_90a that
// is a descriptor; elsewhere, the one block as [other index, summed index].
template <Over kOver, class T>
FLA_DEVICE auto slice(const SwizzledTile<T, kTileWidth>& tile, int k, int n) {
#ifdef FLA_WGMMA
  return kOver == Over::kRows ? descriptor_of(tile, 16 * k, 16 * n) : descriptor_of(tile, 16 * n, 16 * k);
#else
  return kOver == Over::kRows ? get_block<true>(tile, k, n) : get_block(tile, n, k);
#endif
}

// Starts kBlocks blocks of the result, from block `first` on, over block `k` of the summed index.
template <Over kOver, int kBlocks, class T, class Right>
FLA_DEVICE void start_blocks(Accumulator* c, const OperandA<T>& a, const Right& b, int k, int first,
                             bool add) {
#ifdef FLA_WGMMA
  descriptor_mma<kOver, kBlocks>(c, a, slice<kOver, T>(b, k, first), add);
#else
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) {
    if (!add) c[n] = {};
    mma(c[n], a, to_b(slice<kOver, T>(b, k, first + n)));
  }
#endif
}

// Starts c = a b or c += a b.
template <Over kOver, class T, class Right>
FLA_DEVICE void start_product(Fragment& c, const OperandFragment<T>& a, const Right& b, bool add) {
#pragma unroll
  for (int k = 0; k < kTileBlocks; ++k) start_blocks<kOver, kTileBlocks>(c, a[k], b, k, 0, add || k > 0);
}

// The same with both factors in shared memory. c may be half a fragment, from block `first` on.
template <class T, Over kOverA, Over kOverB, int kBlocks, class Left, class Right>
FLA_DEVICE void start_product(Accumulator (&c)[kBlocks], const Left& a, const Right& b, bool add,
                              int first = 0) {
#pragma unroll
  for (int k = 0; k < kTileBlocks; ++k) {
#ifdef FLA_WGMMA
    descriptor_mma<T, kOverA, kOverB, kBlocks>(c, slice<kOverA, T>(a, k, 0), slice<kOverB, T>(b, k, first),
                                               add || k > 0);
#else
    start_blocks<kOverB, kBlocks>(c, slice<kOverA, T>(a, k, warp_in_group()), b, k, first, add || k > 0);
#endif
  }
}

// Calls `start`, and waits for the products that it starts in these accumulators.
template <class Start, class... Registers>
FLA_DEVICE void run_products(Start start, Registers&... sums) {
  begin_products(sums...);
  start();
  commit_products();
  wait_products(sums...);
}

}  // namespace fla_verify::gpu
