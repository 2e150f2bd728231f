// T = (I + A)^-1 for a strictly lower triangular A of 64 x 64, by four warps. Warp w finds block row w.
//
// The 16 x 16 diagonal blocks D are inverted by substitution in fp32. Then T (I + A) = I gives, right to
// left,
//
//   T_wj = -(sum_{j < k <= w} T_wk A_kj) D_j^-1.
//
// Every intermediate is a part of the inverse, or one step from it. So nothing grows that the result does
// not, unlike in a Neumann series, and near-parallel keys with beta near 2 stay accurate.
//
// With kExact the products keep about 22 bits, else tf32's 11. The tile is fp32, and is free of bank
// conflicts with the default padding. Only its strictly lower part matters.
#pragma once

#include "gpu/device/tf32.cuh"

namespace fla_verify::gpu {

inline constexpr int kSquareSize = 64;
inline constexpr int kSquareBlocks = kSquareSize / 16;
inline constexpr int kSquareThreads = kSquareBlocks * kWarpSize;

using Square = Tile<float, kSquareSize, kSquareSize>;
using BlockRow = Accumulator[kSquareBlocks];

FLA_DEVICE int block_row_index() { return warp_index() % kSquareBlocks; }

// Replaces the warp's diagonal block by the inverse of I plus its strictly lower part. A lane solves one
// column.
template <class TileType>
FLA_DEVICE void invert_diagonal_block(TileType& tile) {
  const int corner = 16 * block_row_index(), column = lane_index() % 16;
  float x[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    float sum = i == column ? 1.0F : 0.0F;
#pragma unroll
    for (int k = 0; k < i; k += 4) {
      const float4 a = as_vector<float4>(tile.at(corner + i, corner + k));
      sum = fmaf(-a.x, x[k], sum);
      if (k + 1 < i) sum = fmaf(-a.y, x[k + 1], sum);
      if (k + 2 < i) sum = fmaf(-a.z, x[k + 2], sum);
      if (k + 3 < i) sum = fmaf(-a.w, x[k + 3], sum);
    }
    x[i] = sum;
  }
  sync_warp();
  if (lane_index() >= 16) return;
#pragma unroll
  for (int i = 0; i < 16; ++i) tile(corner + i, corner + column) = x[i];
}

// Block row `own` of T, in registers, with zeros right of the diagonal. The tile may hold several chunks
// along its diagonal; the warp's starts at block `first`, and it gets zeros to the left of that too.
//
// On entry each warp must see its own rows of A. `sync` is a barrier for the four warps. On return the tile's
// diagonal blocks are overwritten, and other warps may still be reading it.
template <bool kExact, class TileType, class Sync>
FLA_DEVICE void invert_block_row(BlockRow& row, TileType& tile, int first, Sync sync,
                                 int own = block_row_index()) {
  using Operand = Tf32Operand<kExact>;
  invert_diagonal_block(tile);
  sync();
#pragma unroll
  for (int k = 0; k < kSquareBlocks; ++k) row[k] = {};
#pragma unroll
  for (int k = kSquareBlocks - 1; k >= 0; --k) {
    if (k > own || k < first) continue;
    if (k == own) {
      row[k] = load_block(tile, 16 * k, 16 * k);
    } else {
      Accumulator sum = row[k];
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) sum.x[i] = -sum.x[i];
      row[k] = {};
      mma(row[k], Operand(sum), Operand(load_block_transposed(tile, 16 * k, 16 * k)));
    }
    const Operand solved(row[k]);
#pragma unroll
    for (int j = k - 1; j >= 0; --j) {
      if (j >= first) mma(row[j], solved, Operand(load_block_transposed(tile, 16 * k, 16 * j)));
    }
  }
}

// The same, in place: the whole tile becomes T, and all four warps may read it on return.
template <bool kExact, class TileType, class Sync>
FLA_DEVICE void invert_in_place(TileType& tile, Sync sync, int first = 0) {
  BlockRow row;
  invert_block_row<kExact>(row, tile, first, sync);
  sync();
#pragma unroll
  for (int k = 0; k < kSquareBlocks; ++k) store_block(tile, 16 * block_row_index(), 16 * k, row[k]);
  sync();
}

// Zeroes a diagonal block on and above its diagonal.
FLA_DEVICE void keep_strictly_lower(Accumulator& block) {
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) {
    if (Accumulator::column(i) >= Accumulator::row(i)) block.x[i] = 0.0F;
  }
}

// Turns the warp's strictly lower block row of dT into that of  dA = -strict_lower(T^T dT T^T).  The warp's
// chunk spans the blocks from `first` to before `end`. Other warps may still be reading `scratch` on return.
template <class Sync>
FLA_DEVICE void pull_through_inverse(BlockRow& row, const Square& inverse, Square& scratch, int first,
                                     int end, Sync sync) {
  using Operand = Tf32Operand<true>;
  const int own = block_row_index();
  BlockRow product = {};
#pragma unroll
  for (int b = 0; b < kSquareBlocks; ++b) {
    if (b < first || b > own) continue;
    const Operand left(row[b]);
#pragma unroll
    for (int j = b; j < kSquareBlocks; ++j) {
      if (j <= own) mma(product[j], left, Operand(load_block(inverse, 16 * j, 16 * b)));
    }
    store_block(scratch, 16 * own, 16 * b, product[b]);
    row[b] = {};
  }
  sync();
  for (int a = own; a < end; ++a) {
    Accumulator block = load_block_transposed(inverse, 16 * a, 16 * own);
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) block.x[i] = -block.x[i];
    const Operand left(block);
#pragma unroll
    for (int j = 0; j < kSquareBlocks; ++j) {
      if (j >= first && j <= own) mma(row[j], left, Operand(load_block_transposed(scratch, 16 * a, 16 * j)));
    }
  }
#pragma unroll
  for (int j = 0; j < kSquareBlocks; ++j) {
    if (j == own) keep_strictly_lower(row[j]);
  }
}

}  // namespace fla_verify::gpu
