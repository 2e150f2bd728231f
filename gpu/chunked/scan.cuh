// Carries the memory, or its cotangent, from chunk to chunk: see problem.cuh. scan_forward.cu and
// scan_reverse.cu each give it a step.
//
// Ownership
//   Block: one segment of one (sequence, head), and 32, 64 or 128 rows of M, whichever best fills the GPU.
//          All 8 warps fetch.
//   Warp:  16 rows, in fp32 accumulators.
//          Each product's result is the next one's A operand, so the chain from chunk to chunk never leaves
//          the warp's registers.
//
// Shared memory: as many stages as fit, up to 3. At X = 128 a stage takes from 62 to 83 kB.
//
// Rounding to 16 bits: the copy of M that is multiplied and stored (the carried M stays fp32), the operand of
// T, and T's product.
#pragma once

#include <algorithm>

#include "gpu/chunked/segments.cuh"
#include "gpu/chunked/stages.cuh"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu::chunked {

struct ScanParams {
  Problem problem;
  bool summarize;  // find each segment's summary, not the results
  int row_blocks;
  int warps;   // that hold rows, in each block
  int splits;  // blocks for each segment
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

// sum[y, c] += A[y, token] panel[c, token], where A is from the stage's left() for the same span.
template <class T, class Stage, class Panel>
FLA_DEVICE void add_outer(Accumulator& sum, const OperandA<T> (&a)[kSide], const Stage& stage,
                          const Panel& panel, Span span, int c) {
#pragma unroll
  for (int i = 0; i < kSide; ++i) mma(sum, a[i], stage.right(panel, span, c % kSide, i));
}

FLA_OUTLINED Accumulator load_state_block(GlobalMatrix state, int row, int column) {
  return load_rows<float>(state, row, column);
}

FLA_OUTLINED void store_state_block(GlobalMatrix state, int row, int column, Accumulator block) {
  store_rows<float>(state, row, column, block);
}

// The part of a scan that falls to this block and warp.
template <bool kReverse>
struct ScanShare {
  int sequence, head, segment, y_block;
  bool holds_rows;
  int64_t slot;
  TokenRange tokens;
  int first_chunk, steps;
  int64_t first_record;

  explicit FLA_DEVICE ScanShare(const ScanParams& launch) {
    const Problem& p = launch.problem;
    const int index = block_index() / launch.splits;
    segment = index % p.segments.count;
    head = index / p.segments.count % p.heads;
    sequence = index / p.segments.count / p.heads;
    y_block = block_index() % launch.splits * launch.warps + warp_index();
    holds_rows = warp_index() < launch.warps && y_block < launch.row_blocks;
    slot = p.slots.of(sequence);
    tokens = p.sequences.sequence(sequence);
    const int chunks = ceil_div(tokens.length, kChunk), done = min(segment * p.segments.chunks, chunks);
    first_chunk = kReverse ? chunks - 1 - done : done;
    steps = min(p.segments.chunks, chunks - done);
    first_record = p.sequences.first_slot(sequence, kChunk) * p.heads + head;
  }

  FLA_DEVICE int chunk_at(int step) const { return kReverse ? first_chunk - step : first_chunk + step; }
  FLA_DEVICE TokenRange tokens_at(int step) const { return tokens.part(kChunk * chunk_at(step), kChunk); }
  FLA_DEVICE int64_t record_at(const Problem& p, int step) const {
    return first_record + int64_t{chunk_at(step)} * p.heads;
  }

  template <int kBlocks>
  FLA_DEVICE void load(Accumulator (&memory)[kBlocks], const ScanParams& launch) const {
    const Problem& p = launch.problem;
    if (launch.summarize) {
#pragma unroll
      for (int i = 0; i < kBlocks * Accumulator::kSize; ++i) {
        const int c = i / Accumulator::kSize, e = i % Accumulator::kSize;
        if (c == y_block - p.y_blocks && Accumulator::row(e) == Accumulator::column(e)) memory[c].x[e] = 1.0F;
      }
    } else if (p.segments.count > 1 || (slot >= 0 && p.first.present())) {
      const GlobalMatrix start =
          p.segments.count > 1 ? p.segments.of(sequence, segment, head) : p.first.state(slot, head);
#pragma unroll
      for (int c = 0; c < kBlocks; ++c) memory[c] = load_state_block(start, 16 * y_block, 16 * c);
    }
  }

  template <int kBlocks>
  FLA_DEVICE void store(const Accumulator (&memory)[kBlocks], const ScanParams& launch) const {
    const Problem& p = launch.problem;
    if (!launch.summarize && (segment + 1 < p.segments.count || slot < 0 || !p.last.present())) return;
    const GlobalMatrix end =
        launch.summarize ? p.segments.of(sequence, segment, head) : p.last.state(slot, head);
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) store_state_block(end, 16 * y_block, 16 * c, memory[c]);
  }

