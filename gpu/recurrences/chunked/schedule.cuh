// How the scans' blocks are laid over the GPU: whether the forward scan is fused with its neighbour, and in
// which order packed sequences start. The host decides what follows from the shapes, and a small kernel the
// rest.
#pragma once

#include "gpu/device/order.cuh"
#include "gpu/recurrences/chunked/segments.cuh"

namespace fla_verify::gpu::chunked {

// Fused scans hold a memory of this many tiles along each axis, and store no checkpoints.
inline constexpr int kFusedTiles = 2;

inline bool can_fuse(const Problem& p) {
  return p.x_tiles == kFusedTiles && p.y_tiles == kFusedTiles && !p.checkpoints.wanted();
}

// A fused step takes longer than the scan's alone, while its neighbour alone fills the GPU from any shape. So
// fusing pays only if, on average, enough blocks are at work while the longest runs.
struct FusionRule {
  int fewest_blocks = 0;  // 0 if there is no fused kernel for the call
  bool may_cut = false;   // a sequence's segments need its factors before the scan
  size_t shared_bytes = 0;
};

// Gives packed sequences the memory for `order` and for the device's choice, and a lone one its handover.
void take_schedule(Arena& arena, Problem& problem);

// Sets `fusion`, and starts the kernel that fills that memory.
void plan_schedule(Problem& problem, const FusionRule& rule, Stream stream);

// Runs `factor` and then the scan. A lone sequence's scan may leave multiprocessors idle. It then takes two
// windows, and the second's factors are made there while the first is scanned. `cost` is the time that one
// multiprocessor takes for a record's factors, in steps of the scan.
void factor_and_scan(Problem problem, void (*factor)(const Problem&, Stream), float cost, Stream stream);

// So a second window's factors do not wait for the kernel before them. One more block does that alone, which
// keeps the kernels after them in order.
FLA_HOST_DEVICE int waiting_blocks(const Problem& p) { return p.window.first > 0 ? 1 : 0; }

// In place of await_earlier_kernels(). Returns whether the block has factors to make.
FLA_DEVICE bool begin_factors(const Problem& p) {
  const bool only_waits = block_index() + waiting_blocks(p) == static_cast<int>(gridDim.x);
  if (waiting_blocks(p) == 0 || only_waits) await_earlier_kernels();
  return !only_waits;
}

}  // namespace fla_verify::gpu::chunked
