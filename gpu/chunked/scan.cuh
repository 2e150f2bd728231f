// Carries the memory, or its cotangent, from chunk to chunk: see problem.cuh. forward_step.cuh and
// scan_reverse.cu each give it a step.
//
// Ownership
//   Block:  one segment of one (sequence, head), and 128 rows of M; 64 if that still fits on the GPU at once.
//   Loader: a warpgroup that fills the stages, and writes out the readings that are left in them.
//   Reader: a warpgroup with 64 rows, in fp32 accumulators. Each product's result is the next one's left
//           factor, so the chain from chunk to chunk never leaves the registers, and readers never meet.
//
// Shared memory: as many stages as fit, up to 3. At X = 128 a stage takes from 54 to 75 kB.
//
// Rounding to 16 bits: the copy of M that is multiplied and stored (the carried M stays fp32), and each
// product's left factor. In fp16 each has a unit for the warp's 16 rows, or for each row.
#pragma once

#include <algorithm>

#include "gpu/chunked/segments.cuh"
#include "gpu/chunked/stages.cuh"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu::chunked {

struct ScanParams {
  ScanMaps maps;
  Problem problem;
  bool summarize;  // find each segment's summary, not the results
  int row_panels;
  int readers;  // in each block
  int splits;   // blocks for each segment
  int stages, stage_bytes;
};

// Where a lane leaves its words of a chunk's trace.
struct TraceRows {
  uint32_t *tokens, *memories;  // in a Square; `memories` is of the first x panel
  TraceUnits* units;
  int y_panels;
  bool wanted;

  template <class T>
  FLA_DEVICE void put_tokens(const Rounded<T>& strip, const TraceUnits& of_both) const {
    put(tokens, strip);
    if (kNeedsUnits<T> && wanted && lane_index() == 0) *units = of_both;
  }
  template <class T>
  FLA_DEVICE void put_memory(int panel, const Rounded<T>& strip) const {
    put(memories + panel * y_panels * (sizeof(Square) / sizeof(uint32_t)), strip);
  }

  // As Block::put, with every address a constant away from the lane's first.
  template <class T>
  FLA_DEVICE void put(uint32_t* words, const Rounded<T>& strip) const {
    if (!wanted) return;
#pragma unroll
    for (int m = 0; m < 4 * kSide; ++m)
      words[m % 2 * Square::kDown + m / 2 * kQuarterWords] = strip[m / 4].r[m % 4];
  }
};

// What a step multiplies its readings by.
struct StepFactors {
  float scale, weight_unit;  // the second is W's
};

// A reader's rows of the memory, and what both steps do with them.
template <class Stage>
struct Memory {
  using T = typename Stage::Element;
  static constexpr int kPanels = Stage::kPanels;
  // A wide memory leaves registers for only one rounded panel at a time.
  static constexpr bool kWide = kPanels > 2;

  Strip panels[kPanels];
  Rounded<T> rounded[kWide ? 1 : kPanels];

