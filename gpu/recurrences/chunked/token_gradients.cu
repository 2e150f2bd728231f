// The gradients of head_gradients.cuh for any chunk, with both scans' traces read from the workspace.
//
// Ownership
//   Block:    every so-manyth group of records. For each it takes 128 channels of X in a pass, within a pass
//             every head of the group, and within a head 64 channels of Y in a stage.
//   Producer: a warpgroup that fills one pipeline with X and A, and one with the rest. It stores results.
//   Consumer: a warpgroup with 64 channels of X, of which each warp has 16 tokens. It sums O and dx over the
//             group in fp32. It also makes half the columns of P and N, and dy of every other stage.
//
// Shared memory: 220 kB. A smaller GPU gets 99 kB: pipelines of one stage, in which P and N replace U, D and
// M.
//
// Rounding to 16 bits: that of head_gradients.cuh, and the results (but see epilogue.cuh).
#include <algorithm>

#include "gpu/core/runtime.h"
#include "gpu/recurrences/chunked/epilogue.cuh"
#include "gpu/recurrences/chunked/head_gradients.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kConsumers = kMostConsumers;
constexpr int kStages = 2;

struct GradientParams {
  TensorMap x, a, b, y, o, dx, dy;
  Problem problem;
  int groups, stages;
  bool rounds_each_head;  // before the group's sum
};

template <class T>
struct AddressStage {
  TokenTile<T> x[kConsumers], a[kConsumers];  // become dx and O
};

template <class T>
struct ContentStage {
  TokenTile<T> b[1], y[1];  // y becomes dy
  Square u, d, memory[kConsumers], dmemory[kConsumers];
  alignas(kTileAlignment) TokenGates head;
};

// What the consumers exchange about one head.
struct Exchange {
  PairWeights weights;
  TokenSums sums;
};

// The two pipelines' stages follow it, and then the exchange if there is room.
struct GradientShared {
  TraceScaling forward[kStages], reverse[kStages];  // of each stage
  float largest[kConsumers * kSide];                // of each warp
  PipelineBarriers barriers[2];
  Norms norms[kStages];  // of each address stage
  TileCoord address_places[kStages];
  // Of each stage, and of each warp's last. The producer writes them, which spares the consumers registers.
  HeadLabel labels[kStages], heads[kConsumers * kSide];
};

constexpr size_t kFixedBytes = round_up(sizeof(GradientShared), kTileAlignment);
constexpr size_t kStageBytes = sizeof(AddressStage<Bf16>) + sizeof(ContentStage<Bf16>);
constexpr size_t kRoomyBytes = kFixedBytes + kStages * kStageBytes + sizeof(Exchange),
                 kTightBytes = kFixedBytes + kStageBytes;
static_assert(sizeof(ContentStage<Bf16>) % kTileAlignment == 0 && kTightBytes <= size_t{99} << 10);

// Calls visit(group, first x tile) for each of the block's passes.
template <class Visit>
FLA_DEVICE void for_each_pass(const GradientParams& launch, Visit visit) {
#pragma unroll 1
  for (int64_t number = block_index(); number < launch.groups; number += gridDim.x) {
    const RecordGroup group(launch.problem, static_cast<int>(number));
    if (launch.problem.sequences.packed() && group.idle()) continue;
#pragma unroll 1
    for (int tile = 0; tile < launch.problem.x_tiles; tile += kConsumers) visit(group, tile);
  }
}

// The producer's two pipelines. It writes out what the consumers have left in a stage before it fills it
// again.
template <class T, bool kCorrects>
struct Producer {
  const GradientParams& launch;
  GradientShared& shared;
  Pipeline<AddressStage<T>>& addresses;
  Pipeline<ContentStage<T>>& contents;

