// The reverse scan and the gradients of head_gradients.cuh in one kernel, for a memory of two tiles by two.
// dM and D then pass through shared memory, and never reach the workspace.
//
// Ownership
//   Block:    one segment of one (sequence, head). Of two heads that share X and A, the first stores its dx
//             and O, and the second follows it and adds its own while they are in the L2 cache.
//   Producer: a warpgroup that refills each of a chunk's three parts once the consumers are through with it.
//             It stores the results, and makes dg and dbeta of the consumers' sums.
//   Consumer: a warpgroup. In each chunk it takes the scan's step for 64 rows of dM, and then finds the
//             gradients for 64 channels of X and of Y.
//
// Shared memory: 215 kB. Rounding: that of the two kernels apart, and each head's dx and O.
#include "gpu/recurrences/chunked/fused_token_gradients.cuh"

#include "gpu/device/progress.cuh"
#include "gpu/recurrences/chunked/adding_stores.cuh"
#include "gpu/recurrences/chunked/head_gradients.cuh"
#include "gpu/recurrences/chunked/reverse_step.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kTiles = kFusedTiles;
using Tile = TokenTile<Bf16>;

struct FusedParams {
  TensorMap y, o, dx, dy;
  ScanParams scan;
  int* progress;  // the steps that each block has stored, and then the next ticket
};

// It is in use throughout a step, so there are two.
struct alignas(kTileAlignment) AddressPart {
  Tile x[kTiles], a[kTiles];  // become dx and O
  TokenGates gates;
  TokenSlopes slopes;
  Norms norms;
  TokenSums sums;
};

struct alignas(kTileAlignment) ProbePart {
  Tile b[kTiles];
  Solver solver;
  Triangle weights;
  TokenFactors factors;
};

struct ContentPart {
  Tile y[kTiles];                              // becomes dy
  Square u[kTiles], memories[kTiles][kTiles];  // as in a Trace
};

struct ReverseTrace {
  Square d[kTiles], memories[kTiles][kTiles];
};

struct FusedShared {
  AddressPart addresses[2];
  ProbePart probes;
  ContentPart contents;
  union {
    ReverseTrace trace;
    PairWeights weights;
  };
  PipelineBarriers barriers[3];
  // No registers are left for these.
  ScanShare<true> share;
  int ticket;
};

struct Pipelines {
  Pipeline<AddressPart> addresses;
  Pipeline<ProbePart> probes;
  Pipeline<ContentPart> contents;

  explicit FLA_DEVICE Pipelines(FusedShared& shared)
      : addresses(shared.barriers[0], shared.addresses, 2, kTiles),
        probes(shared.barriers[1], &shared.probes, 1, kTiles),
        contents(shared.barriers[2], &shared.contents, 1, kTiles) {}

  FLA_DEVICE void seek(int step) {
    addresses.seek(step);
    probes.seek(step);
    contents.seek(step);
  }
};

struct Producer {
  const FusedParams& launch;
  const Problem& p;
  const ScanShare<true>& share;
  Pipelines& pipelines;
  int block;

  // In the order in which the parts become free.
  FLA_DEVICE void run() const {
#pragma unroll 1
    for (int step = -1; step <= share.steps; ++step) {
      if (step >= 0) {
        refill_probes(step);
        refill_contents(step);
      }
      refill_addresses(step + 1);
    }
  }

  FLA_DEVICE TileCoord of_head(int step) const { return {share.tokens_at(step), share.head, 0}; }
  FLA_DEVICE TileCoord of_group(int step) const {
    return {share.tokens_at(step), share.head >> (p.x.group - 1), 0};
  }

  FLA_DEVICE void refill_probes(int step) const {
    if (step == share.steps) return;
    ProbePart& part = pipelines.probes.producer_acquire();
    const Loads loads(pipelines.probes.full_barrier());
    const int64_t record = share.record_at(p, step);
    if (p.corrects) loads.copy(&part.solver, p.solvers + record);
    loads.copy(&part.weights, p.x_weights + record);
    loads.copy(&part.factors, p.token_factors + record);
    loads.load(part.b, p.b.tensor, launch.scan.maps.rows, of_head(step));
    pipelines.probes.producer_commit();
  }

