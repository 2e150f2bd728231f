// A whole pass in one kernel, for 16-bit types: the state never leaves the multiprocessor. Each chunk gets
// the state of all before it, and the pairs within itself. results.cuh has those sums and their rounding.
//
// Ownership
//   Block: one split of one column (splits.cuh); it visits the chunks in order. Its warpgroups form a
//   pipeline:
//     producer   finds the chunks (steps.cuh), fetches the other side, and writes its features
//     updater    holds the state, transposed, in fp32; before adding a chunk it gives a copy to a consumer
//     consumers  two, which take the chunks in turn, fetch their own side and write the results
//   shared.cuh has what they share. Every result has one writer, and sums have a fixed order. Past a
//   sequence's end everything loads as zero.
//
// A first launch, with two producers that take turns and no consumers, sums the states that cross from one
// split to the next. The gradients are linear in do and e, so each tile of values is a problem of its own,
// with its part of e; parts.cu adds the tiles' dq or dk.
//
// Rounding to the input type: r y; the features; r e and r e y; the copy of the state. For fp16 each is first
// divided by a scale factor (feature_scaling.cuh), which is chosen anew for every chunk.
#include "gpu/based/results.cuh"
#include "gpu/based/shared.cuh"
#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"

namespace fla_verify::gpu::based_attention {
namespace {

enum Role { kProducer, kUpdater, kFirstConsumer };

struct Params {
  Sweep sweep;
  Splits splits;
  Arguments arguments;
  bool use_norm;

  FLA_DEVICE int tile() const { return shuffle(splits.column() % sweep.tiles, 0); }
};

constexpr int kThreads = (kFirstConsumer + kConsumers) * kWarpgroupSize;
constexpr int kTotalProducers = 2, kTotalThreads = (kTotalProducers + 1) * kWarpgroupSize;

// One of kProducers, which take the chunks in turn.
template <class T, bool kReverse, int kProducers>
class Producer {
 public:
  FLA_DEVICE Producer(const Params& p, const Walk<kReverse>& walk)
      : p_(p), writer_(p.arguments, p.sweep, p.splits.column(), walk) {}

  FLA_DEVICE void run(int step) {
    writer_.skip(step);
    static_assert(kAhead == 2);
    Progress now = {}, next = {};
#pragma unroll 1
    for (int i = 0; i < kAhead; ++i) {
      now = next;
      next = post(step + i * kProducers);
      start_stage(step + i * kProducers, next.tokens);
    }
    arrive_named(kStarted, kProducers == 1 ? kThreads : kTotalThreads);
#pragma unroll 1
    for (; uniformly(now.tokens > 0); step += kProducers) {
      Stage<T>& stage = shared_.stages[step % kStages];
      wait_copies<kAhead - 1>();
      sync_warp();
      const Pieces<1, T> y{{load_a(stage.y, first_row(), 0)}};
      const Progress later = post(step + kAhead * kProducers);
      shared_.features_pipeline.wait_empty(turn(step));
      store_pieces<true>(stage.others.y, 0, first_row(), y);
      if (uniformly(now.remaining > 0)) {
        store_features<kReverse>(shared_.features[step & 1], stage.scale_factors, y, stage.others,
                                 stage.maxima, kProducerMaxima + (step & 1));
      }
      shared_.features_pipeline.arrive_full(turn(step));
      start_stage(step + kAhead * kProducers, later.tokens);
      now = next;
      next = later;
    }
  }

 private:
  FLA_DEVICE Progress post(int step) {
    const Progress progress = writer_.post_next(shared_.steps[step]);
    writer_.skip(kProducers - 1);
    return progress;
  }

  // Of the step that was posted last.
  FLA_DEVICE void start_stage(int step, int tokens) {
    char *y = writer_.latest(kY), *w = writer_.latest(kW);
    const auto* weights = reinterpret_cast<const Weights*>(kReverse ? writer_.latest(kWeights) : nullptr);
    if (uniformly(tokens > 0)) {
      Stage<T>& stage = shared_.stages[step % kStages];
      start_rows<T, kChannels>(stage.y, chunk_of<T>(p_.arguments, kY, y, tokens, 0));
      start_rows<T, kTileWidth>(stage.others.w[0], chunk_of<T>(p_.arguments, kW, w, tokens, tile_));
      if constexpr (kReverse) {
        start_numbers(stage.others.r, dense_matrix(&weights->r, tokens, 1, 2));
        start_numbers(stage.others.e, dense_matrix(&weights->e, tokens, 1, 2));
      }
    }
    commit_copies();
  }

