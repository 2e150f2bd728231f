// Carries the memory, or its cotangent, from chunk to chunk: see scan.cuh.
//
// Ownership
//   Block: one (sequence, head) and 32, 64 or 128 rows of M, whichever best fills the GPU. All 8 warps fetch.
//   Warp:  16 rows, in fp32 accumulators. Each product's result is the next one's A operand, so the chain
//   from
//          chunk to chunk never leaves the warp's registers.
//
// Shared memory: up to 3 stages of a chunk's factors; at X = 128 a stage is 62 kB forward and 83 kB in
// reverse.
//
// Rounding to 16 bits: the copy of M that is multiplied and stored (the carried M stays fp32), the operand of
// T, and T's product.
#include "gpu/chunked/scan.cuh"

#include <algorithm>

#include "gpu/core/runtime.h"
#include "gpu/device/rows.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMaxStages = 3;

struct ScanLaunch {
  ScanParams scan;
  int warps;   // that hold rows, in each block
  int splits;  // blocks for each head
  int stages;
};

template <class T, int kPanels>
struct ForwardStage {
  Solver solver;
  Addresses addresses[kPanels];
  Tile<T, kChunk, 16> rows[kWarps];
};

template <class T, int kPanels>
struct ReverseStage : ForwardStage<T, kPanels> {
  Triangle weights;
  Square decayed[kPanels];
};

template <class T, int kPanels, bool kReverse>
using Stage = std::conditional_t<kReverse, ReverseStage<T, kPanels>, ForwardStage<T, kPanels>>;

FLA_OUTLINED Accumulator load_state_block(GlobalMatrix state, int row, int column) {
  return load_rows<float>(state, row, column);
}

FLA_OUTLINED void store_state_block(GlobalMatrix state, int row, int column, Accumulator block) {
  store_rows<float>(state, row, column, block);
}

// One warp's rows of the memory.
template <class T, int kPanels>
class Memory {
 public:
  FLA_DEVICE void load(const GlobalMatrix& state, int row) {
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) blocks_[c] = load_state_block(state, row, 16 * c);
  }

  FLA_DEVICE void store(const GlobalMatrix& state, int row) const {
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) store_state_block(state, row, 16 * c, blocks_[c]);
  }

  // `tokens` is this warp's row of blocks in the trace, and `copy` its row in the first panel of the memory.
  FLA_DEVICE void step(const ForwardStage<T, kPanels>& stage, Block* tokens, Block* copy, int y_panels,
                       float /*scale*/) {
    Accumulator recalled[kSide] = {};
    multiply<&Addresses::read>(recalled, stage.addresses, copy, y_panels);
    OperandA<T> errors[kSide], corrections[kSide];
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      Accumulator error = to_accumulator(load_a_transposed(stage.rows[warp_index()], 16 * i, 0)), u{};
#pragma unroll
      for (int e = 0; e < Accumulator::kSize; ++e) error.x[e] -= recalled[i].x[e];
      errors[i] = to_a<T>(error * broadcast_columns(stage.solver.beta + 16 * i));
#pragma unroll
      for (int j = 0; j <= i; ++j) mma(u, errors[j], stage.solver.inverse.at(i, j).template b<T>());
      corrections[i] = to_a<T>(u);
      tokens[i].put(corrections[i]);
    }
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) {
      const Addresses& panel = stage.addresses[c / kSide];
      blocks_[c] = blocks_[c] * broadcast_columns(panel.decay + c % kSide * 16);
      add_outer(blocks_[c], corrections, panel.write.at[c % kSide]);
    }
  }

  FLA_DEVICE void step(const ReverseStage<T, kPanels>& stage, Block* tokens, Block* copy, int y_panels,
                       float scale) {
    OperandA<T> q[kSide], d_u[kSide], erased[kSide];
    Accumulator sums[kSide];
#pragma unroll
    for (int j = kSide - 1; j >= 0; --j) {
      q[j] = load_a_transposed(stage.rows[warp_index()], 16 * j, 0);
      sums[j] = times_column(q, stage.weights, j) * scale;
    }
    multiply<&Addresses::write>(sums, stage.addresses, copy, y_panels);
#pragma unroll
    for (int j = kSide - 1; j >= 0; --j) {
      d_u[j] = to_a<T>(sums[j]);
      const Accumulator d = times_column(d_u, stage.solver.inverse, j);
      tokens[j].put(to_a<T>(d));
      erased[j] = to_a<T>(d * -1.0F * broadcast_columns(stage.solver.beta + 16 * j));
    }
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) {
      const Addresses& panel = stage.addresses[c / kSide];
      Accumulator sum{};
      add_outer(sum, q, stage.decayed[c / kSide].at[c % kSide]);
      sum = sum * scale;
      add_product(sum, blocks_[c], broadcast_columns(panel.decay + c % kSide * 16));
      add_outer(sum, erased, panel.read.at[c % kSide]);
      blocks_[c] = sum;
    }
  }

 private:
  static constexpr int kBlocks = kSide * kPanels;

  // sums[y, token] += M[y, x] A[x, token], leaving the rounded M at `copy`.
  template <Square Addresses::* kWhich>
  FLA_DEVICE void multiply(Accumulator (&sums)[kSide], const Addresses* addresses, Block* copy,
                           int y_panels) const {
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) {
      const OperandA<T> rounded = to_a<T>(blocks_[c]);
      const Block* row = (addresses[c / kSide].*kWhich).at[c % kSide];
      copy[c / kSide * y_panels * kSide * kSide + c % kSide].put(rounded);
#pragma unroll
      for (int i = 0; i < kSide; ++i) mma(sums[i], rounded, row[i].b_transposed<T>());
    }
  }

  // sum[y, x] += A[y, token] B[x, token]
  static FLA_DEVICE void add_outer(Accumulator& sum, const OperandA<T> (&a)[kSide], const Block (&b)[kSide]) {
#pragma unroll
    for (int i = 0; i < kSide; ++i) mma(sum, a[i], b[i].b<T>());
  }

  // Block j of A[y, i] L[i, j].
  static FLA_DEVICE Accumulator times_column(const OperandA<T> (&a)[kSide], const Triangle& lower, int j) {
    Accumulator sum{};
#pragma unroll
    for (int i = kSide - 1; i >= j; --i) mma(sum, a[i], lower.at(i, j).b_transposed<T>());
    return sum;
  }

  Accumulator blocks_[kBlocks];
};

