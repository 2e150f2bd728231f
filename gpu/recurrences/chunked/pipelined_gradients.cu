// The gradients of gradients.cu, for bf16 and a memory of two tiles by two. A producer loads the next chunk's
// traces while the sweeps of this one run, and each tile is loaded once. The consumers can still wait for x,
// a and the gates, whose tiles hold results until the chunk's end. For Oja's rule it gives the reading along
// x in place of O, since M and U are at hand.
//
// Ownership
//   Block:    every so-manyth record.
//   Producer: a warpgroup that stores each of a chunk's three parts once the consumers are through with it,
//             and refills it. It also finishes dbeta.
//   Consumer: a warpgroup. It makes half the columns of P and N, and dy and that reading of one tile of Y.
//             Each of its warps then sweeps 16 channels of one tile of X. Last, one takes dx through its
//             norm, and the other O.
//
// Shared memory: 224 kB. Rounding: that of gradients.cu.
#include <algorithm>

#include "gpu/core/runtime.h"
#include "gpu/recurrences/chunked/chunk_gradients.cuh"
#include "gpu/recurrences/chunked/roles.cuh"
#include "gpu/recurrences/chunked/schedule.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kTiles = kFusedTiles;

struct PipelinedParams {
  GradientMaps maps;
  Problem problem;
  int records;
  bool pulls_x, pulls_a;  // through their norms
  bool has_plain_gates;   // fp32 log decays, whose gradient has contiguous rows

  // Once they are read, so that dg goes straight from registers to the caller's tensor. Only Oja gains.
  template <bool kAlongX>
  FLA_DEVICE bool frees_gates() const {
    return kAlongX && has_plain_gates;
  }
};

struct Contents {
  TokenTile<Bf16> b[kTiles], y[kTiles];  // y becomes dy
  Square u[kTiles], d[kTiles], memory[kTiles][kTiles], dmemory[kTiles][kTiles];

  // A consumer leaves the reading along x in place of a tile that the other does not read.
  FLA_DEVICE TokenTile<Bf16>& along_x(int own) { return reinterpret_cast<TokenTile<Bf16>&>(dmemory[own][0]); }
};

struct AddressPart {
  TokenTile<Bf16> x[kTiles], a[kTiles];  // x becomes dx
};

struct GatePart {
  GateTile tiles[kTiles];  // become dg
};

struct PipelinedShared {
  Contents contents;
  AddressPart addresses;
  union {
    TokenTile<Bf16> o[kTiles];  // passes between the roles with the addresses
    Square decayed[kTiles];     // Z, with the contents
  };
  GatePart gates;
  SweepShared<Bf16>
      sweeps;  // passes between the roles with the addresses, and its gate_parameters with the gates
  // Of the chunk that each part holds. Aligned, or the load of one is widened over its neighbour.
  alignas(16) TileCoord content_place;
  alignas(16) TileCoord address_place;
  alignas(16) TileCoord gate_place;
  int gate_record;
  alignas(16) float content_beta[kChunk];
  float beta_slopes[kChunk];  // each thread of the producer has its own
  PipelineBarriers barriers[3];
};

struct Pipelines {
  Pipeline<Contents> contents;
  Pipeline<AddressPart> addresses;
  Pipeline<GatePart> gates;

  explicit FLA_DEVICE Pipelines(PipelinedShared& shared)
      : contents(shared.barriers[0], &shared.contents, 1, kTiles),
        addresses(shared.barriers[1], &shared.addresses, 1, kTiles),
        gates(shared.barriers[2], &shared.gates, 1, kTiles) {}
};

template <class Visit>
FLA_DEVICE void for_each_record(const PipelinedParams& launch, Visit visit) {
#pragma unroll 1
  for (int64_t number = block_index(); number < launch.records; number += gridDim.x) {
    const Record record(launch.problem, static_cast<int>(number));
    if (!launch.problem.sequences.packed() || !record.idle()) visit(record);
  }
}

template <bool kCorrects, bool kAlongX>
struct Producer {
  const PipelinedParams& launch;
  PipelinedShared& shared;
  Pipelines& pipelines;

  FLA_DEVICE void run() const {
    if (thread_in_group() < kChunk) shared.sweeps.ones[thread_in_group()] = 1.0F;
    for_each_record(launch, [&](const Record& record) {
      load_contents(record);
      // In the order in which they become free. With a copy of the code for each order, Oja's is 5% slower.
      [[maybe_unused]] constexpr int kUnroll = kAlongX ? 1 : 2;
#pragma unroll kUnroll
      for (int turn = 0; turn < 2; ++turn)
        (turn == 0) == launch.frees_gates<kAlongX>() ? load_gates(record) : load_addresses(record);
    });
    acquire_contents();
    acquire_addresses();
    acquire_gates();
    finish_stores();
  }

