// The gradients of x, y, g and beta in one chunk, and the reading along y, from the traces of both scans. In
// the notation of problem.cuh and readout.cuh, with M the memory before the chunk, dM the cotangent after it
// and N = strict_lower(D U^T):
//
//   O    = scale read(B)                                       the reading along y
//   R    = read(D) over j < i                                  x as it reads the memory
//   E_j  = (U dM)_j exp(G_last - G_j) + sum_{i >= j} (P_ij A_i - N_ij beta_i X_i) exp(G_i - G_j)
//
//   dy   = beta D            dbeta_i = D_i . Y_i - X_i . R_i            dx = E - beta R
//
// A O - beta X R sums the loss's terms by their later token, and X E by their earlier one, and dg follows
// from the two. A linear rule has R = N = 0 and beta = 1.
//
// Ownership
//   Block: one chunk of one head, 64 channels of X at a time, and for each 64 channels of Y at a time.
//   Warp:  16 of those channels of X, over all tokens: up the chunk for O and R, then down it for E. It takes
//          the sweeps of anchored_sweeps.cuh if its gates allow them, and else those of level_sweeps.cuh.
//          With the first tile it also makes one row of blocks of P and N, and 16 tokens of dy.
//
// Shared memory: 96 kB, for two blocks on a multiprocessor. A third would make the registers spill.
//
// Rounding to 16 bits: P and N, which share a scale factor; the sweeps' operands; and the results (but see
// epilogue.cuh).
#include "gpu/core/runtime.h"
#include "gpu/recurrences/chunked/chunk_gradients.cuh"

namespace fla_verify::gpu::chunked {
namespace {

struct MappedTensor {
  TensorMap map;
  GlobalTensor tensor;
};

struct GradientParams : GradientMaps {
  Problem problem;
  MappedTensor pulled[2][2];  // dk and k, then dq and q; absent unless this kernel takes them through a norm
  bool pulls_addresses;       // whether those are of x and a, and of kPulledTiles tiles
};

template <class T>
struct ContentTiles {
  Square u, d, memory, dmemory;
  TokenTile<T> b;  // may later hold dx
  TokenTile<T> y;  // becomes dy, and later holds O
};

template <class T>
struct AddressTiles {
  TokenTile<T> x, a;  // x may become dx
  GateTile gates;     // becomes dg
};

template <class T>
struct GradientShared {
  ContentTiles<T> contents;
  AddressTiles<T> addresses;
  SweepShared<T> sweeps;
  uint64_t contents_loaded, addresses_loaded;
};
static_assert(sizeof(GradientShared<Bf16>) <= kLeastSharedBytes);

template <class T>
FLA_DEVICE void fetch_contents(const Loads& loads, ContentTiles<T>& tiles, const GradientParams& launch,
                               const Record& record, int tile, int y_tile) {
  const Problem& p = launch.problem;
  const int64_t tokens = record.index * p.y_tiles + y_tile;
  const int64_t memory = (record.index * p.x_tiles + tile) * p.y_tiles + y_tile;
  loads.copy(&tiles.u, p.forward.tokens + tokens);
  if (p.corrects || tile == 0) loads.copy(&tiles.d, p.reverse.tokens + tokens);
  loads.copy(&tiles.memory, p.forward.memories + memory);
  loads.copy(&tiles.dmemory, p.reverse.memories + memory);
  loads.load<true>(tiles.b, p.b.tensor, launch.b, record.place(y_tile, p.b.group));
}

template <class T>
FLA_DEVICE void normalize_tiles(TokenTile<T>& keys, TokenTile<T>& queries, const Norms& norms,
                                bool has_keys) {
#pragma unroll 1
  for (int n = has_keys ? 0 : 1; n < 2; ++n)
    normalize_tile(n == 0 ? keys : queries, n == 0 ? norms.keys : norms.queries);
}

// Each turn sums one tile of Y and fetches the next, which after the last belongs to the next tile of X.
// The very first turn only fetches. After the next barrier the tile of y is free.
template <class T, bool kCorrects>
FLA_DEVICE void sum_over_contents(ContentSums<T, kCorrects>& sums, GradientShared<T>& shared, OwnLoads& loads,
                                  const GradientParams& launch, const Record& record, int tile) {
  const Problem& p = launch.problem;
  ContentTiles<T>& tiles = shared.contents;
  WeightSums<T, kCorrects, 1> weights;
#pragma unroll 1
  for (int y_tile = tile == 0 ? -1 : 0; y_tile < p.y_tiles; ++y_tile) {
    const bool last = y_tile + 1 == p.y_tiles;
    if (y_tile >= 0) {
      loads.finish();
      if (p.y.normalized || p.b.normalized) {
        normalize_tiles(tiles.y, tiles.b, shared.sweeps.norms, kCorrects && tile == 0);
        sync_block();
      }
      publish_tiles();
      begin_products(sums.probed, sums.read, sums.written);
      sums.start(tiles.b, tiles.u, tiles.d, tiles.memory, tiles.dmemory, true);
      commit_products();
      sums.add_carried(tiles.memory, tiles.dmemory);
      wait_products(sums.probed, sums.read, sums.written);
      if (tile == 0) {
        run_products([&] { weights.start(tiles.b, tiles.u, tiles.d, true); }, weights.p, weights.n);
        const float dot = content_gradient<kCorrects>(
            tiles.d, shared.sweeps.scale_factor(shared.sweeps.reverse.tokens), tiles.y, shared.sweeps.beta,
            Epilogue(tiles.y, p.dy, [&] { return record.place(y_tile); }));
        if constexpr (kCorrects) shared.sweeps.add_to_dbeta(dot);
      }
      sync_block();
      if (tile == 0) store_results<true>(&tiles.y, p.dy, launch.dy, record.place(y_tile));
    }
    if (!last || tile + 1 < p.x_tiles)
      fetch_contents(loads, tiles, launch, record, last ? tile + 1 : tile, last ? 0 : y_tile + 1);
    if (tile > 0) continue;
    if (last) weights.store(shared.sweeps, p.scale);
    wait_stores();
    if (kCorrects && !last) {
      sync_block();
      loads.load<true>(tiles.y, p.y.tensor, launch.y, record.place(y_tile + 1, p.y.group));
    }
  }
}

// Leaves O in the tile of y, dx in `dx_tile`, and the given gates' gradient in their place.
template <class T, bool kCorrects>
FLA_DEVICE void address_gradients(ContentSums<T, kCorrects>& sums, GradientShared<T>& shared,
                                  TokenTile<T>& dx_tile, const Problem& p, const Record& record, int tile) {
  const auto place = [&] { return record.place(tile); };
  const TileGates gates = record.gates(p, shared.sweeps.gate_parameters, tile);
  Fragment g, dg;
  gates.read_log2_decays(g, shared.addresses.gates);
  sweep_chunk(sums, shared.sweeps, shared.addresses.x, shared.addresses.a, p, g,
              Epilogue(shared.contents.y, p.along_y, place), Epilogue(dx_tile, p.dx, place), dg);
  gates.pull_back(dg, shared.addresses.gates,
                  p.gate_partials + (record.index * p.gates.columns + kChunk * tile));
}

// A norm needs all of a token's channels. So the last tile of dk and dq stays where the sweeps leave it,
// beside that of k and q, and the first is loaded again, from the L2 cache, while they run.
template <class T>
class NormGradients {
 public:
  FLA_DEVICE NormGradients(GradientShared<T>& shared, OwnLoads& loads, const GradientParams& launch,
                           const Record& record)
      : shared_(shared), loads_(loads), launch_(launch), record_(record) {}

