// How the scans' blocks are laid over the GPU: whether a scan is fused with its neighbour, and in
// which order packed sequences start. The host decides what follows from the shapes, and a small kernel the
// rest.
#pragma once

#include <algorithm>

#include "gpu/core/runtime.h"
#include "gpu/recurrences/chunked/segments.cuh"

namespace fla_verify::gpu::chunked {

// Fused scans hold a memory of this many tiles along each axis, and store no checkpoints.
inline constexpr int kFusedTiles = 2;

inline bool can_fuse(const Problem& p) {
  return p.x_tiles == kFusedTiles && p.y_tiles == kFusedTiles && !p.checkpoints.wanted();
}

// The fused and pipelined kernels need Hopper's registers and shared memory, so the portable code leaves
// their bodies out. The emulation has them, to test them.
#if defined(FLA_WGMMA) || !defined(__CUDA_ARCH__)
inline constexpr bool kHasHopperKernels = true;
#else
inline constexpr bool kHasHopperKernels = false;
#endif

inline bool runs_hopper_kernel(size_t shared_bytes) {
#ifndef FLA_EMULATED
  if (!device_limits().hopper) return false;
#endif
  return shared_bytes <= device_limits().shared_bytes;
}

// A fused step takes longer than the scan's alone, while its neighbour alone fills the GPU from any shape. So
// fusing pays only if, on average, enough blocks are at work while the longest runs.
struct FusionRule {
  int fewest_blocks = 0;  // 0 if there is no fused kernel for the call
  bool may_cut = false;   // a sequence's segments need its factors before the scan
  size_t shared_bytes = 0;
  int resident = 1;  // blocks on a multiprocessor; each wave of them needs the fewest
};

inline int mean_length(const Sequences& sequences) {
  return sequences.tokens / (sequences.packed() ? std::max(sequences.count, 1) : 1);
}

// So many of the GPU's multiprocessors, rounded up.
inline int percent_of_gpu(int percent) { return ceil_div(device_limits().multiprocessors * percent, 100); }

// Where Oja's reading is fused with its scan, and where its factors are too. The kernels apart look only at
// the first choice, so the second must imply it.
inline constexpr int kPercentForReading = 48, kPercentForOjaFactors = 80;
static_assert(kPercentForReading <= kPercentForOjaFactors);

// A kernel that makes the factors and scans whole sequences. It is for bf16.
struct ScanWithFactors {
  void (*launch)(const Problem& problem, Stream stream) = nullptr;
  FusionRule rule;
};

ScanWithFactors fused_token_scan(const Problem& problem);
ScanWithFactors fused_channel_scan();
ScanWithFactors fused_oja_scan();

// Oja's reverse scan, wherever its forward was fused with the factors.
void factor_probes_and_scan_reverse(Problem problem, Stream stream);

// Gives packed sequences the memory for `order` and for the device's two choices: of the factors, and of the
// reading.
void take_schedule(Arena& arena, Problem& problem);

// Sets `fusion`. The second also starts the kernel that fills that memory.
void plan_fusion(Problem& problem, const FusionRule& rule);
void plan_schedule(Problem& problem, const FusionRule& rule, Stream stream);

}  // namespace fla_verify::gpu::chunked
