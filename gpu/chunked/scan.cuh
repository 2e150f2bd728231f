// Carries the memory, or its cotangent, from chunk to chunk: see problem.cuh. scan_forward.cu and
// scan_reverse.cu each give it a step.
//
// Ownership
//   Block: one (sequence, head) and 32, 64 or 128 rows of M, whichever best fills the GPU. All 8 warps fetch.
//   Warp:  16 rows, in fp32 accumulators. Each product's result is the next one's A operand, so the chain
//   from
//          chunk to chunk never leaves the warp's registers.
//
// Shared memory: as many stages as fit, up to 3. At X = 128 a stage takes from 62 to 83 kB.
//
// Rounding to 16 bits: the copy of M that is multiplied and stored (the carried M stays fp32), the operand of
// T, and T's product.
#pragma once

#include <algorithm>

#include "gpu/chunked/stages.cuh"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu::chunked {

struct ScanParams {
  Problem problem;
  int warps;   // that hold rows, in each block
  int splits;  // blocks for each head
  int stages, stage_bytes;
};

// Where a warp leaves its rows of one chunk's trace.
struct TraceRows {
  Square *tokens, *memories;  // null if there is no trace; `memories` is of the first x panel
  int row, y_panels;

  template <class T>
  FLA_DEVICE void put_tokens(int i, const OperandA<T>& block) const {
    if (tokens != nullptr) tokens->at[row][i].put(block);
  }
  template <class T>
  FLA_DEVICE void put_memory(int c, const OperandA<T>& block) const {
    if (tokens != nullptr) memories[c / kSide * y_panels].at[row][c % kSide].put(block);
  }
};

// What a step needs to know of its chunk, besides the stage.
struct ScanPlace {
  TraceRows trace;
  TokenRange tokens;
  int head, first_row;
  bool padding;  // the sequence has no slot in the pool
};

// sums[y, token] += M[y, c] panel[c, token], for block c of the channels.
template <class T, class Panel>
FLA_DEVICE void add_recall(Accumulator (&sums)[kSide], const OperandA<T>& memory, const Panel& panel, int c) {
#pragma unroll
  for (int i = 0; i < kSide; ++i) mma(sums[i], memory, by_token<T>(panel, c % kSide, i));
}

// sum[y, c] += A[y, token] panel[c, token]
template <class T, class Panel>
FLA_DEVICE void add_outer(Accumulator& sum, const OperandA<T> (&a)[kSide], const Panel& panel, int c) {
#pragma unroll
  for (int i = 0; i < kSide; ++i) mma(sum, a[i], by_channel<T>(panel, c % kSide, i));
}

FLA_OUTLINED Accumulator load_state_block(GlobalMatrix state, int row, int column) {
  return load_rows<float>(state, row, column);
}

FLA_OUTLINED void store_state_block(GlobalMatrix state, int row, int column, Accumulator block) {
  store_rows<float>(state, row, column, block);
}