  const Params& p_;
  Shared<T>& shared_ = tile_memory<Shared<T>>();
  const int tile_ = p_.tile();
  StepWriter<kReverse> writer_;
};

template <class T, bool kReverse, bool kTotals>
class StateUpdater {
 public:
  FLA_DEVICE explicit StateUpdater(const Params& p) : p_(p) {}

  FLA_DEVICE void run() {
    sync_named(kStarted, kTotals ? kTotalThreads : kThreads);
    Progress now = shared_.steps[0].progress;
    if (!kTotals && uniformly(now.tokens > 0 && now.passed > 0)) {
      sync_named(kSummed, kThreads - kWarpgroupSize);
      state_.load(shared_.earlier);
      sync_named(kUpdaterAlone, kWarpgroupSize);
    }
#pragma unroll 1
    for (int step = 0; uniformly(now.tokens > 0); ++step) {
      if constexpr (!kTotals) copy_state(step, uniformly(now.passed > 0));
      shared_.features_pipeline.wait_full(turn(step));
      publish_tiles();
      if (!kTotals) shared_.copies_pipeline.arrive_full(turn(step));
      const Progress next = shared_.steps[step + 1].progress;
      if (uniformly(now.remaining > 0)) {
        const Stage<T>& stage = shared_.stages[step % kStages];
        state_.add(stage.others, shared_.features[step & 1][0], stage.scale_factors,
                   uniformly(now.passed == 0));
      }
      shared_.features_pipeline.arrive_empty(turn(step));
      now = next;
    }
    if constexpr (kTotals) state_.store(p_.splits.total(p_.splits.own()));
  }

 private:
  FLA_DEVICE void copy_state(int step, bool has_state) {
    Maxima& maxima = shared_.maxima[step & 1];
    if constexpr (kNeedsScaling<T>) {
      if (has_state) state_.post_maxima(maxima);
      sync_named(kUpdaterAlone, kWarpgroupSize);
    }
    shared_.copies_pipeline.wait_empty(turn(step));
    if (has_state) state_.copy_to(shared_.copies[step & 1], p_.sweep.scale, maxima);
  }

  const Params& p_;
  Shared<T>& shared_ = tile_memory<Shared<T>>();
  RunningState<T, kReverse> state_;
};

template <class T, Pass kPass>
class Consumer {
 public:
  using Rows = Results<T, kPass, T>;

  FLA_DEVICE Consumer(const Params& p, int consumer) : p_(p), side_(shared_.own[consumer]) {}

  FLA_DEVICE void run(int step) {
    sync_named(kStarted, kThreads);
    Progress now = shared_.steps[step].progress;
    start_own_side(shared_.steps[step], now.tokens);
    sum_earlier_totals(shared_.steps[0].progress, step);
#pragma unroll 1
    for (; uniformly(now.tokens > 0); step += kConsumers) {
      const Step& chunk = shared_.steps[step];
      const bool has_state = uniformly(now.passed > 0);
      Rows rows(p_.sweep.scale);
      take_own_side(rows, chunk, now.tokens);
      shared_.copies_pipeline.wait_full(turn(step));
      const Progress next = shared_.steps[step + kConsumers].progress;
      sync_warp();  // every lane has read its own side
      start_own_side(shared_.steps[step + kConsumers], next.tokens);

      const StateCopy<T>& copy = shared_.copies[step & 1];
      if (has_state) rows.pull_state(copy.values, copy.scale_factors);
      rows.clear_output();  // only now, when its registers are free
      rows.add_pairs(shared_.stages[step % kStages].others, 0, true, true);
      if (has_state)
        rows.read_state(copy.values, copy.scale_factors, [&] { rows.add_moments(copy.moments); });
      shared_.copies_pipeline.arrive_empty(turn(step));
      store(rows, chunk, now);
      now = next;
    }
  }

 private:
  template <class Element = T>
  FLA_DEVICE GlobalMatrix own(Argument argument, const Step& chunk, int tokens) const {
    const int tile = argument == kX || argument == kDx ? 0 : tile_;
    return chunk_of<Element>(p_.arguments, argument, chunk.chunks[argument], tokens, tile);
  }

