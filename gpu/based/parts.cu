// Adds the parts of dq or dk that the tiles of values leave in fp32. A thread has four channels of one row.
#include "gpu/based/splits.cuh"
#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"

namespace fla_verify::gpu::based_attention {
namespace {

constexpr int kSumThreads = 256, kLanesInRow = kChannels / 4;

struct PartSums {
  const float* parts;
  GlobalTensor dx;
  int64_t rows;  // B T H
  int tokens, tiles;
};

__global__ void __launch_bounds__(kSumThreads) add_parts_kernel(const __grid_constant__ PartSums p) {
  await_earlier_kernels();
  const int64_t row = (int64_t{block_index()} * kSumThreads + thread_index()) / kLanesInRow,
                token = row / p.dx.rows;
  if (row >= p.rows) return;
  const int channel = thread_index() % kLanesInRow * 4;
  float sum[4] = {};
  for (int tile = 0; tile < p.tiles; ++tile) {
    const float4 part = as_vector<float4>(p.parts + (row * p.tiles + tile) * kChannels + channel);
    sum[0] += part.x;
    sum[1] += part.y;
    sum[2] += part.z;
    sum[3] += part.w;
  }
  const TokenRange range{static_cast<int>(token / p.tokens), static_cast<int>(token % p.tokens), 1};
  const GlobalMatrix dx = p.dx.tokens(range, static_cast<int>(row % p.dx.rows));
#pragma unroll
  for (int i = 0; i < 4; ++i) dx.store(0, channel + i, sum[i]);
}

}  // namespace

void launch_part_sums(const Sweep& sweep, const Splits& splits, const GlobalTensor& dx, Stream stream) {
  const int64_t rows = sweep.batch() * sweep.sequences.tokens * dx.rows;
  launch(add_parts_kernel, early({ceil_div(rows * kLanesInRow, kSumThreads), kSumThreads}), stream,
         PartSums{splits.parts, dx, rows, sweep.sequences.tokens, sweep.tiles});
}

}  // namespace fla_verify::gpu::based_attention