  // Each `start` is called as start(rounded, panel) for every panel, and its products are committed as one
  // group. Meanwhile the memory goes to the trace. Returns its unit.
  template <class... Start>
  FLA_DEVICE float recall(const auto& trace, Start... start) {
    const float unit = warp_unit<T>(panels);
    if constexpr (kWide) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        pin(panels[panel]);  // or it would be rounded early
        round_strip(rounded[0], panels[panel], unit);
        begin_products();
        (start(rounded[0], panel), ...);
        commit_products();
        trace.put_memory(panel, rounded[0]);
        wait_products();
      }
    } else {
      const auto start_group = [&](auto start_panel) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) start_panel(rounded[panel], panel);
        commit_products();
      };
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) round_strip(rounded[panel], panels[panel], unit);
      begin_products();
      (start_group(start), ...);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) trace.put_memory(panel, rounded[panel]);
    }
    return unit;
  }

  FLA_DEVICE void decay(const Stage& stage) {
#pragma unroll
    for (int c = 0; c < kPanels * kSide; ++c) {
      panels[c / kSide][c % kSide] = panels[c / kSide][c % kSide] * stage.decay(c / kSide, c % kSide);
    }
  }

  // Starts and commits M[y, c] += units[y] rows[y, token] columns(panel)[c, token].
  template <class Columns>
  FLA_DEVICE void add_outer(const Rounded<T>& rows, const float (&units)[2], Columns columns) {
    if constexpr (kNeedsUnits<T>) scale_rows(panels, {inverse(units[0]), inverse(units[1])});
    begin_products(panels);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      start_product<Stage::kOverTokens>(panels[panel], rows, columns(panel), true);
    commit_products();
    if constexpr (kNeedsUnits<T>) {
      wait_products(panels);
      scale_rows(panels, units);
    }
  }

  // The same for rows that a decay or the scale may have made small. It rounds them into `rounded_rows`.
  template <class Columns>
  FLA_DEVICE void add_small_outer(Strip& rows, Rounded<T>& rounded_rows, Columns columns) {
    float units[2] = {1.0F, 1.0F};
    if constexpr (kNeedsUnits<T>) {
#pragma unroll
      for (int half = 0; half < 2; ++half) units[half] = unit_for(row_largest(rows, half), kLeastUnit);
      scale_rows(rows, {inverse(units[0]), inverse(units[1])});
    }
    round_strip(rounded_rows, rows);
    add_outer(rounded_rows, units, columns);
  }

  // Calls visit(element, pointer, inside) for each of the lane's elements, with its place in the warp's rows
  // of a state.
  template <class Visit>
  FLA_DEVICE void for_each_element(const GlobalMatrix& state, Visit visit) {
    const int row = lane_row(0), column = Accumulator::column(0);
    const int live[] = {row < state.rows ? state.columns - column : 0,
                        row + 8 < state.rows ? state.columns - column : 0};
    float* pair = reinterpret_cast<float*>(state.data) + state.offset(row, column);
#pragma unroll
    for (int c = 0; c < kPanels * kChunk; c += 8, pair += 8 * state.column_stride) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        visit(panels[c / kChunk][c / 16 % kSide].x[c % 16 / 2 + e], pair + state.offset(e / 2 * 8, e % 2),
              c + e % 2 < live[e / 2]);
      }
    }
  }

  // Puts ones in the warp's rows, on the diagonal of this block of columns if there is one.
  FLA_DEVICE void put_identity(int block) {
    const int apart = Accumulator::row(0) - Accumulator::column(0);
#pragma unroll
    for (int c = 0; c < kPanels * kSide; ++c) {
      float* x = panels[c / kSide][c % kSide].x;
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
  int head, first_panel, readers;
  int first_chunk, steps;
  int64_t first_record;

  // The segments that follow a cut come first, since they are long.
  static FLA_DEVICE Segment find(const Problem& p, int number) {
    return number < p.segments.cuts ? Segment::after_cut(p, number) : Segment(p, number - p.segments.cuts);
  }

  explicit FLA_DEVICE ScanShare(const ScanParams& launch)
      : segment(find(launch.problem, block_index() / launch.splits / launch.problem.heads)),
        idle(!segment.exists()) {
    const Problem& p = launch.problem;
    if (launch.summarize) --segment.index;
    head = block_index() / launch.splits % p.heads;
    first_panel = block_index() % launch.splits * launch.readers;
    readers = min(launch.readers, launch.row_panels - first_panel);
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

  FLA_DEVICE TraceRows trace_at(const Problem& p, int step, int y_panel) const {
    const Trace& trace = kReverse ? p.reverse : p.forward;
    const int64_t record = record_at(p, step);
    const auto own = [](Square* squares, int64_t index) {
      return reinterpret_cast<uint32_t*>(squares + index) +
             (2 * Square::kDown * warp_in_group() + lane_index());
    };
    return {own(trace.tokens, record * p.y_panels + y_panel),
            own(trace.memories, record * p.x_panels * p.y_panels + y_panel),
            trace.units_of(record, p.y_panels) + (kSide * y_panel + warp_in_group()), p.y_panels,
            trace.tokens != nullptr};
  }

  // The memory at the segment's two ends. Either is empty if there is none to read or write.
  FLA_DEVICE GlobalMatrix start(const ScanParams& launch, int64_t slot) const {
    if (launch.summarize) return {};
    if (segment.count == 1) return slot < 0 ? GlobalMatrix{} : launch.problem.first.state(slot, head);
    GlobalMatrix chained = segment.summary(launch.problem, segment.index, head);
    chained.rows = 16 * launch.problem.y_blocks;
    return chained;
  }
  FLA_DEVICE GlobalMatrix end(const ScanParams& launch, int64_t slot) const {
    if (launch.summarize) return segment.summary(launch.problem, segment.index, head);
    return slot < 0 || segment.index + 1 < segment.count ? GlobalMatrix{}
                                                         : launch.problem.last.state(slot, head);
  }
};

template <class Stage, bool kReverse>
FLA_DEVICE void load_stages(Pipeline<Stage>& relay, const ScanShare<kReverse>& share, const ScanParams& launch) {
  const Problem& p = launch.problem;
  const Grouped& rows = kReverse ? p.b : p.y;
  const int x_head = share.head / p.x.group, rows_head = share.head / rows.group;
#pragma unroll 1
  for (int step = 0; step < share.steps + launch.stages; ++step) {
    const bool fills = step < share.steps;
    const bool stores = !kReverse && p.along_x.present() && step >= launch.stages;
    Stage& stage = relay.producer_acquire();
    const Loads loads(relay.full_barrier());
    if (stores) {
      store_panels(stage.rows, p.along_x, launch.maps.reading,
                   {share.tokens_at(step - launch.stages), share.head, share.first_panel}, share.readers);
    }
    if (fills) {
      const int64_t record = share.record_at(p, step);
      if (p.corrects) loads.copy(&stage.solver, p.solvers + record);
      if (p.x_weights != nullptr) loads.copy(&stage.weights, p.x_weights + record);
      stage.fetch_panels(loads, p, record, launch.maps, {share.tokens_at(step), x_head, 0});
    }
    if (stores) finish_stores();
    if (fills) {
      loads.load(stage.rows, rows.tensor, launch.maps.rows,
                         {share.tokens_at(step), rows_head, share.first_panel}, share.readers);
      relay.producer_commit();
    } else {
      relay.producer_skip();
    }
  }
}

// Loads a reader's rows of the memory, calls take_steps(memory, scale), and stores them.
template <class Stage, bool kReverse, class Steps>
FLA_DEVICE void carry_rows(const ScanShare<kReverse>& share, const ScanParams& launch, int reader,
                           Steps take_steps) {
  const Problem& p = launch.problem;
  const int y_panel = share.first_panel + reader, first_row = kChunk * y_panel + 16 * warp_in_group();
  const int64_t slot = p.slots.of(share.segment.sequence);
  const float scale = slot < 0 ? 0.0F : p.scale;

  Memory<Stage> memory;
  memory.for_each_element(
      share.start(launch, slot).from(first_row),
      [](float& element, const float* stored, bool inside) { element = inside ? *stored : 0.0F; });
  if (launch.summarize) memory.put_identity(first_row / 16 - p.y_blocks);
  take_steps(memory, scale);
  memory.for_each_element(share.end(launch, slot).from(first_row),
                          [](float element, float* stored, bool inside) {
                            if (inside) *stored = element;
                          });
}

template <class Stage, class Step>
FLA_DEVICE void read_stages(Pipeline<Stage>& relay, const ScanShare<Step::kReverse>& share,
                            const ScanParams& launch, int reader) {
  const Problem& p = launch.problem;
  carry_rows<Stage>(share, launch, reader, [&](Memory<Stage>& memory, float scale) {
    Step::choose(p, [&](auto step_kind) {
#pragma unroll 1
      for (int step = 0; step < share.steps; ++step) {
        const float weight_unit = p.x_weight_unit<typename Stage::Element>(share.record_at(p, step));
        Stage& stage = relay.consumer_wait();
        step_kind.run(memory, stage, stage.rows[reader], share.trace_at(p, step, share.first_panel + reader),
                      {scale, weight_unit});
        relay.consumer_release();
      }
    });
  });
}

// Step has kReverse, and choose(problem, use), which calls use with an object that has run(). A step is
// compiled for each case, since a branch among its products would make them wait for one another.
template <class Stage, class Step>
__global__ void __launch_bounds__(kRoleThreads, 1) scan_kernel(const __grid_constant__ ScanParams launch) {
  if (launch.problem.fusion.on()) return;
  const ScanShare<Step::kReverse> share(launch);
  if (share.idle) return;
  char* const shared = &panel_memory<char>();
  Pipeline<Stage> relay(*reinterpret_cast<PipelineBarriers*>(shared), shared + kPanelAlignment, launch.stages, share.readers, launch.stage_bytes);
  // The widest memory needs every register that the loader can spare.
  run_roles<kMostReaders, Stage::kPanels == 4 ? 240 : kReaderRegisters>(
      share.readers, [&] { load_stages(relay, share, launch); },
      [&](int reader) { read_stages<Stage, Step>(relay, share, launch, reader); });
}

template <class Stage, class Step>
void launch_scan(const Problem& p, bool summarize, Stream stream) {
  const DeviceLimits limits = device_limits();
  const int64_t segments = (int64_t{p.segments.cuts} + (summarize ? 0 : p.sequences.count)) * p.heads;
  const int row_panels = summarize ? ceil_div(p.segments.summaries.rows, kChunk) : p.y_panels;
  const int readers = segments * row_panels <= limits.multiprocessors ? 1 : kMostReaders;
  const int splits = ceil_div(row_panels, readers);
  const size_t bytes = round_up(Stage::bytes(p.x_weights != nullptr), kPanelAlignment);
  const int stages =
      std::clamp(static_cast<int>((limits.shared_bytes - kPanelAlignment) / bytes), 1, kMostStages);
  ScanMaps maps{.rows = map_panels((Step::kReverse ? p.b : p.y).tensor, p.sequences)};
  if (Stage::kByToken) {
    maps.x = map_panels(p.x.tensor, p.sequences);
    maps.a = map_panels(p.a.tensor, p.sequences);
  }
  if (!Step::kReverse) maps.reading = map_panels(p.along_x, p.sequences);
  launch(scan_kernel<Stage, Step>, {segments * splits, kRoleThreads, kPanelAlignment + stages * bytes},
         stream, {maps, p, summarize, row_panels, readers, splits, stages, static_cast<int>(bytes)});
}

template <class Step, class T, int kPanels = 1>
auto launcher_of_type(const Problem& p) {
  if constexpr (kPanels * kChunk < kMaxHeadSize) {
    if (p.x_panels > kPanels) return launcher_of_type<Step, T, kPanels + 1>(p);
  }
  return p.token_decays != nullptr ? launch_scan<TokenStage<T, kPanels>, Step>
                                   : launch_scan<ChannelStage<T, kPanels>, Step>;
}

template <class Step>
void scan(const Problem& p, bool summaries, Stream stream) {
  (p.is_bf16() ? launcher_of_type<Step, Bf16>(p) : launcher_of_type<Step, Fp16>(p))(p, summaries, stream);
}

// Finds where each segment starts, if there are cuts.
template <class Step>
void summarize(const Problem& p, Stream stream) {
  if (p.segments.cuts == 0) return;
  Problem bare = p;  // with no trace and no reading
  bare.forward = bare.reverse = {};
  bare.along_x = {};
  bare.fusion = {};
  if (!Step::kReverse && p.corrects) bare.x_weights = nullptr;
  scan<Step>(bare, true, stream);
  chain_segments(p, stream);
}

}  // namespace fla_verify::gpu::chunked
