// The 64 x 64 matrices that PaTH's kernels are written in, for one warpgroup.
//
//   SquareTile<T>    in shared memory, or as the same bytes in the workspace
//   Fragment       in fp32 registers: each warp has 16 rows
//   Operand<T>  a fragment rounded to T, as the left factor of a product
//
// T is Bf16, Fp16, float or Split. A head is one or two tiles of 64 channels wide, padded with zeros.
#pragma once

#include "gpu/device/product.cuh"
#include "gpu/device/rows.cuh"

namespace fla_verify::gpu::path_attention {

inline constexpr int kBlock = kTileWidth;

// For device code. The host asks device_limits().hopper.
#ifdef FLA_WGMMA
inline constexpr bool kHopperCode = true;
#else
inline constexpr bool kHopperCode = false;
#endif

// A bf16 value plus a bf16 remainder: 16 bits of precision with the range of fp32.
struct Split {};

// The type for what many blocks' errors would add up in, when the inputs have type T.
template <class T>
using Fine = std::conditional_t<std::is_same_v<T, float>, float, Split>;

// The type in which values of type T meet Fine ones, without rounding.
template <class T>
using Exact = std::conditional_t<std::is_same_v<T, Fp16>, Split, T>;

template <class T>
struct SquareTile : SwizzledTile<T, kBlock> {};

template <>
struct alignas(16) SquareTile<float> {
  float elements[kBlock * kBlock];

  FLA_DEVICE float* at(int row, int column) { return elements + row * kBlock + (column ^ (row & 6) * 4); }
  FLA_DEVICE const float* at(int row, int column) const {
    return const_cast<SquareTile*>(this)->at(row, column);
  }
};

template <>
struct SquareTile<Split> {
  SquareTile<Bf16> high, low;
};

// The type of a tile that products read where it lies in the workspace. Hopper's cannot.
template <class T>
struct InPlace : T {};

template <class T>
struct SquareTile<InPlace<T>> : SquareTile<T> {};

template <class T>
struct Operand {
  OperandFragment<T> blocks;
};

template <>
struct Operand<float> {
  Fragment blocks;
};

template <>
struct Operand<Split> {
  Operand<Bf16> high, low;
};

FLA_DEVICE int group_thread() { return static_cast<int>(threadIdx.x % kWarpgroupSize); }
FLA_DEVICE int first_fragment_row() { return group_thread() / kWarpSize * 16; }
FLA_DEVICE int fragment_row(int half) { return first_fragment_row() + lane_row(half); }

// Calls visit(n, i, row, column) for element i of block n of a fragment, or with kStep = 2 for every pair.
template <int kStep = 1, class Visit>
FLA_DEVICE void for_each_element(Visit visit) {
#pragma unroll
  for (int n = 0; n < kTileBlocks; ++n) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; i += kStep) {
      visit(n, i, fragment_row(row_half(i)), 16 * n + Accumulator::column(i));
    }
  }
}

FLA_DEVICE void clear(Fragment& fragment) {
  for_each_element([&](int n, int i, int, int) { fragment[n].x[i] = 0.0F; });
}

// Keeps the elements whose column is at most their row plus `diagonal`.
FLA_DEVICE void keep_lower(Fragment& fragment, int diagonal, float fill = 0.0F) {
  for_each_element([&](int n, int i, int row, int column) {
    if (column > row + diagonal) fragment[n].x[i] = fill;
  });
}

// Adds the lane's share of the row sums of a * b.
FLA_DEVICE void add_row_dots(float (&sum)[2], const Fragment& a, const Fragment& b) {
  for_each_element([&](int n, int i, int, int) { sum[row_half(i)] += a[n].x[i] * b[n].x[i]; });
}

// Rounds a fragment, or widens an operand.
template <class T>
FLA_DEVICE void assign(Operand<T>& operand, const Fragment& fragment) {
  if constexpr (std::is_same_v<T, Split>) {
    Fragment rest;
    assign(operand.high, fragment);
    for_each_element<2>([&](int n, int i, int, int) {
      const float2 high = unpack<Bf16>(operand.high.blocks[n].r[i / 2]);
      rest[n].x[i] = fragment[n].x[i] - high.x;
      rest[n].x[i + 1] = fragment[n].x[i + 1] - high.y;
    });
    assign(operand.low, rest);
  } else {
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) {
      if constexpr (std::is_same_v<T, float>) {
        operand.blocks[n] = fragment[n];
      } else {
        operand.blocks[n] = to_a<T>(fragment[n]);
      }
    }
  }
}

template <class T>
FLA_DEVICE void assign(Fragment& fragment, const Operand<T>& operand) {
  if constexpr (std::is_same_v<T, Split>) {
    Fragment low;
    assign(fragment, operand.high);
    assign(low, operand.low);
    for_each_element([&](int n, int i, int, int) { fragment[n].x[i] += low[n].x[i]; });
  } else {
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) {
      if constexpr (std::is_same_v<T, float>) {
        fragment[n] = operand.blocks[n];
      } else {
        fragment[n] = to_accumulator(operand.blocks[n]);
      }
    }
  }
}

// This lane's address for moving block n of its warp's rows as four matrices.
template <class TileType>
FLA_DEVICE auto* lane_address(TileType& square, int n) {
  return square.at(first_fragment_row() + lane_index() % 16, 16 * n + lane_index() / 16 * 8);
}

// Each warp writes, or reads, its own rows of a tile in shared memory.
template <class T>
FLA_DEVICE void assign(SquareTile<T>& square, const Operand<T>& operand) {
  if constexpr (std::is_same_v<T, Split>) {
    assign(square.high, operand.high);
    assign(square.low, operand.low);
  } else if constexpr (std::is_same_v<T, float>) {
    for_each_element<2>([&](int n, int i, int row, int column) {
      as_vector<float2>(square.at(row, column)) = {operand.blocks[n].x[i], operand.blocks[n].x[i + 1]};
    });
  } else {
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) store_matrices(lane_address(square, n), operand.blocks[n].r);
  }
}

template <class T>
FLA_DEVICE void assign(Operand<T>& operand, const SquareTile<T>& square) {
  if constexpr (std::is_same_v<T, Split>) {
    assign(operand.high, square.high);
    assign(operand.low, square.low);
  } else if constexpr (std::is_same_v<T, float>) {
    for_each_element<2>([&](int n, int i, int row, int column) {
      const float2 pair = as_vector<float2>(square.at(row, column));
      operand.blocks[n].x[i] = pair.x;
      operand.blocks[n].x[i + 1] = pair.y;
    });
  } else {
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) load_matrices(operand.blocks[n].r, lane_address(square, n));
  }
}

template <class T>
FLA_DEVICE void assign(SquareTile<T>& square, const Fragment& fragment) {
  Operand<T> operand;
  assign(operand, fragment);
  assign(square, operand);
}

template <class T>
FLA_DEVICE void assign(Fragment& fragment, const SquareTile<T>& square) {
  Operand<T> operand;
  assign(operand, square);
  assign(fragment, operand);
}

// The same for each tile of a head. `from` is an array or a pointer.
template <class To, int kTiles, class From>
FLA_DEVICE void assign_tiles(To (&to)[kTiles], const From& from) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) assign(to[tile], from[tile]);
}

}  // namespace fla_verify::gpu::path_attention
