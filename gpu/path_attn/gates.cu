// Running sums of the gates, and of their gradient, in fp64. A thread block takes one sequence and query
// head; each warp sums a stretch of its blocks, and then scans it from the total of the stretches before.
#include <algorithm>

#include "gpu/path_attn/cotangent_scaling.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

constexpr int kMaxWarps = 32;

// In base-2 logits: far past where a weight is zero, and small enough for fp64 sums to keep the other gates.
constexpr double kLargestGate = 0x1p28;

struct WarpTotals {
  double totals[kMaxWarps];
};

FLA_DEVICE double from_lane(double x, int lane) {
  const auto bits = __builtin_bit_cast(uint2, x);
  return __builtin_bit_cast(double, uint2{shuffle(bits.x, lane), shuffle(bits.y, lane)});
}

FLA_DEVICE double sum_up_to_lane(double x) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const double below = from_lane(x, max(lane_index() - distance, 0));
    if (lane_index() >= distance) x += below;
  }
  return x;
}

// Calls visit(block, i, before, since, total) for each element i of each block: the sum of value(block, i)
// over the blocks before, over this block up to i, and over all this block.
template <class Value, class Visit>
FLA_DEVICE void scan_blocks(int blocks, Value value, Visit visit) {
  const int stretch = ceil_div(blocks, static_cast<int>(blockDim.x) / kWarpSize), even = 2 * lane_index();
  const int begin = warp_index() * stretch, end = min(begin + stretch, blocks);
  double* totals = shared_memory<WarpTotals>().totals;
  double own = 0;
#pragma unroll 4
  for (int block = begin; block < end; ++block) own += value(block, even) + value(block, even + 1);
  own = sum_up_to_lane(own);
  if (lane_index() == kWarpSize - 1) totals[warp_index()] = own;
  sync_block();

  double before = 0;
  for (int warp = 0; warp < warp_index(); ++warp) before += totals[warp];
  for (int block = begin; block < end; ++block) {
    const double second = value(block, even + 1), since = sum_up_to_lane(value(block, even) + second);
    const double total = from_lane(since, kWarpSize - 1);
    visit(block, even, before, since - second, total);
    visit(block, even + 1, before, since, total);
    before += total;
  }
}

struct GatedHead {
  TokenRange whole;
  int head, blocks;
  int64_t first_entry, first_key_entry;

  FLA_DEVICE explicit GatedHead(const Problem& p) : head(block_index() % (p.heads * p.group)) {
    const int sequence = block_index() / (p.heads * p.group);
    whole = p.sequences.sequence(sequence);
    blocks = ceil_div(whole.length, kBlock);
    const int64_t first_slot = p.sequences.first_slot(sequence, kBlock);
    first_entry = int64_t{head} * p.slots + first_slot;
    first_key_entry = int64_t{head / p.group} * p.slots + first_slot;
  }
};

__global__ void __launch_bounds__(kMaxWarps* kWarpSize) gate_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const GatedHead own(p);
  const GlobalMatrix g = p.g.tokens(own.whole, own.head);
  const auto value = [&](int block, int i) {
    const double gate = double{g.load(block * kBlock + i)} * p.logit_scale;
    return gate < -kLargestGate ? -kLargestGate : gate;
  };
  scan_blocks(own.blocks, value, [&](int block, int i, double before, double since, double total) {
    const int64_t entry = own.first_entry + block;
    GateTerms& terms = p.gates[entry];
    const auto rounded = static_cast<float>(since);
    terms.since[i] = rounded;
    terms.excess[i] = static_cast<float>(rounded - since);
    const auto after = static_cast<float>(total - since);
    terms.after[i] = after;
    if (p.factored_gates != nullptr) p.factored_gates[entry].after.set(i, after, p.logit_scale);
    if (i > 0) return;
    const LongSum through = LongSum::of(before + total);
    terms.before = LongSum::of(before);
    terms.through = through;
    if (p.factored_gates != nullptr) p.factored_gates[entry].through = through;
  });
}

// dg_t is the sum of dG_i over i >= t. It runs beside the end of factor_gradients.
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    gate_gradient_kernel(const __grid_constant__ Problem p) {
  const GatedHead own(p);
  const GlobalMatrix dg = p.dg.tokens(own.whole, own.head);
  const float* sums = p.d_gate_sums + own.first_entry * kBlock;
  const float scale_factor = cotangent_scale_factor(p, own.first_key_entry, own.blocks);
  const auto token = [&](int block, int i) { return (own.blocks - block) * kBlock - 1 - i; };
  scan_blocks(
      own.blocks, [&](int block, int i) { return double{sums[token(block, i)]}; },
      [&](int block, int i, double before, double since, double /*total*/) {
        dg.store(token(block, i), 0, static_cast<float>(before + since) * scale_factor);
      });
  await_earlier_kernels();
}

Grid scan_grid(const Problem& p) {
  const int warps = std::clamp(p.sequences.tokens / (2 * kBlock), 1, kMaxWarps);
  return {int64_t{p.sequences.count} * p.heads * p.group, warps * kWarpSize, sizeof(WarpTotals)};
}

}  // namespace

// The factor kernel runs beside this one. Large thread blocks would keep it off their multiprocessors.
void sum_gates(const Problem& p, Stream stream) {
  Grid grid = scan_grid(p);
  if (4 * grid.blocks > device_limits().multiprocessors) grid.threads = std::min(grid.threads, 8 * kWarpSize);
  launch(gate_kernel, early(grid), stream, p);
}

void gate_gradients(const Problem& p, Stream stream) {
  if (p.dg.present()) launch(gate_gradient_kernel, early(scan_grid(p)), stream, p);
}

}  // namespace fla_verify::gpu::path_attention
