// Carries the memory, or its cotangent, from chunk to chunk: see problem.cuh. forward_step.cuh and
// reverse_step.cuh each give it a step.
//
// Ownership
//   Block:    one segment of one (sequence, head), and 128 rows of M; 64 if all blocks then fit on the GPU.
//   Producer: a warpgroup that fills the stages, and writes out the readings that are left in them.
//   Consumer: a warpgroup with 64 rows, in fp32 accumulators. Each product's result is the next one's left
//             factor, so the chain from chunk to chunk stays in registers, and consumers never meet.
//
// Shared memory: as many stages as fit, up to 3. At X = 128 a stage takes from 54 to 75 kB.
//
// Rounding to 16 bits: the copy of M that is multiplied and stored (the carried M stays fp32), and each
// product's left factor. In fp16 each has a scale factor for the warp's 16 rows, or for each row.
#pragma once

#include <algorithm>

#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"
#include "gpu/recurrences/chunked/schedule.cuh"
#include "gpu/recurrences/chunked/stages.cuh"

namespace fla_verify::gpu::chunked {

struct ScanParams {
  ScanMaps maps;
  Problem problem;
  bool summarize;  // find each segment's summary, not the results
  int row_tiles;
  int consumers;  // in each block
  int splits;     // blocks for each segment
  int stages, stage_bytes;
  OpenEnds ends;
};

// Of a fused scan, whose block has all the rows.
inline ScanParams fused_scan_params(const Problem& p, const ScanMaps& maps) {
  return {.maps = maps, .problem = p, .row_tiles = kFusedTiles, .consumers = kFusedTiles, .splits = 1};
}

// Where a lane leaves its words of a chunk's trace.
struct TraceRows {
  uint32_t *tokens, *memories;  // in a Square; `memories` is of the first x tile
  TraceScaling* scale_factors;
  int y_tiles;
  bool wanted;

  template <class T>
  FLA_DEVICE void put_tokens(const OperandFragment<T>& fragment, const TraceScaling& of_both) const {
    put(tokens, fragment);
    if (kNeedsScaling<T> && wanted && lane_index() == 0) *scale_factors = of_both;
  }
  template <class T>
  FLA_DEVICE void put_memory(int tile, const OperandFragment<T>& fragment) const {
    put(memories + tile * y_tiles * (sizeof(Square) / sizeof(uint32_t)), fragment);
  }

  // As Block::put, with every address a constant away from the lane's first.
  template <class T>
  FLA_DEVICE void put(uint32_t* words, const OperandFragment<T>& fragment) const {
    if (!wanted) return;
#pragma unroll
    for (int m = 0; m < 4 * kSide; ++m)
      words[m % 2 * Square::kDown + m / 2 * kQuarterWords] = fragment[m / 4].r[m % 4];
  }
};

// What a step multiplies its readings by.
struct StepFactors {
  float scale, weight_scale_factor;  // the second is W's
};

// Between a lane's pairs of elements, in the order of their columns, and the warp's rows of a state. Only a
// 16-bit one is loaded this way.
template <bool kStores>
FLA_DEVICE void move_pairs(float2* pairs, int count, const GlobalMatrix& state) {
  char* const data = in_global_memory(state.data);
  const auto row = [](int i) { return lane_row(0) + i % 2 * 8; };
  const auto column = [](int i) { return Accumulator::column(0) + i / 2 * 8; };
  if constexpr (kStores) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const float2 pair = pairs[i];
      char* stored = data + state.offset(row(i), column(i)) * element_bytes(state.dtype);
      if (!state.vectorized || !state.contains(row(i), column(i) + 1)) {
        state.store(row(i), column(i), pair.x);
        state.store(row(i), column(i) + 1, pair.y);
      } else if (state.dtype == DType::kFp32) {
        as_vector<float2>(stored) = pair;
      } else {
        as_vector<uint32_t>(stored) =
            state.dtype == DType::kBf16 ? pack<Bf16>(pair.x, pair.y) : pack<Fp16>(pair.x, pair.y);
      }
    }
  } else {
    constexpr int kAtOnce = 16;
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
      const auto bits = [&](int i, int e) -> uint32_t {
        const uint16_t* stored =
            reinterpret_cast<const uint16_t*>(data) + state.offset(row(i), column(i) + e);
        return state.contains(row(i), column(i) + e) ? *stored : 0;
      };
      uint32_t words[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) words[i] = bits(first + i, 0) | bits(first + i, 1) << 16;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        pairs[first + i] = state.dtype == DType::kBf16 ? unpack<Bf16>(words[i]) : unpack<Fp16>(words[i]);
    }
  }
}