  FLA_DEVICE Contents& acquire_contents() const {
    Contents& part = pipelines.contents.producer_acquire();
    if (!pipelines.contents.is_used()) return part;
    TileCoord place = shared.content_place;
    store_tiles<true>(part.y, launch.problem.dy, launch.maps.dy, place, kTiles);
#pragma unroll 1
    for (; kAlongX && place.tile < kTiles; ++place.tile)
      store_tiles<true>(&part.along_x(place.tile), launch.problem.along_x, launch.maps.o, place);
    return part;
  }

  FLA_DEVICE void load_contents(const Record& record) const {
    const Problem& p = launch.problem;
    Contents& part = acquire_contents();
    const Loads loads(pipelines.contents.full_barrier());
    loads.copy(part.u, p.forward.tokens + record.index * kTiles, kTiles);
    loads.copy(part.d, p.reverse.tokens + record.index * kTiles, kTiles);
    loads.copy(part.memory[0], p.forward.memories + record.index * kTiles * kTiles, kTiles * kTiles);
    const auto load_dmemory = [&] {
      loads.copy(part.dmemory[0], p.reverse.memories + record.index * kTiles * kTiles, kTiles * kTiles);
    };
    kAlongX ? loads.copy(shared.decayed, p.decayed + record.index * kTiles, kTiles) : load_dmemory();
    if constexpr (kCorrects) loads.copy(&shared.content_beta, &p.solvers[record.index].beta);
    loads.load<true>(part.b, p.b.tensor, launch.maps.b, record.place(0, p.b.group));
    finish_stores();
    if (kAlongX) load_dmemory();
    if constexpr (kCorrects) loads.load<true>(part.y, p.y.tensor, launch.maps.y, record.place(0, p.y.group));
    if (thread_in_group() == 0) shared.content_place = record.place(0);
    pipelines.contents.producer_commit();
  }

  FLA_DEVICE AddressPart& acquire_addresses() const {
    const Problem& p = launch.problem;
    AddressPart& part = pipelines.addresses.producer_acquire();
    if (!pipelines.addresses.is_used()) return part;
    const TileCoord place = shared.address_place;
    store_tiles<true>(part.x, p.dx, launch.maps.dx, place, kTiles);
    if (!kAlongX && p.along_y.present()) store_tiles<true>(shared.o, p.along_y, launch.maps.o, place, kTiles);
    if (const int token = thread_in_group() - kChunk; kCorrects && token >= 0)
      place.in(p.dbeta).store(token, 0,
                              beta_gradient<kTiles>(shared.sweeps, token) * shared.beta_slopes[token]);
    return part;
  }

  // The consumers can wait for the next two, so all that can be is fetched before the part is free.
  FLA_DEVICE void load_addresses(const Record& record) const {
    const Problem& p = launch.problem;
    const int token = thread_in_group() - kChunk;
    const float slope =
        beta_slope(p.beta_rule, p.beta_rule.is_logit && token >= 0 ? record.of(p.beta).load(token) : 0.0F);
    const TileCoord of_a = record.place(0, p.a.group), of_x = record.place(0, p.x.group);
    AddressPart& part = acquire_addresses();
    const Loads loads(pipelines.addresses.full_barrier());
    loads.load<true>(part.a, p.a.tensor, launch.maps.a, of_a);
    if (token >= 0) shared.beta_slopes[token] = slope;
    finish_stores();
    loads.load<true>(part.x, p.x.tensor, launch.maps.x, of_x);
    if (p.norms != nullptr) loads.copy(&shared.sweeps.norms, p.norms + record.index);
    if constexpr (kCorrects) loads.copy(&shared.sweeps.beta, &p.solvers[record.index].beta);
    if (token == 0) shared.address_place = record.place(0);
    pipelines.addresses.producer_commit();
  }

  FLA_DEVICE GatePart& acquire_gates() const {
    GatePart& part = pipelines.gates.producer_acquire();
    if (launch.frees_gates<kAlongX>() || !pipelines.gates.is_used()) return part;
#pragma unroll 1
    for (TileCoord place = shared.gate_place; place.tile < kTiles; ++place.tile)
      store_gate_gradient(part.tiles[place.tile], launch.problem, launch.maps.dgates, place);
    return part;
  }

