// The gradients of gradients.cu, for bf16 and a memory of two tiles by two. A producer loads the next chunk
// while the sweeps of this one run, so they do not wait for memory, and each tile is loaded once.
//
// Ownership
//   Block:    every so-manyth record.
//   Producer: a warpgroup that stores each of a chunk's three parts once the consumers are through with it,
//             and refills it. It also finishes dbeta.
//   Consumer: a warpgroup. It makes half the columns of P and N, and dy of one tile of Y. Each of its warps
//             then sweeps 16 channels of one tile of X. Last, one takes dx through its norm, and the other O.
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
};

struct Contents {
  TokenTile<Bf16> b[kTiles], y[kTiles];  // y becomes dy
  Square u[kTiles], d[kTiles], memory[kTiles][kTiles], dmemory[kTiles][kTiles];
};

struct AddressPart {
  TokenTile<Bf16> x[kTiles], a[kTiles], o[kTiles];  // x becomes dx
};

struct GatePart {
  GateTile tiles[kTiles];  // become dg
};

// The record that a part holds.
struct Label {
  TileCoord place;
  int record;
};

struct PipelinedShared {
  Contents contents;
  AddressPart addresses;
  GatePart gates;
  SweepShared<Bf16>
      sweeps;  // passes between the roles with the addresses, and its gate_parameters with the gates
  Label content_label, address_label, gate_label;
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

template <bool kCorrects>
struct Producer {
  const PipelinedParams& launch;
  PipelinedShared& shared;
  Pipelines& pipelines;

  FLA_DEVICE void run() const {
    if (thread_in_group() < kChunk) shared.sweeps.ones[thread_in_group()] = 1.0F;
    for_each_record(launch, [&](const Record& record) {
      load_contents(record);
      load_addresses(record);
      load_gates(record);
    });
    acquire_contents();
    acquire_addresses();
    acquire_gates();
    finish_stores();
  }

  FLA_DEVICE Contents& acquire_contents() const {
    Contents& part = pipelines.contents.producer_acquire();
    if (pipelines.contents.is_used())
      store_tiles<true>(part.y, launch.problem.dy, launch.maps.dy, shared.content_label.place, kTiles);
    return part;
  }

  FLA_DEVICE void load_contents(const Record& record) const {
    const Problem& p = launch.problem;
    Contents& part = acquire_contents();
    const Loads loads(pipelines.contents.full_barrier());
    loads.copy(part.u, p.forward.tokens + record.index * kTiles, kTiles);
    loads.copy(part.d, p.reverse.tokens + record.index * kTiles, kTiles);
    loads.copy(part.memory[0], p.forward.memories + record.index * kTiles * kTiles, kTiles * kTiles);
    loads.copy(part.dmemory[0], p.reverse.memories + record.index * kTiles * kTiles, kTiles * kTiles);
    if constexpr (kCorrects) loads.copy(&shared.content_beta, &p.solvers[record.index].beta);
    loads.load<true>(part.b, p.b.tensor, launch.maps.b, record.place(0, p.b.group));
    finish_stores();
    if constexpr (kCorrects) loads.load<true>(part.y, p.y.tensor, launch.maps.y, record.place(0, p.y.group));
    if (thread_in_group() == 0) shared.content_label = {record.place(0), static_cast<int>(record.index)};
    pipelines.contents.producer_commit();
  }

  FLA_DEVICE AddressPart& acquire_addresses() const {
    const Problem& p = launch.problem;
    AddressPart& part = pipelines.addresses.producer_acquire();
    if (!pipelines.addresses.is_used()) return part;
    const TileCoord place = shared.address_label.place;
    store_tiles<true>(part.x, p.dx, launch.maps.dx, place, kTiles);
    if (p.along_y.present()) store_tiles<true>(part.o, p.along_y, launch.maps.o, place, kTiles);
    if (const int token = thread_in_group() - kChunk; kCorrects && token >= 0)
      place.in(p.dbeta).store(token, 0,
                              beta_gradient<kTiles>(shared.sweeps, token) * shared.beta_slopes[token]);
    return part;
  }

  // The consumers wait for the next two, so all that can be is fetched before the part is free.
  FLA_DEVICE void load_addresses(const Record& record) const {
    const Problem& p = launch.problem;
    const int token = thread_in_group() - kChunk;
    const float slope = p.beta_rule.is_logit && token >= 0
                            ? p.beta_rule.ceiling * Logistic(record.of(p.beta).load(token)).sigmoid_slope()
                            : 1.0F;
    const TileCoord of_a = record.place(0, p.a.group), of_x = record.place(0, p.x.group);
    AddressPart& part = acquire_addresses();
    const Loads loads(pipelines.addresses.full_barrier());
    loads.load<true>(part.a, p.a.tensor, launch.maps.a, of_a);
    if (token >= 0) shared.beta_slopes[token] = slope;
    finish_stores();
    loads.load<true>(part.x, p.x.tensor, launch.maps.x, of_x);
    if (p.norms != nullptr) loads.copy(&shared.sweeps.norms, p.norms + record.index);
    if constexpr (kCorrects) loads.copy(&shared.sweeps.beta, &p.solvers[record.index].beta);
    if (token == 0) shared.address_label.place = record.place(0);
    pipelines.addresses.producer_commit();
  }

