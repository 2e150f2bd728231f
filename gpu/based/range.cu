// Finds the Peaks of fp16 queries and keys. A block gives one part of each, and a thread takes whole rows.
#include "gpu/based/range.cuh"

#include "gpu/based/warp_rows.cuh"
#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"

namespace fla_verify::gpu::based_attention {
namespace {

constexpr int kWarps = 32, kThreads = kWarps * kWarpSize;

struct PeakParams {
  GlobalTensor q, k;
  Sequences sequences;
  Peaks* peaks;
};

FLA_DEVICE float largest_in_row(const GlobalMatrix& row) {
  float largest = 0.0F;
#pragma unroll
  for (int first = 0; first < kChannels; first += 8) {
    float x[8];
    if (row.vectorized && first + 8 <= row.columns) {
      widen(x, as_vector<uint4>(vector_at<Fp16>(row, 0, first)), DType::kFp16);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = row.load(0, first + i);
    }
    for (const float element : x) largest = fmaxf(largest, fabsf(element));
  }
  return largest;
}

// Over this thread's rows, among those of tokens that belong to a sequence.
FLA_DEVICE float largest_in(const GlobalTensor& tensor, const Sequences& sequences) {
  const int owned = sequences.packed() ? sequences.offset(sequences.count) : sequences.tokens;
  const int64_t rows = int64_t{sequences.packed() ? 1 : sequences.count} * owned * tensor.rows;
  float largest = 0.0F;
#pragma unroll 2
  for (int64_t row = block_index() * kThreads + thread_index(); row < rows;
       row += int64_t{Peaks::kParts} * kThreads) {
    const int64_t token = row / tensor.rows;
    const TokenRange range{static_cast<int>(token / owned), static_cast<int>(token % owned), 1};
    largest =
        fmaxf(largest, largest_in_row(tokens_as<Fp16>(tensor, range, static_cast<int>(row % tensor.rows))));
  }
  return largest;
}

__global__ void __launch_bounds__(kThreads) peak_kernel(const __grid_constant__ PeakParams p) {
  await_earlier_kernels();
  auto& splits = shared_memory<float[2][kWarps]>();
  const float of_q = largest_in(p.q, p.sequences), of_k = largest_in(p.k, p.sequences);
  const auto barrier = [] { sync_block(); };
  const float q = block_largest(of_q, splits[0], barrier), k = block_largest(of_k, splits[1], barrier);
  if (thread_index() != 0) return;
  p.peaks->q[block_index()] = q;
  p.peaks->k[block_index()] = k;
}

}  // namespace

void launch_peaks(const Input& q, const Input& k, const Sequences& sequences, Peaks* peaks, Stream stream) {
  launch(peak_kernel, early({Peaks::kParts, kThreads, sizeof(float[2][kWarps])}), stream,
         PeakParams{q, k, sequences, peaks});
}

}  // namespace fla_verify::gpu::based_attention
