// A warpgroup's product with both factors in shared memory, which spares the registers of the left one.
// It is ordered as warpgroup_mma is.
#pragma once

#include "gpu/device/warpgroup.cuh"

namespace fla_verify::gpu {

#ifdef FLA_WGMMA

template <Over kOver, class T>
FLA_DEVICE uint64_t slice_descriptor(const Panel<T, kPanelWidth>& panel, int first) {
  const int vectors = kOver == Over::kRows ? first * kPanelWidth / 8 : first / 8;
  return ((shared_address(panel.elements) >> 4 & 0x3fff) + vectors + (64U << 16)) | uint64_t{64U | 1U << 30}
                                                                                        << 32;
}

// clang-format off
#define FLA_ISSUE_PANELS(type, adds, use)                                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" FLA_SUMS_64 "}, "      \
               "%32, %33, " adds ", 1, 1, %34, %35;"                                                   \
               : FLA_BLOCKS_64(use)                                                                    \
               : "l"(slice_descriptor<kOverA>(a, first)), "l"(slice_descriptor<kOverB>(b, first)),     \
                 "n"(int{kOverA == Over::kRows}), "n"(int{kOverB == Over::kRows}))
// clang-format on

#endif

// c = a b or c += a b, over the 16 contracted indices from `first` on.
template <Over kOverA, Over kOverB, class T>
FLA_DEVICE void panel_mma(Accumulator (&c)[kPanelBlocks], const Panel<T, kPanelWidth>& a,
                          const Panel<T, kPanelWidth>& b, int first, bool add) {
#ifdef FLA_WGMMA
  if constexpr (std::is_same_v<T, Bf16>) {
    if (add) FLA_ISSUE_PANELS("bf16", "1", "+f");
    if (!add) FLA_ISSUE_PANELS("bf16", "0", "=f");
  } else {
    if (add) FLA_ISSUE_PANELS("f16", "1", "+f");
    if (!add) FLA_ISSUE_PANELS("f16", "0", "=f");
  }
#else
  const int lane = lane_index(), own = warp_index() % 4 * 16;
  OperandA<T> left;
  if constexpr (kOverA == Over::kRows) {
    load_matrices<true>(left.r, a.at(first + lane % 8 + lane / 16 * 8, own + (lane & 8)));
  } else {
    load_matrices(left.r, a.at(own + lane % 16, first + lane / 16 * 8));
  }
  warpgroup_mma<kOverB>(c, left, b, kOverB == Over::kRows ? first : 0, kOverB == Over::kRows ? 0 : first,
                        add);
#endif
}

}  // namespace fla_verify::gpu