  FLA_DEVICE void load_gates(const Record& record) const {
    const Problem& p = launch.problem;
    const ChannelGates::Load parameters(p.gate_rule, record.head);
    GatePart& part = acquire_gates();
    finish_stores();
#pragma unroll 1
    for (int tile = 0; tile < kTiles; ++tile)
      Loads(pipelines.gates.full_barrier())
          .load<true>(part.tiles[tile], p.gates, launch.maps.gates, record.place(tile));
    parameters.put(shared.sweeps.gate_parameters);
    if (thread_in_group() == 0) {
      shared.gate_place = record.place(0);
      shared.gate_record = static_cast<int>(record.index);
    }
    pipelines.gates.producer_commit();
  }
};

// scale (Z M^T + W U) for one tile of Y. The warp's rows of W come straight from global memory.
class ReadingAlongX {
 public:
  FLA_DEVICE void fetch(const Triangle& weights) {
    const int row = own_block_row();
#pragma unroll
    for (int j = 0; j < kSide; ++j)
      weights_[j] = j <= row ? weights.at(row, j).get<Bf16>() : OperandA<Bf16>{};
  }

  FLA_DEVICE void start(const Square& decayed, const Square& memory, bool add) {
    start_product<Bf16, Over::kRows, Over::kColumns>(sums_, decayed, memory, add);
  }

  FLA_DEVICE void finish(Contents& contents, float scale, int own) {
    wait_products(sums_);
    run_products([&] { start_product<Over::kColumns>(sums_, weights_, contents.u[own], true); }, sums_,
                 weights_);
    sync_consumer(own);
#pragma unroll
    for (int k = 0; k < kSide; ++k)
      put_block(contents.along_x(own), own_block_row(), k, to_a<Bf16>(sums_[k] * scale));
  }

 private:
  OperandFragment<Bf16> weights_;
  Fragment sums_;
};

struct NoEpilogue {
  template <bool kTransposed>
  FLA_DEVICE void put(int /*row*/, int /*column*/, const Accumulator& /*block*/) const {}
};

// From the warp's 16 channels, as [channel, token], to the same of an fp32 tensor.
FLA_DEVICE void store_channels(const GlobalMatrix& target, const Fragment& values) {
  const int channel = 16 * own_block_row() + Accumulator::row(0), token = Accumulator::column(0);
  float* pair = reinterpret_cast<float*>(in_global_memory(target.data)) + target.offset(token, channel);
  const int live[] = {channel < target.columns ? target.rows - token : 0,
                      channel + 8 < target.columns ? target.rows - token : 0};
#pragma unroll
  for (int first = 0; first < kChunk; first += 8, pair += 8 * target.row_stride) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (first + e % 2 < live[e / 2])
        pair[e % 2 * target.row_stride + e / 2 * 8] = values[first / 16].x[first % 16 / 2 + e];
    }
  }
}

template <bool kCorrects, bool kAlongX>
FLA_DEVICE void consume_record(const PipelinedParams& launch, PipelinedShared& shared, Pipelines& pipelines,
                               int64_t record, int own) {
  const Problem& p = launch.problem;
  const auto place = [] { return TileCoord{}; };  // only fp16's epilogue asks
  ReadingAlongX along_x;
  if constexpr (kAlongX) along_x.fetch(p.x_weights[record]);
  Contents& contents = pipelines.contents.consumer_wait();
  ContentSums<Bf16, kCorrects> sums;
  WeightSums<Bf16, kCorrects, kTiles> weights;
  begin_products();
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    weights.start(contents.b[n], contents.u[n], contents.d[n], n > 0, own);
    sums.start(contents.b[n], contents.u[n], contents.d[n], contents.memory[own][n], contents.dmemory[own][n],
               n > 0);
    if constexpr (kAlongX) along_x.start(shared.decayed[n], contents.memory[n][own], n > 0);
  }
  commit_products();
