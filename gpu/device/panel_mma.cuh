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
#define FLA_ISSUE_SHARED(type, n, operands, use)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" FLA_SUMS_##n "}, " \
               operands ";"                                                                            \
               : FLA_BLOCKS_##n(use)                                                                   \
               : "l"(a), "l"(b), "n"(int{kOverA == Over::kRows}), "n"(int{kOverB == Over::kRows}))
#define FLA_ISSUE_PANELS(type, adds, use)                                      \
  do {                                                                         \
    if constexpr (kBlocks == 2) {                                              \
      FLA_ISSUE_SHARED(type, 32, "%16, %17, " adds ", 1, 1, %18, %19", use);   \
    } else {                                                                   \
      FLA_ISSUE_SHARED(type, 64, "%32, %33, " adds ", 1, 1, %34, %35", use);   \
    }                                                                          \
  } while (false)
// clang-format on

// kBlocks blocks of c = a b or c += a b, from the factors' descriptors.
template <class T, Over kOverA, Over kOverB, int kBlocks>
FLA_DEVICE void descriptor_mma(Accumulator* c, uint64_t a, uint64_t b, bool add) {
  static_assert(kBlocks == 2 || kBlocks == kPanelBlocks);
  if constexpr (std::is_same_v<T, Bf16>) {
    if (add) FLA_ISSUE_PANELS("bf16", "1", "+f");
    if (!add) FLA_ISSUE_PANELS("bf16", "0", "=f");
  } else {
    if (add) FLA_ISSUE_PANELS("f16", "1", "+f");
    if (!add) FLA_ISSUE_PANELS("f16", "0", "=f");
  }
}

#endif

// c = a b or c += a b, over the 16 contracted indices from `first` on.
template <Over kOverA, Over kOverB, class T>
FLA_DEVICE void panel_mma(Accumulator (&c)[kPanelBlocks], const Panel<T, kPanelWidth>& a,
                          const Panel<T, kPanelWidth>& b, int first, bool add) {
#ifdef FLA_WGMMA
  descriptor_mma<T, kOverA, kOverB, kPanelBlocks>(c, slice_descriptor<kOverA>(a, first),
                                                  slice_descriptor<kOverB>(b, first), add);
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