// A consumer's rows of the memory, and what both steps do with them.
template <class Stage>
struct Memory {
  using T = typename Stage::Element;
  static constexpr int kTiles = Stage::kTiles;
  // A wide memory leaves registers for only one rounded tile at a time.
  static constexpr bool kWide = kTiles > 2;

  Fragment tiles[kTiles];
  OperandFragment<T> rounded[kWide ? 1 : kTiles];

  // Each `start` is called as start(rounded, tile) for every tile, and its products are committed as one
  // group. Meanwhile the memory goes to the trace. Returns its scale factor.
  template <class... Start>
  FLA_DEVICE float recall(const auto& trace, Start... start) {
    const float scale_factor = warp_scale_factor<T>(tiles);
    if constexpr (kWide) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        pin(tiles[tile]);  // or it would be rounded early
        round_fragment(rounded[0], tiles[tile], scale_factor);
        begin_products();
        (start(rounded[0], tile), ...);
        commit_products();
        trace.put_memory(tile, rounded[0]);
        wait_products();
      }
    } else {
      const auto start_group = [&](auto start_tile) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) start_tile(rounded[tile], tile);
        commit_products();
      };
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) round_fragment(rounded[tile], tiles[tile], scale_factor);
      begin_products();
      (start_group(start), ...);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) trace.put_memory(tile, rounded[tile]);
    }
    return scale_factor;
  }

  FLA_DEVICE void decay(const Stage& stage) {
#pragma unroll
    for (int c = 0; c < kTiles * kSide; ++c) {
      tiles[c / kSide][c % kSide] = tiles[c / kSide][c % kSide] * stage.decay(c / kSide, c % kSide);
    }
  }

  // Starts and commits M[y, c] += scale_factors[y] rows[y, token] columns(tile)[c, token].
  template <class Columns>
  FLA_DEVICE void add_outer(const OperandFragment<T>& rows, const float (&scale_factors)[2],
                            Columns columns) {
    if constexpr (kNeedsScaling<T>) scale_rows(tiles, {inverse(scale_factors[0]), inverse(scale_factors[1])});
    begin_products(tiles);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      start_product<Stage::kOverTokens>(tiles[tile], rows, columns(tile), true);
    commit_products();
    if constexpr (kNeedsScaling<T>) {
      wait_products(tiles);
      scale_rows(tiles, scale_factors);
    }
  }

  // The same for rows that a decay or the scale may have made small. It rounds them into `rounded_rows`.
  template <class Columns>
  FLA_DEVICE void add_small_outer(Fragment& rows, OperandFragment<T>& rounded_rows, Columns columns) {
    float scale_factors[2] = {1.0F, 1.0F};
    if constexpr (kNeedsScaling<T>) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        scale_factors[half] = scale_factor_for(row_largest(rows, half), kLeastScaleFactor);
      scale_rows(rows, {inverse(scale_factors[0]), inverse(scale_factors[1])});
    }
    round_fragment(rounded_rows, rows);
    add_outer(rounded_rows, scale_factors, columns);
  }

  // Copies the warp's rows of a state to the registers, or back. With contiguous rows of the usual width a
  // lane moves two elements at a time and tests no edge, which saves a short sequence much of its time.
  template <bool kStores>
  FLA_DEVICE void transfer(const GlobalMatrix& state) {
    if (state.rows <= 0 || state.columns <= 0) return;
    if (state.dtype != DType::kFp32) {
      transfer_in_loop<kStores>(state);
      return;
    }
    const int row = lane_row(0), column = Accumulator::column(0);
    float* pair = reinterpret_cast<float*>(in_global_memory(state.data)) + state.offset(row, column);
    const auto own = [&](int c, int half) {
      return tiles[c / kChunk][c / 16 % kSide].x + c % 16 / 2 + 2 * half;
    };
    if (kTiles == 2 && state.vectorized && state.rows >= 16 && state.columns == kTiles * kChunk) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles * kChunk / 8; ++i) {
        float2& stored = as_vector<float2>(pair + i % 2 * 8 * state.row_stride + i / 2 * 8);
        float* x = own(i / 2 * 8, i % 2);
        if constexpr (kStores) {
          stored = {x[0], x[1]};
        } else {
          const float2 both = stored;
          x[0] = both.x;
          x[1] = both.y;
        }
      }
      return;
    }
    const int live[] = {row < state.rows ? state.columns - column : 0,
                        row + 8 < state.rows ? state.columns - column : 0};
