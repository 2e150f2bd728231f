// One chunk of a caller's tensor in shared memory, as [token, channel] in tiles that wgmma can read.
#pragma once

#include "gpu/device/warpgroup.cuh"
#include "gpu/recurrences/chunked/blocks.cuh"

namespace fla_verify::gpu::chunked {

template <class T>
using TokenTile = SwizzledTile<T, kChunk>;

// Where a tile lies in a caller's tensor.
struct TileCoord {
  TokenRange tokens;
  int head, tile;

  FLA_DEVICE bool is_whole_chunk() const { return is_64(tokens.length); }

  FLA_DEVICE GlobalMatrix in(const GlobalTensor& tensor) const {
    return tensor.tokens(tokens, head).from(0, kChunk * tile);
  }
};

// Whether every 16 bytes of a row are all inside the matrix or all outside, and aligned.
FLA_DEVICE bool has_whole_vectors(const GlobalMatrix& matrix) {
  return matrix.vectorized && matrix.columns % 8 == 0;
}

// A warpgroup starts filling `count` tiles side by side from the top left of `source`, with zeros beyond its
// edges. The source has the tiles' type. Otherwise as load_tile.
template <class T, int kTiles>
FLA_DEVICE void load_tiles(TokenTile<T> (&tiles)[kTiles], const GlobalMatrix& source, int count = kTiles) {
  constexpr int kRowStep = kWarpgroupSize / 8;
  const int thread = thread_in_group(), row = thread / 8, column = thread % 8 * 8;
  const T* data = reinterpret_cast<const T*>(source.data);
  if (!has_whole_vectors(source)) {
#pragma unroll 1
    for (int i = 0; i < count * kChunk / kRowStep * 8; ++i) {
      const int r = row + (i / 8 & 3) * kRowStep, c = column + (i >> 5) * kChunk + (i & 7);
      tiles[i >> 5].at(r, column)[i & 7] = source.contains(r, c) ? data[source.offset(r, c)] : T{0};
    }
    return;
  }
  data += row * source.row_stride + column;
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    if (n >= count) break;
#pragma unroll
    for (int step = 0; step < kChunk; step += kRowStep) {
      copy_async(tiles[n].at(row, column) + step * kChunk, data + step * source.row_stride + kChunk * n,
                 source.contains(row + step, column + kChunk * n) ? 16 : 0);
    }
  }
}

// A warpgroup writes the part of a tile that lies inside `target`.
template <class T>
FLA_DEVICE void store_swizzled(const GlobalMatrix& target, const TokenTile<T>& tile) {
  constexpr int kRowStep = kWarpgroupSize / 8, kSteps = kChunk / kRowStep;
  const int thread = thread_in_group(), row = thread / 8, column = thread % 8 * 8;
  T* data = reinterpret_cast<T*>(target.data) + target.offset(row, column);
  if (has_whole_vectors(target)) {
#pragma unroll 1
    for (int r = row; r < kChunk && target.contains(r, column);
         r += kRowStep, data += kRowStep * target.row_stride) {
      as_vector<uint4>(data) = as_vector<uint4>(tile.at(r, column));
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 8 * kSteps; ++i) {
    const int down = i / 8 * kRowStep, right = i % 8;
    if (target.contains(row + down, column + right))
      data[target.offset(down, right)] = tile.at(row + down, column)[right];
  }
}

}  // namespace fla_verify::gpu::chunked
