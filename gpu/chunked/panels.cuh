// One chunk of a caller's tensor in shared memory, as [token, channel] in panels that wgmma can read.
#pragma once

#include "gpu/chunked/blocks.cuh"
#include "gpu/device/warpgroup.cuh"

namespace fla_verify::gpu::chunked {

template <class T>
using TokenPanel = Panel<T, kChunk>;

// Whether every 16 bytes of a row are all inside the matrix or all outside, and aligned.
FLA_DEVICE bool has_whole_vectors(const GlobalMatrix& matrix) {
  return matrix.vectorized && matrix.columns % 8 == 0;
}

// A warpgroup starts filling `count` panels side by side from the top left of `source`, with zeros beyond its
// edges. The source has the panels' type. Otherwise as load_tile.
template <class T, int kPanels>
FLA_DEVICE void load_panels(TokenPanel<T> (&panels)[kPanels], const GlobalMatrix& source,
                            int count = kPanels) {
  constexpr int kRowStep = kWarpgroupSize / 8;
  const int thread = thread_in_group(), row = thread / 8, column = thread % 8 * 8;
  const T* data = reinterpret_cast<const T*>(source.data);
  if (!has_whole_vectors(source)) {
#pragma unroll 1
    for (int i = 0; i < count * kChunk / kRowStep * 8; ++i) {
      const int r = row + (i / 8 & 3) * kRowStep, c = column + (i >> 5) * kChunk + (i & 7);
      panels[i >> 5].at(r, column)[i & 7] = source.contains(r, c) ? data[source.offset(r, c)] : T{0};
    }
    return;
  }
  data += row * source.row_stride + column;
#pragma unroll
  for (int n = 0; n < kPanels; ++n) {
    if (n >= count) break;
#pragma unroll
    for (int step = 0; step < kChunk; step += kRowStep) {
      copy_async(panels[n].at(row, column) + step * kChunk, data + step * source.row_stride + kChunk * n,
                 source.contains(row + step, column + kChunk * n) ? 16 : 0);
    }
  }
}

// A warpgroup writes the part of a panel that lies inside `target`.
template <class T>
FLA_DEVICE void store_panel(const GlobalMatrix& target, const TokenPanel<T>& panel) {
  constexpr int kRowStep = kWarpgroupSize / 8, kSteps = kChunk / kRowStep;
  const int thread = thread_in_group(), row = thread / 8, column = thread % 8 * 8;
  T* data = reinterpret_cast<T*>(target.data) + target.offset(row, column);
  if (has_whole_vectors(target)) {
#pragma unroll 1
    for (int r = row; r < kChunk && target.contains(r, column);
         r += kRowStep, data += kRowStep * target.row_stride) {
      as_vector<uint4>(data) = as_vector<uint4>(panel.at(r, column));
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 8 * kSteps; ++i) {
    const int down = i / 8 * kRowStep, right = i % 8;
    if (target.contains(row + down, column + right))
      data[target.offset(down, right)] = panel.at(row + down, column)[right];
  }
}

}  // namespace fla_verify::gpu::chunked