#pragma unroll
    for (int c = 0; c < kTiles * kChunk; c += 8, pair += 8 * state.column_stride) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        float &element = own(c, e / 2)[e % 2], *stored = pair + state.offset(e / 2 * 8, e % 2);
        if (c + e % 2 < live[e / 2]) kStores ? * stored = element : element = *stored;
      }
    }
  }

  // The same for any type. The elements pass through local memory, so that a loop can index them: unrolled,
  // this would cost the steps their registers.
  template <bool kStores>
  FLA_DEVICE void transfer_in_loop(const GlobalMatrix& state) {
    constexpr int kPairs = kTiles * kChunk / 4;
    alignas(16) float2 kept[kPairs];
    const auto own = [&](int i) { return tiles[i / 16][i / 4 % kSide].x + i / 2 % 2 * 4 + i % 2 * 2; };
#pragma unroll
    for (int i = 0; kStores && i < kPairs; ++i) kept[i] = {own(i)[0], own(i)[1]};
    move_pairs<kStores>(pinned(+kept), kPairs, state);
#pragma unroll
    for (int i = 0; !kStores && i < kPairs; ++i) {
      own(i)[0] = kept[i].x;
      own(i)[1] = kept[i].y;
    }
  }

  // Puts ones in the warp's rows, on the diagonal of this block of columns if there is one.
  FLA_DEVICE void put_identity(int block) {
    const int apart = Accumulator::row(0) - Accumulator::column(0);
#pragma unroll
    for (int c = 0; c < kTiles * kSide; ++c) {
      float* x = tiles[c / kSide][c % kSide].x;
      if (c == block && apart == 0) x[0] = x[6] = 1.0F;
      if (c == block && apart == 1) x[1] = x[7] = 1.0F;
    }
  }
};

// The part of a scan that falls to this block.
template <bool kReverse>
struct ScanShare {
  Segment segment;
  bool idle;
  int head, first_tile, consumers;
  int first_chunk, steps;
  int64_t first_record;

  // The segments that follow a cut come first, since they are long. Then come the sequences, by this rank.
  static FLA_DEVICE int number_of(const ScanParams& launch, int block) {
    return block / launch.splits / launch.problem.heads;
  }
  static FLA_DEVICE int rank_of(const ScanParams& launch, int block = block_index()) {
    return number_of(launch, block) - launch.problem.segments.cuts;
  }

  static FLA_DEVICE Segment find(const ScanParams& launch, int block) {
    const Problem& p = launch.problem;
    const int rank = rank_of(launch, block);
    if (rank < 0) return Segment::after_cut(p, number_of(launch, block));
    return {p, launch.summarize ? launch.ends.sequence(p, rank) : p.order == nullptr ? rank : p.order[rank]};
  }