#pragma unroll
  for (int n = 0; n < kTiles; ++n) sums.add_carried(contents.memory[own][n], contents.dmemory[own][n]);
  const float dot = content_gradient<kCorrects>(contents.d[own], 1.0F, contents.y[own], shared.content_beta,
                                                Epilogue(contents.y[own], p.dy, place));
  wait_products(weights.p, weights.n, sums.probed, sums.read, sums.written);
  if constexpr (kAlongX) along_x.finish(contents, p.scale, own);
  publish_tiles();  // or the release could overtake the loads for `carried`
  pipelines.contents.consumer_release();

  AddressPart& addresses = pipelines.addresses.consumer_wait<false>();
  weights.store(shared.sweeps, p.scale, own);
  if constexpr (kCorrects) {
    shared.sweeps.clear_dbeta();
    shared.sweeps.add_to_dbeta(dot);
  }
  auto& [gate_tiles] = pipelines.gates.consumer_wait<false>();
  const auto gates = [&] {
    return TileGates{p.gates, p.gate_rule, shared.sweeps.gate_parameters, own,
                     shared.gate_place.tokens.length};
  };
  Fragment g, dg;
  gates().read_log2_decays(g, gate_tiles[own]);
  if (launch.frees_gates<kAlongX>()) {
    publish_tiles();  // or the release could overtake those loads
    pipelines.gates.consumer_release();
  }
  sync_consumers();

  // Where x is still needed for its norm, dx waits in the part of the gates' tile that is not.
  const auto unpulled_dx = [&](int tile) -> auto& { return shared.gates.tiles[tile].front<Bf16>(); };
  const auto along_y = [&] {
    if constexpr (kAlongX) return NoEpilogue{};
    if constexpr (!kAlongX) return Epilogue(shared.o[own], p.along_y, place);
  };
  sweep_chunk(sums, shared.sweeps, addresses.x[own], addresses.a[own], p, g, along_y(),
              Epilogue(launch.pulls_x ? unpulled_dx(own) : addresses.x[own], p.dx, place), dg);
  if (!kAlongX && (launch.pulls_x || launch.pulls_a)) {
    sync_consumers();
    const bool of_x = own == 0;
    if (of_x ? launch.pulls_x : launch.pulls_a) {
      pull_through_norm([&](int n) -> auto& { return of_x ? unpulled_dx(n) : shared.o[n]; },
                        [&](int n) -> auto& { return of_x ? addresses.x[n] : addresses.a[n]; },
                        [&](int n) -> auto& { return of_x ? addresses.x[n] : shared.o[n]; },
                        of_x ? shared.sweeps.norms.keys : shared.sweeps.norms.queries);
    }
    if (!arrives_narrow(p.gates)) sync_consumers();
  }
  if (launch.frees_gates<kAlongX>()) {
    const TileCoord own_place{shared.address_place.tokens, shared.address_place.head, own};
    const GlobalMatrix dgates = own_place.in(p.dgates);
    publish_tiles();
    pipelines.addresses.consumer_release();
    store_channels(dgates, dg);
    return;
  }
  pipelines.addresses.consumer_release();
  gates().pull_back(dg, gate_tiles[own],
                    p.gate_partials + (int64_t{shared.gate_record} * p.gates.columns + kChunk * own));
  pipelines.gates.consumer_release();
}

template <bool kCorrects, bool kAlongX>
__global__ void __launch_bounds__(kRoleThreads, 1)
    pipelined_gradient_kernel(const __grid_constant__ PipelinedParams launch) {
  if (!kHasHopperKernels) return;
  auto& shared = tile_memory<PipelinedShared>();
  Pipelines pipelines(shared);
  run_roles<kTiles, kConsumerRegisters>(
      kTiles, [&] { Producer<kCorrects, kAlongX>{launch, shared, pipelines}.run(); },
      [&](int own) {
        for_each_record(launch, [&](const Record& record) {
          consume_record<kCorrects, kAlongX>(launch, shared, pipelines, record.index, own);
        });
      });
}

}  // namespace

bool find_gradients_pipelined(const Problem& p, Stream stream) {
  const DeviceLimits limits = device_limits();
  const bool pulls_x = p.pulls_through_norms && p.x.normalized,
             pulls_a = p.pulls_through_norms && p.a.normalized;
  const bool needs_all_gates = p.gate_rule.raw() && !arrives_narrow(p.gates);
  if (!p.is_bf16() || !can_fuse(p) || p.y.normalized || p.b.normalized || (pulls_x && needs_all_gates) ||
      !runs_hopper_kernel(sizeof(PipelinedShared))) {
    return false;
  }
  const bool has_plain_gates =
      !p.gate_rule.raw() && p.dgates.dtype == DType::kFp32 && p.dgates.strides[3] == 1;
  launch(p.along_x.present() ? pipelined_gradient_kernel<true, true>
         : p.corrects        ? pipelined_gradient_kernel<true, false>
                             : pipelined_gradient_kernel<false, false>,
         {std::min<int64_t>(p.records(), limits.multiprocessors), kRoleThreads, sizeof(PipelinedShared)},
         stream, {GradientMaps::of(p), p, static_cast<int>(p.records()), pulls_x, pulls_a, has_plain_gates});
  return true;
}

}  // namespace fla_verify::gpu::chunked
