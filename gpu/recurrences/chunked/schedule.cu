// Ownership: one block, with a thread for each sequence that is put in order.
#include "gpu/recurrences/chunked/schedule.cuh"

#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;

struct ScheduleParams {
  Problem problem;
  FusionRule rule;

  // The most chunks that one block of a fused scan takes, of a sequence of so many tokens.
  FLA_HOST_DEVICE int longest_run(int tokens) const {
    return ceil_div(rule.may_cut && is_cut(problem.segments, tokens) ? problem.segments.length : tokens,
                    kChunk);
  }

  template <class Count>
  FLA_HOST_DEVICE bool pays(Count chunks, Count longest) const {
    return chunks * Count(problem.heads) >= Count(rule.fewest_blocks) * longest;
  }
};

struct ScheduleShared {
  int lengths[kThreads];
  float2 shares[kWarps];  // of the chunks, and of the longest run
};

__global__ void __launch_bounds__(kThreads) schedule_kernel(const __grid_constant__ ScheduleParams launch) {
  await_earlier_kernels();
  const Problem& p = launch.problem;
  auto& shared = shared_memory<ScheduleShared>();
  const int thread = thread_index(), count = p.sequences.count;
  float chunks = 0.0F, longest = 0.0F;
  for (int n = thread; n < count; n += kThreads) {
    const int tokens = shared.lengths[thread] = p.sequences.sequence(n).length;
    chunks += static_cast<float>(ceil_div(tokens, kChunk));
    longest = fmaxf(longest, static_cast<float>(launch.longest_run(tokens)));
  }
  const float2 share{warp_sum(chunks), warp_max(longest)};
  if (lane_index() == 0) shared.shares[warp_index()] = share;
  sync_block();
  const float2 other = shared.shares[lane_index() % kWarps];
  const bool pays = launch.pays(warp_sum<kWarps>(other.x), warp_max<kWarps>(other.y));
  if (thread == 0 && p.fusion.chosen != nullptr) *p.fusion.chosen = pays ? 1 : 0;
  if (p.order == nullptr || thread >= count) return;
  const int own = shared.lengths[thread];
  int rank = 0;
  for (int n = 0; n < count; ++n) rank += shared.lengths[n] > own || (shared.lengths[n] == own && n < thread);
  p.order[rank] = thread;
}

}  // namespace

void take_schedule(Arena& arena, Problem& p) {
  if (!p.sequences.packed()) return;
  p.choice = arena.take<int>(2);
  const int count = p.sequences.count;
  if (count <= kThreads && int64_t{count} * p.heads > kBlocksToFill) p.order = arena.take<int>(count);
}

void plan_fusion(Problem& p, const FusionRule& rule) {
  const int64_t blocks = rule.may_cut ? p.scan_blocks() : int64_t{p.sequences.count} * p.heads;
  const bool possible = rule.fewest_blocks > 0 && can_fuse(p) && blocks >= rule.fewest_blocks &&
                        runs_hopper_kernel(rule.shared_bytes);
  if (possible && p.sequences.packed()) {
    p.fusion.chosen = p.choice;
  } else if (possible) {
    const ScheduleParams host{p, rule};
    const int64_t waves = ceil_div(blocks, int64_t{rule.resident} * device_limits().multiprocessors);
    p.fusion.certain =
        host.pays<int64_t>(p.sequences.chunk_slots(kChunk), waves * host.longest_run(p.sequences.tokens));
  }
}

void plan_schedule(Problem& p, const FusionRule& rule, Stream stream) {
  plan_fusion(p, rule);
  if (p.fusion.chosen != nullptr || p.order != nullptr)
    launch(schedule_kernel, early({1, kThreads, sizeof(ScheduleShared)}), stream, {p, rule});
}

}  // namespace fla_verify::gpu::chunked