  // A summary is of the segment before a cut, or of a sequence's last.
  explicit FLA_DEVICE ScanShare(const ScanParams& launch, int block = block_index())
      : segment(find(launch, block)), idle(!segment.exists()) {
    const Problem& p = launch.problem;
    if (launch.summarize) segment.index = (segment.index > 0 ? segment.index : segment.count) - 1;
    head = block / launch.splits % p.heads;
    first_tile = block % launch.splits * launch.consumers;
    consumers = min(launch.consumers, launch.row_tiles - first_tile);
    const int chunks = ceil_div(segment.tokens.length, kChunk);
    const int most = segment.count > 1 ? p.segments.length / kChunk : chunks, done = segment.index * most;
    first_chunk = kReverse ? chunks - 1 - done : done;
    steps = min(most, chunks - done);
    first_record = p.sequences.first_slot(segment.sequence, kChunk) * p.heads + head;
  }

  FLA_DEVICE int chunk_at(int step) const { return kReverse ? first_chunk - step : first_chunk + step; }
  FLA_DEVICE TokenRange tokens_at(int step) const {
    return segment.tokens.part(kChunk * chunk_at(step), kChunk);
  }
  FLA_DEVICE int64_t record_at(const Problem& p, int step) const {
    return first_record + int64_t{chunk_at(step)} * p.heads;
  }

  FLA_DEVICE TraceRows trace_at(const Problem& p, int step, int y_tile) const {
    const Trace& trace = kReverse ? p.reverse : p.forward;
    const int64_t record = record_at(p, step);
    const auto own = [](Square* squares, int64_t index) {
      return reinterpret_cast<uint32_t*>(squares + index) +
             (2 * Square::kDown * warp_in_group() + lane_index());
    };
    return {own(trace.tokens, record * p.y_tiles + y_tile),
            own(trace.memories, record * p.x_tiles * p.y_tiles + y_tile),
            trace.scaling_of(record, p.y_tiles) + (kSide * y_tile + warp_in_group()), p.y_tiles,
            trace.tokens != nullptr};
  }

  // The memory at the segment's two ends. Either is empty if there is none to read or write.
  FLA_DEVICE GlobalMatrix start(const ScanParams& launch, int64_t slot) const {
    if (launch.summarize) return {};
    if (segment.count == 1)
      return state_in(launch.problem.first, launch.problem.slots.source(segment.sequence, slot));
    GlobalMatrix chained = segment.summary(launch.problem, segment.index, head);
    chained.rows = 16 * launch.problem.y_blocks;
    return chained;
  }
  FLA_DEVICE GlobalMatrix end(const ScanParams& launch, int64_t slot) const {
    if (segment.index + 1 < segment.count)
      return launch.summarize ? segment.summary(launch.problem, segment.index, head) : GlobalMatrix{};
    if (launch.summarize) return launch.ends.summaries.state(rank_of(launch), head);
    return state_in(launch.problem.last, launch.problem.slots.target(segment.sequence, slot));
  }
  FLA_DEVICE GlobalMatrix state_in(const GlobalTensor& states, int64_t slot) const {
    return slot < 0 ? GlobalMatrix{} : states.state(slot, head);
  }
};

template <class Stage, bool kReverse>
FLA_DEVICE void load_stages(Pipeline<Stage>& pipeline, const ScanShare<kReverse>& share,
                            const ScanParams& launch) {
  const Problem& p = launch.problem;
  const Grouped& rows = kReverse ? p.b : p.y;
  const int x_head = share.head / p.x.group, rows_head = share.head / rows.group;
#pragma unroll 1
  for (int step = 0; step < share.steps + launch.stages; ++step) {
    const bool fills = step < share.steps;
    const bool stores = !kReverse && p.along_x.present() && step >= launch.stages;
    Stage& stage = pipeline.producer_acquire();
    const Loads loads(pipeline.full_barrier());
    if (stores) {
      store_tiles(stage.rows, p.along_x, launch.maps.reading,
                  {share.tokens_at(step - launch.stages), share.head, share.first_tile}, share.consumers);
    }
    if (fills) {
      const int64_t record = share.record_at(p, step);
      if (p.corrects) loads.copy(&stage.solver, p.solvers + record);
      if (p.x_weights != nullptr) loads.copy(&stage.weights, p.x_weights + record);
      stage.fetch_tiles(loads, p, record, launch.maps, {share.tokens_at(step), x_head, 0});
      if constexpr (!Stage::kByToken) {
        if (rows.normalized)
          loads.copy(&stage.row_norms, kReverse ? &p.norms[record].queries : &p.norms[record].keys);
      }
    }
    if (stores) finish_stores();
    if (fills) {
      loads.load(stage.rows, rows.tensor, launch.maps.rows,
                 {share.tokens_at(step), rows_head, share.first_tile}, share.consumers);
      pipeline.producer_commit();
    } else {
      pipeline.producer_skip();
    }
  }
}