  // X and A are needed only at the end of a head, so they follow the first head's stages.
  FLA_DEVICE void run() const {
    const Problem& p = launch.problem;
    for_each_pass(launch, [&](const RecordGroup& group, int first_tile) {
#pragma unroll 1
      for (int member = 0; member < p.x.group; ++member) {
#pragma unroll 1
        for (int n = 0; n < p.y_tiles; ++n)
          load_contents(group.record(p, member), first_tile, {group.tokens, group.head(p, member), n});
        if (member == 0) load_addresses(group.record(p, 0), {group.tokens, group.x_head, first_tile});
      }
    });
#pragma unroll 1
    for (int stage = 0; stage < launch.stages; ++stage) {
      acquire_contents();
      finish_stores();
      contents.producer_skip();
      acquire_addresses();
      addresses.producer_skip();
    }
  }

  FLA_DEVICE ContentStage<T>& acquire_contents() const {
    ContentStage<T>& stage = contents.producer_acquire();
    const HeadLabel& label = shared.labels[contents.index()];
    if (contents.is_used() && label.first_pass)
      store_tiles(stage.y, launch.problem.dy, launch.dy, label.place, 1);
    return stage;
  }

  FLA_DEVICE void load_contents(int64_t record, int first_tile, const TileCoord& place) const {
    const Problem& p = launch.problem;
    ContentStage<T>& stage = acquire_contents();
    const Loads loads(contents.full_barrier());
    const int64_t tokens = record * p.y_tiles + place.tile;
    loads.copy(&stage.u, p.forward.tokens + tokens);
    if (kCorrects || first_tile == 0) loads.copy(&stage.d, p.reverse.tokens + tokens);
#pragma unroll 1
    for (int n = 0; n < min(int{kConsumers}, p.x_tiles - first_tile); ++n) {
      const int64_t memory = (record * p.x_tiles + first_tile + n) * p.y_tiles + place.tile;
      loads.copy(stage.memory + n, p.forward.memories + memory);
      loads.copy(stage.dmemory + n, p.reverse.memories + memory);
    }
    loads.copy(&stage.head, p.token_gates + record);
    if constexpr (kNeedsScaling<T>) {
      loads.copy(shared.forward + contents.index(), p.forward.scaling_of(record, p.y_tiles));
      loads.copy(shared.reverse + contents.index(), p.reverse.scaling_of(record, p.y_tiles));
    }
    loads.load(stage.b, p.b.tensor, launch.b, place);
    finish_stores();
    if (kCorrects && first_tile == 0) loads.load(stage.y, p.y.tensor, launch.y, place);
    if (thread_in_group() == 0) shared.labels[contents.index()] = {place, first_tile == 0, record};
    contents.producer_commit();
  }

  FLA_DEVICE AddressStage<T>& acquire_addresses() const {
    const Problem& p = launch.problem;
    AddressStage<T>& stage = addresses.producer_acquire();
    if (addresses.is_used()) {
      const TileCoord place = shared.address_places[addresses.index()];
      const int count = min(int{kConsumers}, p.x_tiles - place.tile);
      store_results(stage.x, p.dx, launch.dx, place, count);
      store_results(stage.a, p.along_y, launch.o, place, count);
      finish_stores();
    }
    return stage;
  }

  FLA_DEVICE void load_addresses(int64_t record, const TileCoord& place) const {
    AddressStage<T>& stage = acquire_addresses();
    const Loads loads(addresses.full_barrier());
    loads.load(stage.x, launch.problem.x.tensor, launch.x, place);
    loads.load(stage.a, launch.problem.a.tensor, launch.a, place);
    if (launch.problem.norms != nullptr)
      loads.copy(shared.norms + addresses.index(), launch.problem.norms + record);
    if (thread_in_group() == 0) shared.address_places[addresses.index()] = place;
    addresses.producer_commit();
  }
};

template <class T, bool kCorrects>
struct Consumer {
  using Head = HeadGradients<T, kCorrects>;