// Step has kReverse, and run(memory, stage, problem, place).
template <class Stage, class Step>
__global__ void __launch_bounds__(kScanThreads, 1) scan_kernel(const __grid_constant__ ScanParams launch) {
  constexpr int kBlocks = kSide * Stage::kPanels;
  const Problem& p = launch.problem;
  const int head = block_index() / launch.splits % p.heads,
            sequence = block_index() / launch.splits / p.heads;
  const int y_block = block_index() % launch.splits * launch.warps + warp_index();
  const bool holds_rows = warp_index() < launch.warps && y_block < p.y_blocks;
  const TokenRange tokens = p.sequences.sequence(sequence);
  const int chunks = ceil_div(tokens.length, kChunk);
  const int64_t first_record = p.sequences.first_slot(sequence, kChunk) * p.heads + head;
  const auto chunk_at = [&](int step) { return Step::kReverse ? chunks - 1 - step : step; };
  const auto tokens_at = [&](int step) { return tokens.part(kChunk * chunk_at(step), kChunk); };
  const auto record_at = [&](int step) { return first_record + int64_t{chunk_at(step)} * p.heads; };
  const auto stage_at = [&](int index) -> Stage& {
    return *reinterpret_cast<Stage*>(&shared_memory<char>() + index * launch.stage_bytes);
  };

  const Grouped& rows = Step::kReverse ? p.b : p.y;
  const int rows_head = head / rows.group;
  const auto fetch_step = [&](int step, Stage& stage) {
    const int64_t record = record_at(step);
    if (p.corrects) fetch<kScanThreads>(stage.solver, p.solvers[record]);
    if (p.x_weights != nullptr) fetch<kScanThreads>(stage.weights, p.x_weights[record]);
    stage.fetch_panels(p, record, tokens_at(step), head);
    if (!holds_rows) return;
    load_tile<kWarpSize>(stage.rows[warp_index()],
                         rows.tensor.tokens(tokens_at(step), rows_head).from(0, 16 * y_block), lane_index());
  };

  const int64_t slot = p.slots.of(sequence);
  Accumulator memory[kBlocks] = {};
  if (holds_rows && slot >= 0 && p.first.present()) {
#pragma unroll
    for (int c = 0; c < kBlocks; ++c)
      memory[c] = load_state_block(p.first.state(slot, head), 16 * y_block, 16 * c);
  }

  // Each turn fetches a chunk `ahead` steps on, into the stage that the last turn finished with.
  const int ahead = launch.stages - 1;
#pragma unroll 1
  for (int step = -ahead, free = 0; step < chunks; ++step) {
    if (step >= 0) {
      if (ahead == 2) wait_copies<1>();
      if (ahead == 1) wait_copies();
      sync_block();
    }
    if (step + ahead < chunks) fetch_step(step + ahead, stage_at(free));
    commit_copies();
    free = free == ahead ? 0 : free + 1;
    if (ahead == 0) finish_fetches();
    if (step < 0 || !holds_rows) continue;

    ScanPlace place{
        {nullptr, nullptr, y_block % kSide, p.y_panels}, tokens_at(step), head, 16 * y_block, slot < 0};
    if (const Trace& trace = Step::kReverse ? p.reverse : p.forward; trace.tokens != nullptr) {
      place.trace.tokens = trace.tokens + (record_at(step) * p.y_panels + y_block / kSide);
      place.trace.memories =
          trace.memories + (record_at(step) * Stage::kPanels * p.y_panels + y_block / kSide);
    }
    Step::run(memory, stage_at(free), p, place);
  }

  if (holds_rows && slot >= 0 && p.last.present()) {
#pragma unroll
    for (int c = 0; c < kBlocks; ++c)
      store_state_block(p.last.state(slot, head), 16 * y_block, 16 * c, memory[c]);
  }
}

template <class Stage, class Step>
void launch_scan(const Problem& p, Stream stream) {
  constexpr int kMaxStages = 3;
  const DeviceLimits limits = device_limits();
  const int64_t heads = int64_t{p.sequences.count} * p.heads;
  int warps = kScanWarps;
  while (warps > 2 && heads * ceil_div(p.y_blocks, warps / 2) <= limits.multiprocessors) warps /= 2;
  const int splits = ceil_div(p.y_blocks, warps);
  const size_t bytes = Stage::bytes(p.x_weights != nullptr);
  const int stages = std::clamp(static_cast<int>(limits.shared_bytes / bytes), 1, kMaxStages);
  launch(scan_kernel<Stage, Step>, {heads * splits, kScanThreads, stages * bytes}, stream,
         {p, warps, splits, stages, static_cast<int>(bytes)});
}

template <class Step, class T, int kPanels>
void scan_panels(const Problem& p, Stream stream) {
  if (p.x_panels != kPanels) return;
  (p.token_decays != nullptr ? launch_scan<TokenStage<T, kPanels>, Step>
                             : launch_scan<ChannelStage<T, kPanels>, Step>)(p, stream);
}

template <class Step>
void scan(const Problem& p, Stream stream) {
  const auto as = [&]<class T>(T) {
    scan_panels<Step, T, 1>(p, stream);
    scan_panels<Step, T, 2>(p, stream);
    scan_panels<Step, T, 4>(p, stream);
  };
  p.is_bf16() ? as(Bf16{}) : as(Fp16{});
}

}  // namespace fla_verify::gpu::chunked