  // For the updater, which lacks the registers to keep many loads in flight. Each consumer takes one half.
  FLA_DEVICE void sum_earlier_totals(const Progress& first, int half) const {
    if (!uniformly(first.tokens > 0 && first.passed > 0)) return;
    constexpr int kVectors = StoredState::kBlocks;
    const Splits& splits = p_.splits;
    const int thread = thread_index() % kWarpgroupSize, own = splits.own() * splits.subsplits;
    float4 sums[kVectors] = {};
#pragma unroll 2
    for (int subsplit = splits.first_with<Rows::kReverse>(own, first.passed); subsplit < own; ++subsplit) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const float4 part = splits.total(subsplit).vectors[half * kVectors + i][thread];
        sums[i] = {sums[i].x + part.x, sums[i].y + part.y, sums[i].z + part.z, sums[i].w + part.w};
      }
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) shared_.earlier.vectors[half * kVectors + i][thread] = sums[i];
    arrive_named(kSummed, kThreads - kWarpgroupSize);
  }

  FLA_DEVICE void start_own_side(const Step& chunk, int tokens) {
    if (uniformly(tokens == 0)) return;
    start_rows<T, kChannels>(side_.x, own(kX, chunk, tokens));
    if constexpr (Rows::kPulls) start_rows<T, kTileWidth>(side_.u, own(kU, chunk, tokens));
    if constexpr (kPass == Pass::kQueryGradient) {
      if (p_.use_norm) start_rows<T, kTileWidth>(side_.o, own(kO, chunk, tokens));
      start_numbers(side_.z, own<float>(kZ, chunk, tokens));
      start_numbers(side_.dz, own<float>(kDz, chunk, tokens));
    }
    commit_copies();
  }

  FLA_DEVICE void take_own_side(Rows& rows, const Step& chunk, int tokens) {
    wait_copies();
    sync_warp();
    rows.x[0] = {{load_a(side_.x, first_row(), 0)}};
    if constexpr (Rows::kPulls) read_rows(rows.u, side_.u);
    if constexpr (kPass == Pass::kQueryGradient) {
      float dot[2] = {};
      if (p_.use_norm) {
        Pieces<1, T> o[kTileBlocks];
        read_rows(o, side_.o);
        Rows::add_dots(dot, rows.u, o);
      }
      const int upper = first_row() + lane_row(0), lower = first_row() + lane_row(1);
      rows.find_weights({side_.z[upper], side_.z[lower]}, {side_.dz[upper], side_.dz[lower]}, dot,
                        p_.use_norm, reinterpret_cast<Weights*>(in_global_memory(chunk.chunks[kWeights])),
                        tokens);
    }
  }

  FLA_DEVICE void store(Rows& rows, const Step& chunk, const Progress& progress) const {
    const int tokens = progress.tokens, earlier = progress.passed * kChunk;
    if constexpr (kPass == Pass::kOutput)
      rows.normalize(own<float>(kZ, chunk, tokens), earlier, earlier, p_.use_norm);
    if constexpr (Rows::kReads) write_rows(own(kO, chunk, tokens), rows.output(), side_.o);
    if constexpr (Rows::kPulls) {
      const Accumulator& gradient = rows.gradient();
      if (p_.sweep.tiles == 1) write_block<T>(own(kDx, chunk, tokens), gradient);
      if (p_.sweep.tiles > 1) write_block<float>(own<float>(kDx, chunk, tokens), gradient);
    }
  }

  const Params& p_;
  Shared<T>& shared_ = tile_memory<Shared<T>>();
  const int tile_ = p_.tile();
  OwnSide<T>& side_;
};

// A column's updaters take turns at the tokens past the last offset. There are usually none, and a launch of
// their own would show in so short a call.
FLA_DEVICE void zero_unowned_outputs(const Params& p) {
  const Sequences& sequences = p.sweep.sequences;
  if (!sequences.packed()) return;
  const int head = p.splits.column() / p.sweep.tiles, first_column = p.tile() * kTileWidth;
  const int64_t first = int64_t{sequences.offset(sequences.count)} + 4 * p.splits.own() + warp_index() % 4;
#pragma unroll 1
  for (int64_t token = first; token < sequences.tokens; token += 4 * p.splits.count) {
#pragma unroll 1
    for (int argument = kO; argument <= kZ; ++argument) {
      const GlobalMatrix row = p.arguments.of[argument].tensor.tokens({0, static_cast<int>(token), 1}, head);
#pragma unroll 1
      for (int column = lane_index(); column < kTileWidth; column += kWarpSize)
        row.store(0, first_column + column, 0.0F);
    }
  }
}