  const GradientParams& launch;
  GradientShared& shared;
  Pipeline<AddressStage<T>>& addresses;
  Pipeline<ContentStage<T>>& contents;
  Exchange& exchange;
  bool tight;
  int consumer;

  FLA_DEVICE void take_pass(int first_tile) const {
    const Problem& p = launch.problem;
    Fragment all_o, all_dx;
#pragma unroll
    for (int c = 0; c < kSide; ++c) all_o[c] = all_dx[c] = by_row(-0.0F, -0.0F);  // which keeps a zero's sign
#pragma unroll 1
    for (int member = 0; member < p.x.group; ++member) {
      Head head(p, consumer);
      sum_over_y(head, first_tile);
      finish(head, first_tile, member);
      add_head(all_o, head.o);
      add_head(all_dx, head.dx);
    }
    const auto place = [&] {
      TileCoord own = shared.address_places[addresses.index()];
      own.tile += consumer;
      return own;
    };
    put_result(Epilogue(addresses.current().a[consumer], p.along_y, place), all_o);
    put_result(Epilogue(addresses.current().x[consumer], p.dx, place), all_dx);
    addresses.consumer_release();
  }

  FLA_DEVICE bool has_channels(int first_tile) const {
    return first_tile + consumer < launch.problem.x_tiles;
  }

  FLA_DEVICE TraceScaling scaling(const TraceScaling (&of_stages)[kStages]) const {
    return kNeedsScaling<T> ? of_stages[contents.index()] : TraceScaling{};
  }

  // It keeps the last stage.
  FLA_DEVICE void sum_over_y(Head& head, int first_tile) const {
#pragma unroll 1
    for (int n = 0; n < launch.problem.y_tiles; ++n) {
      if (n > 0) contents.consumer_release();
      ContentStage<T>& stage = contents.consumer_wait();
      const int own = has_channels(first_tile) ? consumer : 0;
      const ContentTiles<T> tiles{stage.b[0], stage.u, stage.d, stage.memory[own], stage.dmemory[own]};
      head.begin_sums();
      head.start_o_and_p(tiles, true);
      head.start_n_and_e(tiles, true);
      head.start_r(tiles, true);
      commit_products();
      head.add_carried(tiles);
      if (first_tile == 0 && n % kConsumers == consumer)
        head.make_dy(stage.y[0], stage.d, stage.head, scaling(shared.reverse).tokens);
      head.wait_all_but_r();
      head.wait_r();
    }
  }

  // The first consumer's threads write the gradients of the gate and of A_log, and the second's that of beta.
  FLA_DEVICE void finish(Head& head, int first_tile, int member) const {
    const Problem& p = launch.problem;
    if (member == 0) addresses.consumer_wait();
    const TokenGates& gates = contents.current().head;
    const Norms& norms = shared.norms[addresses.index()];
    head.weigh_pairs(gates, norms, scaling(shared.forward), scaling(shared.reverse));
    if constexpr (kNeedsScaling<T>) head.find_scale_factor(gates, shared.largest);
    if (tight) sync_consumers();
    head.put_weights(exchange.weights, gates);
    const HeadLabel& label = shared.labels[contents.index()];
    const auto input = [&] { return consumer == 0 ? thread_in_group() / kChunk : int{TokenSlopes::kBeta}; };
    const float slope = p.token_slopes[label.record].of[input()][thread_in_group() % kChunk];
    if (lane_index() == 0) shared.heads[warp_index()] = label;
    head.weigh_sums(gates, norms, scaling(shared.forward), scaling(shared.reverse));
    publish_tiles();  // for the weights; it also keeps the release from overtaking the loads above
    if (!tight) contents.consumer_release();

    auto& [xs, as] = afresh(addresses.current(), member);
    TokenTile<T>&x = xs[consumer], &a = as[consumer];
    if (kNeedsScaling<T> && member == 0 && p.norms != nullptr) {
      normalize_tile(x, norms.keys);
      normalize_tile(a, norms.queries);
      sync_consumer(consumer);
    }
    head.dot_written(x);
    head.finish(afresh(exchange.weights, member), x, a, exchange.sums, has_channels(first_tile));
    if (thread_in_group() < kChunk || (consumer == 0 && p.gate_rule.raw()))
      write_token_gradient(p, exchange.sums, shared.heads[warp_index()], input(), slope);
    head.apply_norms(x, a, exchange.sums, norms);
    sync_warp();
    if (tight) contents.consumer_release();
  }