  template <class Stage>
  FLA_DEVICE void fetch_into(Stage& stage, const Problem& p, int step) const {
    const int64_t record = record_at(p, step);
    if (p.corrects) fetch<kScanThreads>(stage.solver, p.solvers[record]);
    if (p.x_weights != nullptr) fetch<kScanThreads>(stage.weights, p.x_weights[record]);
    stage.fetch_panels(p, record, tokens_at(step), head);
    if (!holds_rows) return;
    const Grouped& rows = kReverse ? p.b : p.y;
    load_tile<kWarpSize>(stage.rows[warp_index()],
                         rows.tensor.tokens(tokens_at(step), head / rows.group).from(0, 16 * y_block),
                         lane_index());
  }

  FLA_DEVICE ScanPlace place_at(const Problem& p, int step) const {
    ScanPlace place{
        {nullptr, nullptr, y_block % kSide, p.y_panels}, tokens_at(step), head, 16 * y_block, slot < 0};
    if (const Trace& trace = kReverse ? p.reverse : p.forward; trace.tokens != nullptr) {
      place.trace.tokens = trace.tokens + (record_at(p, step) * p.y_panels + y_block / kSide);
      place.trace.memories =
          trace.memories + (record_at(p, step) * p.x_panels * p.y_panels + y_block / kSide);
    }
    return place;
  }
};

// Step has kReverse, and run(memory, stage, problem, place).
template <class Stage, class Step>
__global__ void __launch_bounds__(kScanThreads, 1) scan_kernel(const __grid_constant__ ScanParams launch) {
  const Problem& p = launch.problem;
  const ScanShare<Step::kReverse> share(launch);
  if (launch.summarize && share.segment + 1 == p.segments.count) return;
  const auto stage_at = [&](int index) -> Stage& {
    return *reinterpret_cast<Stage*>(&shared_memory<char>() + index * launch.stage_bytes);
  };
  Accumulator memory[kSide * Stage::kPanels] = {};
  if (share.holds_rows) share.load(memory, launch);

  // Each turn fetches a chunk `ahead` steps on, into the stage that the last turn finished with.
  const int ahead = launch.stages - 1;
#pragma unroll 1
  for (int step = -ahead, free = 0; step < share.steps; ++step) {
    if (step >= 0) {
      if (ahead == 2) wait_copies<1>();
      if (ahead == 1) wait_copies();
      sync_block();
    }
    if (step + ahead < share.steps) share.fetch_into(stage_at(free), p, step + ahead);
    commit_copies();
    free = free == ahead ? 0 : free + 1;
    if (ahead == 0) finish_fetches();
    if (step >= 0 && share.holds_rows) Step::run(memory, stage_at(free), p, share.place_at(p, step));
  }
  if (share.holds_rows) share.store(memory, launch);
}

template <class Stage, class Step>
void launch_scan(const Problem& p, bool summarize, Stream stream) {
  constexpr int kMaxStages = 3;
  const DeviceLimits limits = device_limits();
  const int64_t segments = int64_t{p.sequences.count} * p.heads * p.segments.count;
  const int row_blocks = summarize ? p.segments.summaries.rows / 16 : p.y_blocks;
  int warps = kScanWarps;
  while (warps > 2 && segments * ceil_div(row_blocks, warps / 2) <= limits.multiprocessors) warps /= 2;
  const int splits = ceil_div(row_blocks, warps);
  const size_t bytes = Stage::bytes(p.x_weights != nullptr);
  const int stages = std::clamp(static_cast<int>(limits.shared_bytes / bytes), 1, kMaxStages);
  launch(scan_kernel<Stage, Step>, {segments * splits, kScanThreads, stages * bytes}, stream,
         {p, summarize, row_blocks, warps, splits, stages, static_cast<int>(bytes)});
}

template <class Step, class T, int kPanels>
auto launcher_of_width(const Problem& p) {
  return p.token_decays != nullptr ? launch_scan<TokenStage<T, kPanels>, Step>
                                   : launch_scan<ChannelStage<T, kPanels>, Step>;
}

template <class Step, class T>
auto launcher_of_type(const Problem& p) {
  return p.x_panels == 1   ? launcher_of_width<Step, T, 1>(p)
         : p.x_panels == 2 ? launcher_of_width<Step, T, 2>(p)
                           : launcher_of_width<Step, T, 4>(p);
}

template <class Step>
void scan(const Problem& p, Stream stream) {
  const auto launcher = p.is_bf16() ? launcher_of_type<Step, Bf16>(p) : launcher_of_type<Step, Fp16>(p);
  if (p.segments.count > 1) {
    Problem bare = p;  // with no trace and no reading
    bare.forward = bare.reverse = {};
    if (!Step::kReverse) {
      bare.x_weights = nullptr;
      bare.decayed = nullptr;
    }
    launcher(bare, true, stream);
    chain_segments(p, stream);
  }
  launcher(p, false, stream);
}

}  // namespace fla_verify::gpu::chunked