template <class T, Pass kPass>
__global__ void __launch_bounds__(kThreads, 1) fused_kernel(const __grid_constant__ Params p) {
  tile_memory<Shared<T>>().init();
  await_earlier_kernels();
  constexpr bool kReverse = kPass == Pass::kKeyGradients;
  const int role = warpgroup_index();
  if (role == kProducer) {
    shrink_registers<64>();
    const int subsplit = p.splits.own() * p.splits.subsplits;
    const Walk<kReverse> walk(p.sweep.sequences, p.splits.begin<kReverse>(subsplit),
                              p.splits.begin<kReverse>(subsplit + p.splits.subsplits));
    Producer<T, kReverse, 1>(p, walk).run(0);
  } else if (role == kUpdater) {
    StateUpdater<T, kReverse, false>(p).run();
    if constexpr (kPass == Pass::kOutput) zero_unowned_outputs(p);
  } else {
    grow_registers<160>();
    Consumer<T, kPass>(p, role - kFirstConsumer).run(role - kFirstConsumer);
  }
}

template <class T, bool kReverse>
__global__ void __launch_bounds__(kTotalThreads, 1) totals_kernel(const __grid_constant__ Params p) {
  tile_memory<Shared<T>>().init();
  await_earlier_kernels();
  const Splits& splits = p.splits;
  const int subsplit = splits.own(), end = splits.begin<kReverse>(subsplit + 1);
  const int cut = splits.begin<kReverse>(round_up(subsplit + 1, splits.subsplits));
  const Walk<kReverse> next(p.sweep.sequences, cut, cut + 1);
  if (next.done() || cut - next.passed() >= end) return;
  if (const int role = warpgroup_index(); role < kTotalProducers) {
    const Walk<kReverse> walk(p.sweep.sequences, max(splits.begin<kReverse>(subsplit), cut - next.passed()),
                              end);
    Producer<T, kReverse, kTotalProducers>(p, walk).run(role);
  } else {
    StateUpdater<T, kReverse, true>(p).run();
  }
}

constexpr size_t kSharedBytes = sizeof(Shared<Bf16>);

using Kernel = void (*)(Params);

template <class T>
Kernel totals_kernel_for(bool reverse) {
  return reverse ? totals_kernel<T, true> : totals_kernel<T, false>;
}

template <class T>
Kernel fused_kernel_for(Pass pass) {
  return pass == Pass::kOutput          ? fused_kernel<T, Pass::kOutput>
         : pass == Pass::kQueryGradient ? fused_kernel<T, Pass::kQueryGradient>
                                        : fused_kernel<T, Pass::kKeyGradients>;
}

}  // namespace

bool can_fuse(DType dtype, Pass pass, const Sweep& sweep) {
  // Key gradients are not summed over a group here, and the segment kernels then want e whole.
  const bool served =
      pass == Pass::kOutput || sweep.group == 1 || (pass == Pass::kQueryGradient && sweep.tiles == 1);
  return served && dtype != DType::kFp32 && kSharedBytes <= device_limits().shared_bytes;
}

void launch_totals(DType dtype, bool reverse, const Sweep& sweep, const Splits& splits, Stream stream) {
  if (splits.totals == nullptr) return;
  launch(dtype == DType::kBf16 ? totals_kernel_for<Bf16>(reverse) : totals_kernel_for<Fp16>(reverse),
         early({splits.total_count(), kTotalThreads, kSharedBytes}), stream,
         Params{sweep, splits, list_arguments(sweep, splits, {})});
}

void launch_fused(DType dtype, Pass pass, const Sweep& sweep, const Splits& splits, const Own& own,
                  Stream stream) {
  launch(dtype == DType::kBf16 ? fused_kernel_for<Bf16>(pass) : fused_kernel_for<Fp16>(pass),
         early({int64_t{splits.count} * splits.columns, kThreads, kSharedBytes}), stream,
         Params{sweep, splits, list_arguments(sweep, splits, own), own.use_norm});
  if (pass != Pass::kOutput && splits.parts != nullptr) launch_part_sums(sweep, splits, own.dx, stream);
}

}  // namespace fla_verify::gpu::based_attention
