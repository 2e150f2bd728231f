// Moves a warp's 16 tokens of a 16-bit chunk between global memory, shared memory and registers. No other
// warp is involved, so sync_warp is the only barrier that these need. Any strides work.
#pragma once

#include "gpu/based/sweep.cuh"

namespace fla_verify::gpu::taylor {

// A warp starts filling its 16 rows of a tile or a panel, with zeros beyond the source's edges.
template <class T, int kColumns, class Target>
FLA_DEVICE void start_rows(Target& target, const GlobalMatrix& source) {
  constexpr int kPerRow = kColumns / 8, kRowStep = kWarpSize / kPerRow;
  const int row = pinned(first_row() + lane_index() / kPerRow), column = pinned(lane_index() % kPerRow * 8);
  const T* data = reinterpret_cast<const T*>(source.data) + row * source.row_stride;
  if (source.vectorized && source.columns % 8 == 0) {
#pragma unroll
    for (int i = 0; i < 16; i += kRowStep)
      copy_async(target.at(row + i, column), data + i * source.row_stride + column,
                 source.contains(row + i, column) ? 16 : 0);
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 16; i += kRowStep, data += kRowStep * source.row_stride) {
    T* vector = target.at(row + i, column);
#pragma unroll 1
    for (int j = 0; j < 8; ++j)
      vector[j] = source.contains(row + i, column + j) ? data[(column + j) * source.column_stride] : T{0};
  }
}

// The same for one number of each token.
FLA_DEVICE void start_numbers(float (&target)[kChunk], const GlobalMatrix& source) {
  const int token = first_row() + lane_index();
  if (lane_index() >= 16) return;
  copy_async_word(target + token, reinterpret_cast<const float*>(source.data) + token * source.row_stride,
                  source.contains(token, 0) ? 4 : 0);
}

// The warp's rows of a panel, as operands.
template <class T>
FLA_DEVICE void read_rows(Pieces<1, T> (&blocks)[kPanelBlocks], const Panel<T, kChunk>& panel) {
#pragma unroll
  for (int n = 0; n < kPanelBlocks; ++n)
    load_matrices(blocks[n].piece[0].r,
                  panel.at(first_row() + lane_index() % 16, 16 * n + lane_index() / 16 * 8));
}

// Rounds and stores the warp's rows by way of a panel, so that each store fills whole lines.
template <class T>
FLA_DEVICE void write_rows(const GlobalMatrix& target, const Accumulator (&blocks)[kPanelBlocks],
                           Panel<T, kChunk>& panel) {
  constexpr int kPerRow = kPanelWidth / 8, kRowStep = kWarpSize / kPerRow;
#pragma unroll
  for (int n = 0; n < kPanelBlocks; ++n)
    store_matrices(panel.at(first_row() + lane_index() % 16, 16 * n + lane_index() / 16 * 8),
                   to_a<T>(blocks[n]).r);
  sync_warp();
  const int row = pinned(first_row() + lane_index() / kPerRow), column = pinned(lane_index() % kPerRow * 8);
  T* data = reinterpret_cast<T*>(target.data) + row * target.row_stride;
  if (target.vectorized && target.columns % 8 == 0) {
    uint4 vectors[16 / kRowStep];
#pragma unroll
    for (int i = 0; i < 16; i += kRowStep)
      vectors[i / kRowStep] = as_vector<uint4>(panel.at(row + i, column));
#pragma unroll
    for (int i = 0; i < 16; i += kRowStep) {
      if (target.contains(row + i, column))
        store_vector(data + i * target.row_stride + column, vectors[i / kRowStep]);
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 16; i += kRowStep, data += kRowStep * target.row_stride) {
#pragma unroll 1
    for (int j = 0; j < 8 && target.contains(row + i, column + j); ++j)
      data[(column + j) * target.column_stride] = panel.at(row + i, column)[j];
  }
}

}  // namespace fla_verify::gpu::taylor