template <int kCount, class Object>
FLA_DEVICE void fetch_array(Object (&shared)[kCount], const Object* global) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) fetch<kThreads>(shared[i], global[i]);
}

template <class T, int kPanels, bool kReverse>
__global__ void __launch_bounds__(kThreads, 1) scan_kernel(const __grid_constant__ ScanLaunch launch) {
  const ScanParams& p = launch.scan;
  auto* stages = &shared_memory<Stage<T, kPanels, kReverse>>();
  const int head = block_index() / launch.splits % p.size.heads,
            sequence = block_index() / launch.splits / p.size.heads;
  const int y_block = block_index() % launch.splits * launch.warps + warp_index();
  const bool holds_rows = warp_index() < launch.warps && y_block < p.size.y_blocks;
  const TokenRange tokens = p.size.sequences.sequence(sequence);
  const int chunks = ceil_div(tokens.length, kChunk);
  const int64_t first_record = p.size.sequences.first_slot(sequence, kChunk) * p.size.heads + head;
  const auto chunk_at = [&](int step) { return kReverse ? chunks - 1 - step : step; };
  const auto record_at = [&](int step) { return first_record + int64_t{chunk_at(step)} * p.size.heads; };

  const GlobalMatrix rows = p.rows.tokens(tokens, head / p.group).from(0, 16 * y_block);
  const auto fetch_step = [&](int step, Stage<T, kPanels, kReverse>& stage) {
    if (step < chunks) {
      const int64_t record = record_at(step);
      fetch<kThreads>(stage.solver, p.factors.solvers[record]);
      fetch_array(stage.addresses, p.factors.addresses + record * kPanels);
      if constexpr (kReverse) {
        fetch<kThreads>(stage.weights, p.trace.weights[record]);
        fetch_array(stage.decayed, p.decayed + record * kPanels);
      }
      if (holds_rows)
        load_tile<kWarpSize>(stage.rows[warp_index()], rows.from(kChunk * chunk_at(step)), lane_index());
    }
    commit_copies();
  };

  const int64_t slot = p.slots.of(sequence);
  Memory<T, kPanels> memory{};
  if (holds_rows && slot >= 0) memory.load(p.first.state(slot, head), 16 * y_block);

  // Each turn fetches a chunk `ahead` steps on, into the stage that the last turn finished with.
  const int ahead = launch.stages - 1;
#pragma unroll 1
  for (int step = -ahead, free = 0; step < chunks; ++step) {
    if (step >= 0) {
      if (ahead == 2) wait_copies<1>();
      if (ahead == 1) wait_copies();
      sync_block();
    }
    fetch_step(step + ahead, stages[free]);
    free = free == ahead ? 0 : free + 1;
    if (ahead == 0) finish_fetches();
    if (step < 0 || !holds_rows) continue;
    const int64_t record = record_at(step);
    const int panels = p.size.y_panels;
    memory.step(stages[free], p.trace.tokens[record * panels + y_block / kSide].at[y_block % kSide],
                p.trace.memories[record * kPanels * panels + y_block / kSide].at[y_block % kSide], panels,
                p.scale);
  }
  if (holds_rows && slot >= 0) memory.store(p.last.state(slot, head), 16 * y_block);
}

template <class T, int kPanels, bool kReverse>
void launch_scan(const ScanParams& p, Stream stream) {
  constexpr size_t kStageBytes = sizeof(Stage<T, kPanels, kReverse>);
  const DeviceLimits limits = device_limits();
  const int64_t heads = int64_t{p.size.sequences.count} * p.size.heads;
  int warps = kWarps;
  while (warps > 2 && heads * ceil_div(p.size.y_blocks, warps / 2) <= limits.multiprocessors) warps /= 2;
  const int splits = ceil_div(p.size.y_blocks, warps);
  const int stages = std::clamp(static_cast<int>(limits.shared_bytes / kStageBytes), 1, kMaxStages);
  launch(scan_kernel<T, kPanels, kReverse>, {heads * splits, kThreads, stages * kStageBytes}, stream,
         {p, warps, splits, stages});
}

template <class T, bool kReverse>
void scan_as(const ScanParams& p, Stream stream) {
  if (p.size.x_panels == 1) launch_scan<T, 1, kReverse>(p, stream);
  if (p.size.x_panels == 2) launch_scan<T, 2, kReverse>(p, stream);
  if (p.size.x_panels == 4) launch_scan<T, 4, kReverse>(p, stream);
}

}  // namespace

void scan_forward(const ScanParams& params, Stream stream) {
  (params.rows.dtype == DType::kBf16 ? scan_as<Bf16, false> : scan_as<Fp16, false>)(params, stream);
}

void scan_reverse(const ScanParams& params, Stream stream) {
  (params.rows.dtype == DType::kBf16 ? scan_as<Bf16, true> : scan_as<Fp16, true>)(params, stream);
}

}  // namespace fla_verify::gpu::chunked