  // Whether the results of this tile of X stay. Oja's k and q are not among them.
  FLA_DEVICE bool keeps(int tile) const {
    return !kNeedsScaling<T> && launch_.pulls_addresses && tile == kPulledTiles - 1;
  }

  // Once the tile's gradients have been stored, and its place is free.
  FLA_DEVICE void fetch(int tile) const {
    complete_stores();
    sync_block();
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const auto& [map, tensor] = launch_.pulled[i / 2][i % 2];
      if (tensor.present()) loads_.load<true>(tiles()[tile][i % 2][i / 2], tensor, map, record_.place(tile));
    }
  }

  FLA_DEVICE void pull() const {
#pragma unroll 1
    for (int tile = 0; tile < kPulledTiles && !launch_.pulls_addresses; ++tile) fetch(tile);
    loads_.finish();
#pragma unroll 1
    for (int n = 0; n < 2; ++n) {
      const auto& [map, tensor] = launch_.pulled[n][0];
      if (!tensor.present()) continue;
      const auto gradient = [&](int tile) -> auto& { return tiles()[tile][0][n]; };
      pull_through_norm(
          gradient, [&](int tile) -> auto& { return tiles()[tile][1][n]; }, gradient,
          n == 0 ? shared_.sweeps.norms.keys : shared_.sweeps.norms.queries);
      sync_block();
#pragma unroll 1
      for (int tile = 0; tile < kPulledTiles; ++tile)
        store_tiles<true>(&tiles()[tile][0][n], tensor, map, record_.place(tile));
    }
  }

 private:
  // [tile, the gradient or its input, k or q]. The second tile's are b, y, x and a.
  FLA_DEVICE auto& tiles() const { return reinterpret_cast<TokenTile<Bf16>(&)[kPulledTiles][2][2]>(shared_); }
  static_assert(sizeof(ContentTiles<T>) == 6 * sizeof(TokenTile<T>));

