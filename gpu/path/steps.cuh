// The steps of the stage's loop, for one warpgroup and its 64 queries. A `start_` step only issues its
// products, so that other steps can overlap it.
//
// A head is kTiles x 64 channels wide, and a block of keys is one tile for each.
#pragma once

#include "gpu/device/scaling.cuh"
#include "gpu/device/softmax.cuh"

namespace fla_verify::gpu::path_stage {

template <class T, int kBlocks>
FLA_DEVICE void round_rows(OperandA<T> (&rounded)[kBlocks], const Accumulator (&rows)[kBlocks]) {
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) rounded[n] = to_a<T>(rows[n]);
}

template <class T, int kTiles>
FLA_DEVICE void round_rows(OperandA<T> (&rounded)[kTiles][kTileBlocks], const HeadRows<kTiles>& rows) {
#pragma unroll
  for (int p = 0; p < kTiles; ++p) round_rows(rounded[p], rows[p]);
}

// dots[i, j] = x_i . block_j
template <class T, int kTiles, int kKeys>
FLA_DEVICE void start_dots(Accumulator (&dots)[kKeys / 16], OperandA<T> (&x)[kTiles][kTileBlocks],
                           const SwizzledTile<T, kKeys> (&block)[kTiles]) {
  begin_products(x);
#pragma unroll
  for (int p = 0; p < kTiles; ++p) {
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n)
      warpgroup_mma<Over::kColumns>(dots, x[p][n], block[p], 0, 16 * n, p + n > 0);
  }
  commit_products();
}

// sum_i += sum_j weights[i, j] block_j
template <class T, int kTiles, int kKeys>
FLA_DEVICE void start_mix(HeadRows<kTiles>& sum, OperandA<T> (&weights)[kKeys / 16],
                          const SwizzledTile<T, kKeys> (&block)[kTiles]) {
  begin_products(sum, weights);
#pragma unroll
  for (int n = 0; n < kKeys / 16; ++n) {
#pragma unroll
    for (int p = 0; p < kTiles; ++p)
      warpgroup_mma<Over::kRows>(sum[p], weights[n], block[p], 16 * n, 0, true);
  }
  commit_products();
}

// Scales each query by a power of two, so that its largest channel lies in [8, 16) and fp16 operands neither
// overflow nor underflow. `undo` gets the inverse factors.
template <int kTiles>
FLA_DEVICE void normalize_rows(HeadRows<kTiles>& x, float (&undo)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    undo[half] = scale_factor_for(row_largest(x, half), 0x1p-109F) * 0x1p11F;
  scale_rows(x, {inverse(undo[0]), inverse(undo[1])});
}

}  // namespace fla_verify::gpu::path_stage