  FLA_DEVICE void refill_contents(int step) const {
    ContentPart& part = pipelines.contents.producer_acquire();
    if (step > 0) store_tiles(part.y, p.dy, launch.dy, of_head(step - 1), kTiles);
    const Loads loads(pipelines.contents.full_barrier());
    if (step < share.steps) {
      const int64_t record = share.record_at(p, step);
      loads.copy(part.u, p.forward.tokens + record * kTiles, kTiles);
      loads.copy(part.memories[0], p.forward.memories + record * kTiles * kTiles, kTiles * kTiles);
    }
    finish_stores();
    if (step == share.steps) return;
    if (p.corrects) loads.load(part.y, p.y.tensor, launch.y, of_head(step));
    pipelines.contents.producer_commit();
  }

  FLA_DEVICE void refill_addresses(int step) const {
    AddressPart& part = pipelines.addresses.producer_acquire();
    const int done = step - 2;
    if (done >= 0) store_results(part, done);
    if (step < share.steps) {
      const Loads loads(pipelines.addresses.full_barrier());
      const int64_t record = share.record_at(p, step);
      loads.copy(&part.gates, p.token_gates + record);
      loads.copy(&part.slopes, p.token_slopes + record);
      if (p.norms != nullptr) loads.copy(&part.norms, p.norms + record);
      loads.load(part.x, p.x.tensor, launch.scan.maps.x, of_group(step));
      loads.load(part.a, p.a.tensor, launch.scan.maps.a, of_group(step));
      pipelines.addresses.producer_commit();
    } else {
      pipelines.addresses.producer_skip();
    }
    if (done < 0 || p.x.group == 1 || adds()) return;
    complete_stores();
    sync_producer();
    if (thread_in_group() == 0) report_progress(launch.progress + block, done + 1);
  }

  FLA_DEVICE bool adds() const { return (share.head & (p.x.group - 1)) != 0; }

  FLA_DEVICE void store_results(const AddressPart& part, int step) const {
    if (adds()) {
      if (thread_in_group() == 0) await_progress(launch.progress + block - 1, step + 1);
      sync_producer();
      add_tiles(part.x, p.dx, launch.dx, of_group(step), kTiles);
      add_tiles(part.a, p.along_y, launch.o, of_group(step), kTiles);
    } else {
      store_tiles(part.x, p.dx, launch.dx, of_group(step), kTiles);
      store_tiles(part.a, p.along_y, launch.o, of_group(step), kTiles);
    }
#pragma unroll 1
    for (int i = thread_in_group(); i < (TokenSlopes::kBeta + 1) * kChunk; i += kWarpgroupSize) {
      const int input = i / kChunk;
      if (input != TokenSlopes::kLogRate || p.gate_rule.raw())
        write_token_gradient(p, part.sums, {of_head(step), true, share.record_at(p, step)}, input,
                             part.slopes.of[input][i % kChunk]);
    }
    finish_stores();
  }
};

// Where a consumer leaves its rows of dM and D.
struct OwnTrace {
  ReverseTrace& trace;
  int y_tile;

  FLA_DEVICE void put_tokens(const OperandFragment<Bf16>& fragment, const TraceScaling& /*ones*/) const {
    put_rows(trace.d[y_tile], fragment);
  }
  FLA_DEVICE void put_memory(int tile, const OperandFragment<Bf16>& fragment) const {
    put_rows(trace.memories[tile][y_tile], fragment);
  }
};

template <bool kCorrects>
FLA_DEVICE void find_chunk_gradients(Pipelines& pipelines, FusedShared& shared, AddressPart& addresses,
                                     const Problem& p, int consumer, int step) {
  ContentPart& contents = pipelines.contents.consumer_wait();  // its fence also publishes the trace
  const auto tiles = [&](const FusedShared& all, int n) {
    return ContentTiles<Bf16>{all.probes.b[n], all.contents.u[n], all.trace.d[n],
                              all.contents.memories[consumer][n], all.trace.memories[consumer][n]};
  };
  HeadGradients<Bf16, kCorrects> head(p, consumer);
  begin_products();
#pragma unroll
  for (int n = 0; n < kTiles; ++n) head.start_o_and_p(tiles(afresh<0>(shared, step), n), n > 0);
  commit_products();
  sync_consumers();
  begin_products();
#pragma unroll
  for (int n = 0; n < kTiles; ++n) head.start_n_and_e(tiles(afresh<1>(shared, step), n), n > 0);
  commit_products();
  head.wait_all_but_r();
  pipelines.probes.consumer_release();
  head.weigh_pairs(addresses.gates, addresses.norms, {}, {});
  begin_products();
#pragma unroll
  for (int n = 0; n < kTiles; ++n) head.start_r(tiles(afresh<2>(shared, step), n), n > 0);
  commit_products();
#pragma unroll
  for (int n = 0; n < kTiles; ++n) head.add_carried(tiles(shared, n));
  head.make_dy(contents.y[consumer], shared.trace.d[consumer], addresses.gates, 1.0F);
  head.wait_r();
  sync_consumers();  // the weights replace the trace
  pipelines.contents.consumer_release();
  head.put_weights(shared.weights, addresses.gates);
  head.weigh_sums(addresses.gates, addresses.norms, {}, {});

  Tile &x = addresses.x[consumer], &a = addresses.a[consumer];
  head.dot_written(x);
  publish_tiles();
  head.finish(afresh<3>(shared.weights, step), x, a, addresses.sums, true);
  head.apply_norms(x, a, addresses.sums, addresses.norms);
  sync_warp();
#pragma unroll
  for (int c = 0; c < kSide; ++c) {
    put_block(a, warp_in_group(), c, to_a<Bf16>(head.o[c]));
    put_block(x, warp_in_group(), c, to_a<Bf16>(head.dx[c]));
  }
}