  FLA_DEVICE void add_head(Fragment& all, Fragment& of_head) const {
    if (!kNeedsScaling<T> && launch.rounds_each_head) {
#pragma unroll
      for (int c = 0; c < kSide; ++c) of_head[c] = to_accumulator(to_a<T>(of_head[c]));
    }
#pragma unroll
    for (int c = 0; c < kSide; ++c) all[c] += of_head[c];
  }

  // Into the consumer's tile, which every warp's products have finished with.
  static FLA_DEVICE void put_result(const auto& tile, const Fragment& result) {
#pragma unroll
    for (int c = 0; c < kSide; ++c) tile.put(warp_in_group(), c, result[c]);
  }
};

template <class T, bool kCorrects>
__global__ void __launch_bounds__(kRoleThreads, 1)
    token_gradient_kernel(const __grid_constant__ GradientParams launch) {
  if (launch.problem.fusion.on()) return;
  auto& shared = tile_memory<GradientShared>();
  char* const stages = &tile_memory<char>() + kFixedBytes;
  Pipeline<AddressStage<T>> addresses(shared.barriers[0], stages, launch.stages, kConsumers);
  Pipeline<ContentStage<T>> contents(shared.barriers[1], stages + launch.stages * sizeof(AddressStage<T>),
                                     launch.stages, kConsumers);

#ifdef FLA_WGMMA
  constexpr bool tight = false;
#else
  const bool tight = launch.stages == 1;
#endif
  auto& exchange = *reinterpret_cast<Exchange*>(tight ? reinterpret_cast<char*>(&contents.current().u)
                                                      : stages + kStages * kStageBytes);

  if (launch.problem.norms == nullptr) {
    for (Norms& norms : shared.norms) fill_with_ones(norms);
  }
  const auto read = [&](int consumer) {
    for_each_pass(launch, [&](const RecordGroup& /*group*/, int first_tile) {
      Consumer<T, kCorrects>{launch, shared, addresses, contents, exchange, tight, consumer}.take_pass(
          first_tile);
    });
  };
  run_roles<kConsumers, kConsumerRegisters>(
      kConsumers, [&] { Producer<T, kCorrects>{launch, shared, addresses, contents}.run(); }, read);
}

template <class T>
auto kernel_of_type(const Problem& p) {
  return p.corrects ? token_gradient_kernel<T, true> : token_gradient_kernel<T, false>;
}

}  // namespace

void find_gradients_by_token(const Problem& problem, bool rounds_each_head, Stream stream) {
  const DeviceLimits limits = device_limits();
  const bool roomy = kRoomyBytes <= limits.shared_bytes;
  const auto map = [&](const GlobalTensor& tensor) { return map_tensor(tensor, problem.sequences); };
  const int64_t groups = problem.record_groups();
  launch(problem.is_bf16() ? kernel_of_type<Bf16>(problem) : kernel_of_type<Fp16>(problem),
         {std::min<int64_t>(groups, limits.multiprocessors), kRoleThreads, roomy ? kRoomyBytes : kTightBytes},
         stream,
         {map(problem.x.tensor), map(problem.a.tensor), map(problem.b.tensor), map(problem.y.tensor),
          map(problem.along_y), map(problem.dx), map(problem.dy), problem, static_cast<int>(groups),
          roomy ? kStages : 1, rounds_each_head});
}

}  // namespace fla_verify::gpu::chunked