// Loads a consumer's rows of the memory, calls take_steps(memory, scale), and stores them.
template <class Stage, bool kReverse, class Steps>
FLA_DEVICE void carry_rows(const ScanShare<kReverse>& share, const ScanParams& launch, int consumer,
                           Steps take_steps) {
  const Problem& p = launch.problem;
  const int y_tile = share.first_tile + consumer, first_row = kChunk * y_tile + 16 * warp_in_group();
  const int64_t slot = p.slots.of(share.segment.sequence);
  const float scale = slot < 0 ? 0.0F : p.scale;

  Memory<Stage> memory{};
  memory.template transfer<false>(share.start(launch, slot).from(first_row));
  if (launch.summarize) memory.put_identity(first_row / 16 - p.y_blocks);
  take_steps(memory, scale);
  memory.template transfer<true>(share.end(launch, slot).from(first_row));
}

// Stores the checkpoints that lie before this step of a forward scan, and returns the next step that has any.
// One at a cut is left to the segment that ends there.
template <class Stage>
FLA_DEVICE int store_checkpoints(Memory<Stage>& memory, const ScanShare<false>& share, const Problem& p,
                                 int consumer, int step) {
  const Checkpoints& checkpoints = p.checkpoints;
  const int sequence = pinned(share.segment.sequence), length = share.segment.tokens.length;
  const int chunk = share.chunk_at(step), offset = checkpoints.offset(sequence, length);
  const int first_row = pinned(kChunk * (share.first_tile + consumer) + 16 * warp_in_group());
  const int64_t row = checkpoints.row(checkpoints.first_row(p.sequences, sequence), kChunk * chunk, length);
  const bool own = (step > 0 || chunk == 0) && p.slots.of(sequence) >= 0;
#pragma unroll 1
  for (int kind = 0; own && kind < 2; ++kind) {
    const GlobalMatrix state =
        kind == 0 ? share.state_in(p.at_intervals, row)
                  : share.state_in(p.near_offsets, offset > 0 && offset / kChunk == chunk ? sequence : -1);
    if (state.rows > 0) memory.template transfer_in_loop<true>(state.from(first_row));
  }
  const int apart = checkpoints.interval / kChunk;
  const int next = apart > 0 ? min(share.steps, step + apart - chunk % apart) : share.steps;
  return offset / kChunk > chunk ? min(next, step + offset / kChunk - chunk) : next;
}

template <class Stage, class Step>
FLA_DEVICE void read_stages(Pipeline<Stage>& pipeline, const ScanShare<Step::kReverse>& share,
                            const ScanParams& launch, int consumer) {
  const Problem& p = launch.problem;
  carry_rows<Stage>(share, launch, consumer, [&](Memory<Stage>& memory, float scale) {
#pragma unroll 1
    for (int step = 0, stop = share.steps;;) {
      if constexpr (!Step::kReverse) {
        if (p.checkpoints.wanted()) stop = store_checkpoints(memory, share, p, consumer, step);
      }
      if (step >= share.steps) break;
      Step::choose(p, [&](auto step_kind) {
#pragma unroll 1
        for (; step < stop; ++step) {
          const float weight_scale_factor =
              p.x_weight_scale_factor<typename Stage::Element>(share.record_at(p, step));
          Stage& stage = pipeline.consumer_wait();
          if constexpr (!Stage::kByToken) {
            if ((Step::kReverse ? p.b : p.y).normalized)
              normalize_tile(stage.rows[consumer], stage.row_norms);
          }
          step_kind.run(memory, stage, stage.rows[consumer],
                        share.trace_at(p, step, share.first_tile + consumer), {scale, weight_scale_factor});
          pipeline.consumer_release();
        }
      });
      if (Step::kReverse) break;
    }
  });
}