template <bool kCorrects>
__global__ void __launch_bounds__(kRoleThreads, 1)
    fused_token_gradient_kernel(const __grid_constant__ FusedParams launch) {
  await_earlier_kernels();
  const Problem& p = launch.scan.problem;
  if (!kHasHopperKernels || !p.fusion.on()) return;
  auto& shared = tile_memory<FusedShared>();
  const ScanShare<true>& share = shared.share;
  if (thread_index() == 0) {
    shared.ticket = take_ticket(launch.progress + gridDim.x);
    shared.share = ScanShare<true>(launch.scan, shared.ticket);
  }
  sync_block();
  if (share.idle) return;
  if (p.norms == nullptr) {
    for (AddressPart& part : shared.addresses) fill_with_ones(part.norms);
  }
  Pipelines pipelines(shared);
  const auto consume = [&](int consumer) {
    carry_rows<TokenStageView>(
        share, launch.scan, consumer, [&](Memory<TokenStageView>& memory, float /*scale*/) {
#pragma unroll 1
          for (int step = 0; step < share.steps; ++step) {
            pipelines.seek(step);
            AddressPart& addresses = pipelines.addresses.consumer_wait<false>();
            pipelines.probes.consumer_wait();
            const ProbePart& probes = afresh<4>(shared.probes, step);
            ReverseCase<kCorrects>::run(
                memory,
                TokenStageView{addresses.x, addresses.a, probes.solver, probes.weights, probes.factors},
                probes.b[consumer], OwnTrace{shared.trace, consumer}, {p.scale, 1.0F});
            find_chunk_gradients<kCorrects>(pipelines, shared, addresses, p, consumer, step);
            pipelines.addresses.consumer_release();
          }
        });
  };
  run_roles<kTiles, kConsumerRegisters>(
      kTiles, [&] { Producer{launch, p, share, pipelines, shared.ticket}.run(); }, consume);
}

struct Counters {
  int* first;
  int64_t count;
};

__global__ void __launch_bounds__(kChunkThreads) clear_kernel(const __grid_constant__ Counters counters) {
  await_earlier_kernels();
  const int64_t i = int64_t{block_index()} * kChunkThreads + thread_index();
  if (i < counters.count) counters.first[i] = 0;
}

bool has_whole_vectors(const GlobalTensor& tensor) { return tensor.vectorized && tensor.columns % 8 == 0; }

}  // namespace

// A block's start and end are not hidden, so sequences of one chunk lose.
FusionRule reverse_fusion_rule(const Problem& p) {
  const bool can_add = has_whole_vectors(p.dx) && has_whole_vectors(p.along_y);
  if (!can_fuse_reverse(p) || (p.x.group > 1 && !can_add) || mean_length(p.sequences) <= kChunk) return {};
  return {.fewest_blocks = percent_of_gpu(72), .may_cut = true, .shared_bytes = sizeof(FusedShared)};
}

void scan_and_find_gradients(const Problem& p, int* progress, Stream stream) {
  const int64_t counters = progress_counters(p);
  launch(clear_kernel, early({ceil_div(counters, kChunkThreads), kChunkThreads}), stream,
         {progress, counters});
  const auto map = [&](const GlobalTensor& tensor) { return map_tensor(tensor, p.sequences); };
  launch(p.corrects ? fused_token_gradient_kernel<true> : fused_token_gradient_kernel<false>,
         early({p.scan_blocks(), kRoleThreads, sizeof(FusedShared)}), stream,
         {map(p.y.tensor), map(p.along_y), map(p.dx), map(p.dy),
          fused_scan_params(p, ScanMaps::of<TokenStageView, true>(p)), progress});
}

}  // namespace fla_verify::gpu::chunked
