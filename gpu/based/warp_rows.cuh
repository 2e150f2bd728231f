// Moves a warp's 16 tokens of a 16-bit chunk between global memory, shared memory and registers. No other
// warp is involved, so sync_warp is the only barrier that these need. Any strides work.
#pragma once

#include "gpu/based/sweep.cuh"

namespace fla_verify::gpu::based_attention {

// Whether rows move as whole vectors, with 32-bit offsets inside a chunk. These functions take a matrix to be
// `vectorized` only if its tensor passes.
inline bool moves_in_vectors(const GlobalTensor& tensor) {
  return tensor.vectorized && tensor.columns % 8 == 0 && tensor.strides[1] >= 0 &&
         tensor.strides[1] < 1 << 24;
}

template <class T>
FLA_DEVICE T* vector_at(const GlobalMatrix& matrix, int row, int column) {
  return reinterpret_cast<T*>(matrix.data) + (row * static_cast<uint32_t>(matrix.row_stride) + column);
}

// A warp starts filling its 16 rows of a tile of either kind, with zeros beyond the source's edges.
template <class T, int kColumns, class Target>
FLA_DEVICE void start_rows(Target& target, const GlobalMatrix& source) {
  constexpr int kPerRow = kColumns / 8, kRowStep = kWarpSize / kPerRow;
  if (source.vectorized) {
    const int row = first_row() + lane_index() / kPerRow, column = lane_index() % kPerRow * 8;
    const int rows = column < source.columns ? source.rows - row : 0;
#pragma unroll
    for (int i = 0; i < 16; i += kRowStep) {
      copy_async(target.at(row + i % 8, column) + i / 8 * (target.at(8, 0) - target.at(0, 0)),
                 vector_at<T>(source, row + i, column), i < rows ? 16 : 0);
    }
    return;
  }
#pragma unroll 1
  for (int first = 0; first < 16 * kColumns; first += kWarpSize) {
    const int i = pinned(first + lane_index()), row = first_row() + i / kColumns, column = i % kColumns;
    *target.at(row, column) = source.contains(row, column)
                                  ? reinterpret_cast<const T*>(source.data)[source.offset(row, column)]
                                  : T{0};
  }
}

// The same for one number of each token.
FLA_DEVICE void start_numbers(float (&target)[kChunk], const GlobalMatrix& source) {
  const int token = first_row() + lane_index();
  if (lane_index() >= 16) return;
  copy_async_word(target + token, reinterpret_cast<const float*>(source.data) + token * source.row_stride,
                  source.contains(token, 0) ? 4 : 0);
}

// The warp's rows of a tile, as operands.
template <class T>
FLA_DEVICE void read_rows(Pieces<1, T> (&blocks)[kTileBlocks], const SwizzledTile<T, kChunk>& tile) {
#pragma unroll
  for (int n = 0; n < kTileBlocks; ++n)
    load_matrices(blocks[n].piece[0].r,
                  tile.at(first_row() + lane_index() % 16, 16 * n + lane_index() / 16 * 8));
}

// Rounds and stores the warp's rows by way of a tile, so that each store fills whole lines.
template <class T>
FLA_DEVICE void write_rows(const GlobalMatrix& target, const Accumulator (&blocks)[kTileBlocks],
                           SwizzledTile<T, kChunk>& tile) {
  constexpr int kPerRow = kTileWidth / 8, kRowStep = kWarpSize / kPerRow;
#pragma unroll
  for (int n = 0; n < kTileBlocks; ++n)
    store_matrices(tile.at(first_row() + lane_index() % 16, 16 * n + lane_index() / 16 * 8),
                   to_a<T>(blocks[n]).r);
  sync_warp();
  if (target.vectorized) {
    const int row = first_row() + lane_index() / kPerRow, column = lane_index() % kPerRow * 8;
    const int rows = column < target.columns ? target.rows - row : 0;
    uint4 vectors[16 / kRowStep];
#pragma unroll
    for (int i = 0; i < 16; i += kRowStep)
      vectors[i / kRowStep] = as_vector<uint4>(tile.at(row + i % 8, column) + i / 8 * 8 * kTileWidth);
#pragma unroll
    for (int i = 0; i < 16; i += kRowStep) {
      if (i < rows) store_vector(vector_at<T>(target, row + i, column), vectors[i / kRowStep]);
    }
    return;
  }
#pragma unroll 1
  for (int first = 0; first < 16 * kTileWidth; first += kWarpSize) {
    const int i = pinned(first + lane_index()), row = first_row() + i / kTileWidth, column = i % kTileWidth;
    if (target.contains(row, column))
      reinterpret_cast<T*>(target.data)[target.offset(row, column)] = *tile.at(row, column);
  }
}

// The same for a single block, straight from the registers.
template <class T>
FLA_DEVICE void write_block(const GlobalMatrix& target, Accumulator block) {
  if (target.vectorized) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; i += 2) {
      const int row = first_row() + Accumulator::row(i), column = Accumulator::column(i);
      T* pair = vector_at<T>(target, row, column);
      if constexpr (std::is_same_v<T, float>) {
        if (target.contains(row, column)) as_vector<float2>(pair) = {block.x[i], block.x[i + 1]};
      } else {
        if (target.contains(row, column)) as_vector<uint32_t>(pair) = pack<T>(block.x[i], block.x[i + 1]);
      }
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < Accumulator::kSize; ++i) {
    const int row = pinned(first_row() + Accumulator::row(i)), column = Accumulator::column(i);
    if (target.contains(row, column))
      reinterpret_cast<T*>(target.data)[target.offset(row, column)] = from_float<T>(block.x[0]);
#pragma unroll
    for (int j = 1; j < Accumulator::kSize; ++j) block.x[j - 1] = block.x[j];
  }
}

}  // namespace fla_verify::gpu::based_attention
