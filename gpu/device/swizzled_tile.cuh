// Tiles in shared memory in the layout that wgmma and the copy engine use, and their transfers.
#pragma once

#include "gpu/device/mma.cuh"

namespace fla_verify::gpu {

inline constexpr int kWarpgroupSize = 4 * kWarpSize;
inline constexpr int kTileWidth = 64;
inline constexpr int kTileBlocks = kTileWidth / 16;
inline constexpr int kTileAlignment = 1024;

// Rows of 128 bytes, whose 16-byte vectors are permuted by the row number: wgmma's 128-byte swizzle. A tile
// must start at a multiple of kTileAlignment, so tiles come first in a struct given to tile_memory.
template <class T, int kRows>
struct alignas(16) SwizzledTile {
  static_assert(sizeof(T) == 2 && kRows % 8 == 0);
  T elements[kRows * kTileWidth];

  FLA_DEVICE T* at(int row, int column) { return elements + row * kTileWidth + (column ^ (row & 7) * 8); }
  FLA_DEVICE const T* at(int row, int column) const {
    return const_cast<SwizzledTile*>(this)->at(row, column);
  }
};

template <class Shared>
FLA_DEVICE Shared& tile_memory() {
#ifdef FLA_EMULATED
  return shared_memory<Shared>();
#else
  extern __shared__ __align__(1024) unsigned char aligned_block_memory[];
  return *reinterpret_cast<Shared*>(aligned_block_memory);
#endif
}

// Which index of the tile a product sums over.
enum class Over { kColumns, kRows };

// The block at (row, column), as the right factor of one warp's product.
template <Over kOver, class T, int kRows>
FLA_DEVICE OperandB<T> load_tile_block(const SwizzledTile<T, kRows>& tile, int row, int column) {
  const int lane = lane_index();
  OperandB<T> block;
  if constexpr (kOver == Over::kRows) {
    load_matrices<true>(block.r, tile.at(row + lane % 16, column + lane / 16 * 8));
  } else {
    load_matrices(block.r, tile.at(row + lane % 8 + lane / 16 * 8, column + (lane & 8)));
  }
  return block;
}

// Pinned, since some kernels have no registers for the addresses that would be hoisted out of their loops.
FLA_DEVICE int thread_in_group() { return pinned(thread_index()) & (kWarpgroupSize - 1); }
FLA_DEVICE int warp_in_group() { return thread_in_group() / kWarpSize; }

// This lane's row address for block (row, column), whose quarters are taken down first, or across first.
template <bool kAcross, class TileType>
FLA_DEVICE auto* lane_address(TileType& tile, int row, int column) {
  const int lane = thread_in_group() % kWarpSize, lower = kAcross ? lane / 16 : lane / 8 % 2,
            right = kAcross ? lane / 8 % 2 : lane / 16;
  return tile.at(lane % 8, 16 * column + 8 * right) + kTileWidth * (16 * row + 8 * lower);
}

// Block (row, column), as it is stored or transposed.
template <bool kTransposed = false, class T>
FLA_DEVICE OperandA<T> get_block(const SwizzledTile<T, kTileWidth>& tile, int row, int column) {
  OperandA<T> a;
  load_matrices<kTransposed>(a.r, lane_address<kTransposed>(tile, row, column));
  return a;
}

template <bool kTransposed = false, class T>
FLA_DEVICE void put_block(SwizzledTile<T, kTileWidth>& tile, int row, int column, const OperandA<T>& a) {
  store_matrices<kTransposed>(lane_address<kTransposed>(tile, row, column), a.r);
}

// Starts filling `rows` rows of a tile, from `first_row` on, from the top left of `source`, with zeros
// beyond its edges. The source has the tile's type. Otherwise as load_tile.
template <int kThreads, class T, int kRows>
FLA_DEVICE void load_swizzled(SwizzledTile<T, kRows>& tile, const GlobalMatrix& source, int thread,
                              int first_row = 0, int rows = kRows) {
  static_assert(kThreads % 64 == 0, "a thread keeps its place in the swizzle");
  constexpr int kRowStep = kThreads / 8;
  const int column = thread % 8 * 8, count = min(source.columns - column, 8);
  int row = first_row + thread / 8;
  T* target = tile.at(row, column);
  const T* data = reinterpret_cast<const T*>(source.data) + source.offset(row, column);
  const int end = first_row + rows, live_end = count > 0 ? min(end, source.rows) : 0;
  const auto advance = [&] {  // NOLINTBEGIN(bugprone-infinite-loop): this moves `row`
    row += kRowStep;
    target += kRowStep * kTileWidth;
    data += kRowStep * source.row_stride;
  };
  if (source.vectorized) {
#pragma unroll 2
    for (; row < live_end; advance()) copy_async(target, data, count * int{sizeof(T)});
  } else {
#pragma unroll 1
    for (; row < live_end; advance()) {
#pragma unroll
      for (int i = 0; i < 8; ++i) target[i] = i < count ? data[i * source.column_stride] : T{0};
    }
  }
#pragma unroll 1
  for (; row < end; advance()) as_vector<uint4>(target) = uint4{0, 0, 0, 0};
}  // NOLINTEND(bugprone-infinite-loop)

// Walks over blocks of rows that fill tiles side by side, with one pointer for each thread of a warpgroup.
// The matrix is vectorized, and exactly as wide as the tiles.
template <class T>
class TileStream {
 public:
  FLA_DEVICE explicit TileStream(const GlobalMatrix& source)
      : data_(reinterpret_cast<const T*>(source.data) + (row() * source.row_stride + column())),
        stride_(source.row_stride) {}

  // Starts loading the next block, then moves by `blocks` blocks.
  template <int kRows, int kTiles>
  FLA_DEVICE void load(SwizzledTile<T, kRows> (&tiles)[kTiles], int blocks) {
    data_ = pinned(data_);  // or the caller's loop keeps a pointer for every copy
#pragma unroll
    for (int step = 0; step < kRows; step += kRowStep) {
#pragma unroll
      for (int p = 0; p < kTiles; ++p)
        copy_async(tiles[p].at(row(), column()) + step * kTileWidth, data_ + p * kTileWidth);
      data_ += (step + kRowStep < kRows ? kRowStep : blocks * kRows - step) * stride_;
    }
  }

 private:
  static constexpr int kRowStep = kWarpgroupSize / 8;
  static FLA_DEVICE int row() { return static_cast<int>(threadIdx.x % kWarpgroupSize / 8); }
  static FLA_DEVICE int column() { return static_cast<int>(threadIdx.x % 8 * 8); }

  const T* data_;
  int64_t stride_;
};

}  // namespace fla_verify::gpu