  FLA_DEVICE GatePart& acquire_gates() const {
    GatePart& part = pipelines.gates.producer_acquire();
    TileCoord place = shared.gate_label.place;
#pragma unroll 1
    for (place.tile = 0; pipelines.gates.is_used() && place.tile < kTiles; ++place.tile)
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
    if (thread_in_group() == 0) shared.gate_label = {record.place(0), static_cast<int>(record.index)};
    pipelines.gates.producer_commit();
  }
};

template <bool kCorrects>
FLA_DEVICE void consume_record(const PipelinedParams& launch, PipelinedShared& shared, Pipelines& pipelines,
                               int own) {
  const Problem& p = launch.problem;
  const auto place = [] { return TileCoord{}; };  // only fp16's epilogue asks
  Contents& contents = pipelines.contents.consumer_wait();
  ContentSums<Bf16, kCorrects> sums;
  WeightSums<Bf16, kCorrects, kTiles> weights;
  begin_products();
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    weights.start(contents.b[n], contents.u[n], contents.d[n], n > 0, own);
    sums.start(contents.b[n], contents.u[n], contents.d[n], contents.memory[own][n], contents.dmemory[own][n],
               n > 0);
  }
  commit_products();
#pragma unroll
  for (int n = 0; n < kTiles; ++n) sums.add_carried(contents.memory[own][n], contents.dmemory[own][n]);
  const float dot = content_gradient<kCorrects>(contents.d[own], 1.0F, contents.y[own], shared.content_beta,
                                                Epilogue(contents.y[own], p.dy, place));
  wait_products(weights.p, weights.n, sums.probed, sums.read, sums.written);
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
                     shared.gate_label.place.tokens.length};
  };
  Fragment g, dg;
  gates().read_log2_decays(g, gate_tiles[own]);
  sync_consumers();

  // Where x is still needed for its norm, dx waits in the part of the gates' tile that is not.
  const auto unpulled_dx = [&](int tile) -> auto& { return shared.gates.tiles[tile].front<Bf16>(); };
  sweep_chunk(sums, shared.sweeps, addresses.x[own], addresses.a[own], p, g,
              Epilogue(addresses.o[own], p.along_y, place),
              Epilogue(launch.pulls_x ? unpulled_dx(own) : addresses.x[own], p.dx, place), dg);
  if (launch.pulls_x || launch.pulls_a) {
    sync_consumers();
    const bool of_x = own == 0;
    if (of_x ? launch.pulls_x : launch.pulls_a) {
      pull_through_norm([&](int n) -> auto& { return of_x ? unpulled_dx(n) : addresses.o[n]; },
                        [&](int n) -> auto& { return of_x ? addresses.x[n] : addresses.a[n]; },
                        [&](int n) -> auto& { return of_x ? addresses.x[n] : addresses.o[n]; },
                        of_x ? shared.sweeps.norms.keys : shared.sweeps.norms.queries);
    }
    if (!arrives_narrow(p.gates)) sync_consumers();
  }
  pipelines.addresses.consumer_release();
  gates().pull_back(dg, gate_tiles[own],
                    p.gate_partials + (int64_t{shared.gate_label.record} * p.gates.columns + kChunk * own));
  pipelines.gates.consumer_release();
}

template <bool kCorrects>
__global__ void __launch_bounds__(kRoleThreads, 1)
    pipelined_gradient_kernel(const __grid_constant__ PipelinedParams launch) {
  if (!kHasHopperKernels) return;
  auto& shared = tile_memory<PipelinedShared>();
  Pipelines pipelines(shared);
  run_roles<kTiles, kConsumerRegisters>(
      kTiles, [&] { Producer<kCorrects>{launch, shared, pipelines}.run(); },
      [&](int own) {
        for_each_record(launch, [&](const Record& /*record*/) {
          consume_record<kCorrects>(launch, shared, pipelines, own);
        });
      });
}

}  // namespace

bool find_gradients_pipelined(const Problem& p, Stream stream) {
  const DeviceLimits limits = device_limits();
  const bool pulls_x = p.pulls_through_norms && p.x.normalized,
             pulls_a = p.pulls_through_norms && p.a.normalized;
  const bool needs_all_gates = p.gate_rule.raw() && !arrives_narrow(p.gates);
  if (!p.is_bf16() || p.x_tiles != kTiles || p.y_tiles != kTiles || p.y.normalized || p.b.normalized ||
      (pulls_x && needs_all_gates) || !runs_hopper_kernel(sizeof(PipelinedShared))) {
    return false;
  }
  launch(p.corrects ? pipelined_gradient_kernel<true> : pipelined_gradient_kernel<false>,
         {std::min<int64_t>(p.records(), limits.multiprocessors), kRoleThreads, sizeof(PipelinedShared)},
         stream, {GradientMaps::of(p), p, static_cast<int>(p.records()), pulls_x, pulls_a});
  return true;
}

}  // namespace fla_verify::gpu::chunked
