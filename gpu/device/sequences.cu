#include "gpu/device/sequences.cuh"

#include <algorithm>

#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"

namespace fla_verify::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBlocks = 256;
constexpr int kMaxTensors = 8;

struct ZeroParams {
  Sequences sequences;
  GlobalTensor tensors[kMaxTensors];
  int count;
};

// Blocks take turns at the unowned tokens, of which there are usually none.
__global__ void zero_unowned_kernel(const __grid_constant__ ZeroParams p) {
  await_earlier_kernels();
  const int64_t first = p.sequences.offset(p.sequences.count);
  for (int64_t token = first + block_index(); token < p.sequences.tokens; token += gridDim.x) {
    for (int i = 0; i < p.count; ++i) {
      const GlobalTensor& tensor = p.tensors[i];
      for (int head = warp_index(); head < tensor.rows; head += kThreads / kWarpSize) {
        const GlobalMatrix row = tensor.tokens({0, static_cast<int>(token), 1}, head);
        for (int column = lane_index(); column < row.columns; column += kWarpSize) row.store(0, column, 0.0F);
      }
    }
  }
}

}  // namespace

void zero_unowned_tokens(const Sequences& sequences, std::initializer_list<Output> tensors, Stream stream) {
  if (!sequences.packed()) return;
  const Grid grid = early({std::min(sequences.tokens, kMaxBlocks), kThreads});
  ZeroParams params{.sequences = sequences};
  for (const Output& tensor : tensors) {
    if (tensor) params.tensors[params.count++] = tensor;
    if (params.count == kMaxTensors) {
      launch(zero_unowned_kernel, grid, stream, params);
      params.count = 0;
    }
  }
  if (params.count > 0) launch(zero_unowned_kernel, grid, stream, params);
}

}  // namespace fla_verify::gpu