  GradientShared<T>& shared_;
  OwnLoads& loads_;
  const GradientParams& launch_;
  const Record& record_;
};

template <class T, bool kCorrects>
__global__ void __launch_bounds__(kChunkThreads, 2)
    gradient_kernel(const __grid_constant__ GradientParams launch) {
  const Problem& p = launch.problem;
  auto& shared = tile_memory<GradientShared<T>>();
  const Record record(p);
  if (record.idle()) return;
  OwnLoads contents(shared.contents_loaded), addresses(shared.addresses_loaded);
  const NormGradients<T> norm_gradients(shared, contents, launch, record);
  shared.sweeps.clear_dbeta();
  if (thread_index() < kChunk) shared.sweeps.ones[thread_index()] = 1.0F;
  sync_block();

  if (p.norms != nullptr) contents.copy(&shared.sweeps.norms, p.norms + record.index);
  if constexpr (kCorrects) contents.copy(&shared.sweeps.beta, &p.solvers[record.index].beta);
  if constexpr (kNeedsScaling<T>) {
    contents.copy(&shared.sweeps.forward, p.forward.scaling_of(record.index, p.y_tiles));
    contents.copy(&shared.sweeps.reverse, p.reverse.scaling_of(record.index, p.y_tiles));
  }
#pragma unroll 1
  for (int tile = 0; tile < p.x_tiles; ++tile) {
    AddressTiles<T>& tiles = shared.addresses;
#pragma unroll 1
    for (int n = 0; n < 2; ++n) {
      const Grouped& source = n == 0 ? p.x : p.a;
      addresses.load<true>(n == 0 ? tiles.x : tiles.a, source.tensor, n == 0 ? launch.x : launch.a,
                           record.place(tile, source.group));
    }
    addresses.load<true>(tiles.gates, p.gates, launch.gates, record.place(tile));
    if (tile == 0 && p.gate_rule.raw())
      ChannelGates::Load(p.gate_rule, record.head).put(shared.sweeps.gate_parameters);
    ContentSums<T, kCorrects> sums;
    sum_over_contents(sums, shared, contents, launch, record, tile);
    addresses.finish_earlier();  // with the first contents
    const bool keeps = norm_gradients.keeps(tile);
    if (keeps) norm_gradients.fetch(0);
    TokenTile<T>& dx = keeps ? shared.contents.b : tiles.x;
    address_gradients(sums, shared, dx, p, record, tile);
    sync_block();
#pragma unroll 1
    for (int n = 0; n < (p.along_y.present() ? 2 : 1); ++n) {
      if (keeps && launch.pulled[n][0].tensor.present()) continue;
      store_results<true>(n == 0 ? &dx : &shared.contents.y, n == 0 ? p.dx : p.along_y,
                          n == 0 ? launch.dx : launch.o, record.place(tile));
    }
    store_gate_gradient(tiles.gates, p, launch.dgates, record.place(tile));
    if (tile + 1 == p.x_tiles) break;
    wait_stores();
    sync_block();
  }

  const GlobalMatrix betas = record.of(p.beta);
  const int token = pinned(thread_index());
  const StoredNumber logit(betas.from(token).data, betas.dtype,
                           p.beta_rule.is_logit && betas.contains(token, 0));
  if (!kNeedsScaling<T> && p.pulls_through_norms) norm_gradients.pull();

  if (kCorrects && token < kChunk) {
    const float slope = beta_slope(p.beta_rule, logit.get(betas.dtype));
    record.of(p.dbeta).store(token, 0, beta_gradient<1>(shared.sweeps, token) * slope);
  }
  wait_stores();
}

template <class T>
auto kernel_of_type(const Problem& p) {
  return p.corrects ? gradient_kernel<T, true> : gradient_kernel<T, false>;
}

}  // namespace

void find_gradients(const Problem& p, Stream stream) {
  if (find_gradients_pipelined(p, stream)) return;
  if (p.along_x.present()) read_along_x(p, stream);
  const auto map = [&](const GlobalTensor& tensor) { return map_tensor(tensor, p.sequences); };
  GradientParams params{GradientMaps::of(p), p};
  const auto pull = [&](int n, const Grouped& input, const GlobalTensor& gradient) {
    if (!p.pulls_through_norms || !input.normalized) return;
    params.pulled[n][0] = {map(gradient), gradient};
    params.pulled[n][1] = {map(input.tensor), input.tensor};
  };
  pull(0, p.x, p.dx);
  pull(0, p.y, p.dy);
  pull(1, p.a, p.along_y);
  pull(1, p.b, p.along_x);
  params.pulls_addresses =
      p.pulls_through_norms && (p.x.normalized || p.a.normalized) && p.x_tiles == kPulledTiles;
  launch(p.is_bf16() ? kernel_of_type<Bf16>(p) : kernel_of_type<Fp16>(p),
         {p.records(), kChunkThreads, sizeof(GradientShared<Bf16>)}, stream, params);
}

}  // namespace fla_verify::gpu::chunked
