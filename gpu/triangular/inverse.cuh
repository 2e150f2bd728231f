// T = (I + A)^-1 for a strictly lower triangular A of 64 x 64, by four warps that each find a block row,
// or by one that finds all four.
//
// The 16 x 16 diagonal blocks D are inverted by substitution in fp32. Then T (I + A) = I gives the others,
// from right to left:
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

// kLanes lanes replace a diagonal block by the inverse of I plus its strictly lower part, and share its
// columns. The whole warp calls it, and only lanes that are `active` write.
template <int kLanes, class TileType>
FLA_DEVICE void invert_diagonal_block(TileType& tile, int block, bool active = true) {
  const int corner = 16 * block, column = lane_index() % kLanes;
  float x[16 / kLanes][16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    alignas(16) float a[16];
#pragma unroll
    for (int k = 0; k < i; k += 4)
      as_vector<float4>(a + k) = as_vector<float4>(tile.at(corner + i, corner + k));
#pragma unroll
    for (int n = 0; n < 16 / kLanes; ++n) {
      x[n][i] = i == column + n * kLanes ? 1.0F : 0.0F;
#pragma unroll
      for (int k = n * kLanes; k < i; ++k) x[n][i] = fmaf(-a[k], x[n][k], x[n][i]);
    }
  }
  sync_warp();
  if (!active) return;
#pragma unroll
  for (int i = 0; i < 16 * 16 / kLanes; ++i)
    tile(corner + i % 16, corner + column + i / 16 * kLanes) = x[i / 16][i % 16];
}

// Block row `own` of T, with zeros right of the diagonal, once the tile's diagonal blocks are inverted. The
// tile may hold several chunks along its diagonal; this row's starts at block `first`, and it gets zeros to
// the left of that too.
template <bool kExact, class TileType>
FLA_DEVICE void find_block_row(BlockRow& row, const TileType& tile, int own, int first = 0) {
  using Operand = Tf32Operand<kExact>;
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

// All of T, by one warp that sees all of A. It overwrites the tile's diagonal blocks. A chunk's part of T
// depends only on its part of the tile.
template <bool kExact, class TileType>
FLA_DEVICE void invert_alone(BlockRow (&rows)[kSquareBlocks], TileType& tile) {
  constexpr int kLanes = kWarpSize / kSquareBlocks;
  invert_diagonal_block<kLanes>(tile, lane_index() / kLanes);
  sync_warp();
#pragma unroll
  for (int i = kSquareBlocks - 1; i >= 0; --i) find_block_row<kExact>(rows[i], tile, i);
}

// One block row for each of four warps. On entry each must see its own rows of A. `sync` is a barrier for the
// four. On return the tile's diagonal blocks are overwritten, and other warps may still be reading it.
template <bool kExact, class TileType, class Sync>
FLA_DEVICE void invert_block_row(BlockRow& row, TileType& tile, int first, Sync sync,
                                 int own = block_row_index()) {
  invert_diagonal_block<16>(tile, block_row_index(), lane_index() < 16);
  sync();
  find_block_row<kExact>(row, tile, own, first);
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