// Step has kReverse, and choose(problem, use), which calls use with an object that has run(). A step is
// compiled for each case, since a branch among its products would make them wait for one another.
template <class Stage, class Step>
__global__ void __launch_bounds__(kRoleThreads, 1) scan_kernel(const __grid_constant__ ScanParams launch) {
  await_earlier_kernels();
  if (launch.problem.fusion.on()) return;
  const ScanShare<Step::kReverse> share(launch);
  if (share.idle) return;
  char* const shared = &tile_memory<char>();
  Pipeline<Stage> pipeline(*reinterpret_cast<PipelineBarriers*>(shared), shared + kTileAlignment,
                           launch.stages, share.consumers, launch.stage_bytes);
  // The widest memory needs every register that the producer can spare.
  run_roles<kMostConsumers, Stage::kTiles == 4 ? 240 : kConsumerRegisters>(
      share.consumers, [&] { load_stages(pipeline, share, launch); },
      [&](int consumer) { read_stages<Stage, Step>(pipeline, share, launch, consumer); });
}

// With `ends`, even of no sequence, it summarizes.
template <class Stage, class Step>
void launch_scan(const Problem& p, const OpenEnds* ends, Stream stream) {
  const DeviceLimits limits = device_limits();
  const bool summarize = ends != nullptr;
  const int64_t segments =
      (int64_t{p.segments.cuts} + (summarize ? ends->count : p.sequences.count)) * p.heads;
  const int row_tiles = summarize ? ceil_div(summary_rows(p), kChunk) : p.y_tiles;
  const int consumers = segments * row_tiles <= limits.multiprocessors ? 1 : kMostConsumers;
  const int splits = ceil_div(row_tiles, consumers);
  const size_t bytes = stage_bytes<Stage>(p.x_weights != nullptr);
  const int stages =
      std::clamp(static_cast<int>((limits.shared_bytes - kTileAlignment) / bytes), 1, kMostStages);
  launch(scan_kernel<Stage, Step>, early({segments * splits, kRoleThreads, kTileAlignment + stages * bytes}),
         stream,
         {ScanMaps::of<Stage, Step::kReverse>(p), p, summarize, row_tiles, consumers, splits, stages,
          static_cast<int>(bytes), summarize ? *ends : OpenEnds{}});
}

template <class Step, class T, int kTiles = 1>
auto launcher_of_type(const Problem& p) {
  if constexpr (kTiles * kChunk < kMaxHeadSize) {
    if (p.x_tiles > kTiles) return launcher_of_type<Step, T, kTiles + 1>(p);
  }
  return p.token_factors != nullptr ? launch_scan<TokenStage<T, kTiles>, Step>
                                    : launch_scan<ChannelStage<T, kTiles>, Step>;
}

template <class Step>
void scan(const Problem& p, const OpenEnds* ends, Stream stream) {
  (p.is_bf16() ? launcher_of_type<Step, Bf16>(p) : launcher_of_type<Step, Fp16>(p))(p, ends, stream);
}

template <class Step>
void summarize(const Problem& p, const OpenEnds& ends, Stream stream) {
  if (p.segments.cuts == 0 && ends.count == 0) return;
  Problem bare = p;  // with no trace and no reading
  bare.forward = bare.reverse = {};
  bare.along_x = {};
  bare.fusion = {};
  bare.checkpoints = {};
  if (!Step::kReverse) bare.x_weights = nullptr;
  scan<Step>(bare, &ends, stream);
}

}  // namespace fla_verify::gpu::chunked
