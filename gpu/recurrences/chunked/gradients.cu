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
// A O - beta X R sums the loss's terms by their later token, and X E by their earlier one. crossings.cuh
// takes dg from both as they are formed. A linear rule has R = N = 0 and beta = 1.
//
// Ownership
//   Block: one chunk of one head, 64 channels of X at a time, and for each 64 channels of Y at a time.
//   Warp:  16 of those channels of X, over all tokens: up the chunk for O and R, then down it for E.
//          With the first tile it also makes one row of blocks of P and N, and 16 tokens of dy.
//
// Shared memory: 94 kB, for two blocks on a multiprocessor. A third would make the registers spill.
// Beyond about 100 kB of code the instruction cache misses, and the kernel takes up to twice as long. So l2
// norms and gates that are raw or narrow have an instance of their own, kOptions, whose sweeps are unrolled
// only by two.
//
// Rounding to 16 bits: P and N, which share a scale factor; each level's decayed X, beta X and A; and the
// results (but see epilogue.cuh).
#include "gpu/core/runtime.h"
#include "gpu/device/fold.cuh"
#include "gpu/device/rows.cuh"
#include "gpu/recurrences/chunked/crossings.cuh"
#include "gpu/recurrences/chunked/epilogue.cuh"
#include "gpu/recurrences/chunked/readout.cuh"

namespace fla_verify::gpu::chunked {
namespace {

struct MappedTensor {
  TensorMap map;
  GlobalTensor tensor;
};

struct GradientParams {
  TensorMap x, y, a, b, gates, o, dx, dy, dgates;
  Problem problem;
  MappedTensor pulled[2][2];  // dk and k, then dq and q; absent unless this kernel takes them through a norm
};

template <class T>
struct ContentTiles {
  Square u, d, memory, dmemory;
  TokenTile<T> b;
  TokenTile<T> y;  // becomes dy, and later holds O
};

template <class T>
struct AddressTiles {
  GateTile gates;     // becomes dg
  TokenTile<T> x, a;  // x becomes dx
};

enum Weights { kP, kN };

template <class T>
struct GradientShared {
  ContentTiles<T> contents;
  AddressTiles<T> addresses;
  Triangle weights[2];
  TraceScaling forward, reverse;
  Norms norms;
  float beta[kChunk];
  ChannelGates gate_parameters;
  float dbeta[kSide][kChunk];  // each warp's share
  float largest[kSide];        // of each warp's weights
  float weight_scale_factor;
  uint64_t contents_loaded, addresses_loaded;

  static FLA_DEVICE float scale_factor(const float& stored) { return kNeedsScaling<T> ? stored : 1.0F; }
};

// A warp's sums over Y, for its 16 channels of X.
template <class T, bool kCorrects>
struct ContentSums {
  Fragment probed = {};   // (B M)^T
  Fragment read = {};     // (D M)^T
  Fragment written = {};  // (U dM)^T
  Accumulator carried{};  // M^T dM, whose diagonal is colsum(M dM)

  FLA_DEVICE void add(const ContentTiles<T>& tiles) {
    begin_products(probed, read, written);
    start_recall<T>(probed, tiles.b, tiles.memory, true);
    if constexpr (kCorrects) start_recall<T>(read, tiles.d, tiles.memory, true);
    start_recall<T>(written, tiles.u, tiles.dmemory, true);
    commit_products();
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
      mma(carried, tiles.memory.at(k, warp_index()).template a_transposed<T>(),
          tiles.dmemory.at(k, warp_index()).template b_transposed<T>());
    }
    wait_products(probed, read, written);
  }

  // From the traces' scale factors to that of the weights. It also applies the scale.
  FLA_DEVICE void finish(const GradientShared<T>& shared, float scale) {
    const float m =
        shared.scale_factor(shared.forward.memory) * inverse(shared.scale_factor(shared.weight_scale_factor));
    const float dm = shared.scale_factor(shared.reverse.memory);
    scale_rows(probed, {scale * m, scale * m});
    convert<T>(read, m * shared.reverse.tokens);
    convert<T>(written, dm * inverse(shared.weight_scale_factor) * shared.forward.tokens);
    convert<T>(carried, m * dm);
  }

  // This lane's share of colsum(M dM), for its upper or its lower row.
  FLA_DEVICE float carried_share(int half) const {
    const int apart = Accumulator::row(0) - Accumulator::column(0);
    return apart == 0 ? carried.x[6 * half] : apart == 1 ? carried.x[6 * half + 1] : 0.0F;
  }
};

// A warp's row of blocks of B U^T and of D U^T.
template <class T, bool kCorrects>
struct WeightSums {
  Fragment p = {}, n = {};

  FLA_DEVICE void add(const ContentTiles<T>& tiles) {
    begin_products(p, n);
    start_weights<T>(p, tiles.b, tiles.u, true);
    if constexpr (kCorrects) start_weights<T>(n, tiles.d, tiles.u, true);
    commit_products();
    wait_products(p, n);
  }

  // Leaves P and N in shared memory.
  FLA_DEVICE void store(GradientShared<T>& shared, float scale) const {
    float factors[] = {scale, 1.0F};
    if constexpr (kNeedsScaling<T>) {
      factors[kP] *= shared.forward.tokens;
      factors[kN] = shared.forward.tokens * shared.reverse.tokens;
      const float own =
          fmaxf(lower_largest<true>(p) * fabsf(factors[kP]), lower_largest<false>(n) * factors[kN]);
      const float scale_factor =
          scale_factor_for(block_largest(own, shared.largest, [] { sync_block(); }), kLeastScaleFactor);
      if (thread_index() == 0) shared.weight_scale_factor = scale_factor;
      for (float& factor : factors) factor *= inverse(scale_factor);
    }
    store_lower<true, T>(shared.weights[kP], p, factors[kP]);
    if constexpr (kCorrects) store_lower<false, T>(shared.weights[kN], n, factors[kN]);
  }
};

// Replaces the warp's 16 tokens of y by dy, and adds D . Y to dbeta.
template <bool kCorrects, class T>
FLA_DEVICE void content_gradient(GradientShared<T>& shared, const auto& dy) {
  const int warp = warp_index(), row = 16 * warp + Accumulator::row(0);
  const float scale_factor = shared.scale_factor(shared.reverse.tokens);
  float dots[2] = {};
#pragma unroll 1
  for (int k = 0; k < kSide; ++k) {
    const Accumulator d =
        to_accumulator(shared.contents.d.at(k, warp).template a_transposed<T>()) * scale_factor;
    if constexpr (kCorrects) {
      const Accumulator y = to_accumulator(get_block(shared.contents.y, warp, k));
#pragma unroll
      for (int e = 0; e < Accumulator::kSize; ++e) dots[row_half(e)] += d.x[e] * y.x[e];
      sync_warp();
    }
    dy.put(warp, k, kCorrects ? d * by_row(shared.beta[row], shared.beta[row + 8]) : d);
  }
  if constexpr (!kCorrects) return;
  fold_lanes<2, 2>(dots);
  if (lane_index() % 2 == 0) shared.dbeta[warp][row + 4 * (lane_index() & 2)] += dots[0];
  sync_warp();
}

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
template <bool kOptions, class T, bool kCorrects>
FLA_DEVICE void sum_over_contents(ContentSums<T, kCorrects>& sums, GradientShared<T>& shared, OwnLoads& loads,
                                  const GradientParams& launch, const Record& record, int tile) {
  const Problem& p = launch.problem;
  ContentTiles<T>& tiles = shared.contents;
  WeightSums<T, kCorrects> weights;
#pragma unroll 1
  for (int y_tile = tile == 0 ? -1 : 0; y_tile < p.y_tiles; ++y_tile) {
    const bool last = y_tile + 1 == p.y_tiles;
    if (y_tile >= 0) {
      loads.finish();
      if (kOptions && (p.y.normalized || p.b.normalized)) {
        normalize_tiles(tiles.y, tiles.b, shared.norms, kCorrects && tile == 0);
        sync_block();
      }
      publish_tiles();
      sums.add(tiles);
      if (tile == 0) {
        weights.add(tiles);
        content_gradient<kCorrects>(shared, Epilogue(tiles.y, p.dy, [&] { return record.place(y_tile); }));
      }
      sync_block();
      if (tile == 0) store_results<true>(&tiles.y, p.dy, launch.dy, record.place(y_tile));
    }
    if (!last || tile + 1 < p.x_tiles)
      fetch_contents(loads, tiles, launch, record, last ? tile + 1 : tile, last ? 0 : y_tile + 1);
    if (tile > 0) continue;
    if (last) weights.store(shared, p.scale);
    wait_stores();
    if (kCorrects && !last) {
      sync_block();
      loads.load<true>(tiles.y, p.y.tensor, launch.y, record.place(y_tile + 1, p.y.group));
    }
  }
}

// Subtracts X . R over the warp's channels from dbeta of one block of tokens.
FLA_DEVICE void subtract_from_dbeta(float* dbeta, const Accumulator& products) {
  const float* x = products.x;
  float sums[] = {x[0] + x[2], x[1] + x[3], x[4] + x[6], x[5] + x[7]};
  fold_lanes<4, 16, 4>(sums);
  const int lane = lane_index();
  if ((lane & 4) == 0) dbeta[Accumulator::column(0) + (lane & 8) / 8 + (lane & 16) / 2] -= sums[0];
}

// Moves the blocks one place towards the front, and `last` in behind them; or the other way.
template <bool kForward>
FLA_DEVICE void rotate(Fragment& blocks, Accumulator last) {
#pragma unroll
  for (int n = 0; n < kSide; ++n) {
    const int place = kForward ? n : kSide - 1 - n;
    blocks[place] = n + 1 < kSide ? blocks[kForward ? place + 1 : place - 1] : last;
  }
}

// A warp's two sweeps over its 16 channels. All sums lack the weights' scale factor. Registers cannot be
// indexed, so each turn takes its block from one end of a fragment, and rotates it.
template <class T, bool kCorrects, int kUnroll>
class Sweeps {
 public:
  FLA_DEVICE Sweeps(ContentSums<T, kCorrects>& sums, GradientShared<T>& shared)
      : sums_(sums), shared_(shared), scale_factor_(shared.scale_factor(shared.weight_scale_factor)) {}

  // Calls put(i, O) for each block, and leaves -beta R in place of (D M)^T.
  template <class Put>
  FLA_DEVICE void up(Put put) {
    EarlierTokens<T> earlier;
    Accumulator from_start = by_row(1.0F, 1.0F);
#pragma unroll kUnroll
    for (int i = 0; i < kSide; ++i) {
      const LevelDecays decays(shared_.addresses.gates, i, warp_index());
      const OperandA<T> stored_x = load(shared_.addresses.x, i);
      const Accumulator a = to_accumulator(load(shared_.addresses.a, i)), erased = erased_at(i, stored_x);
      Accumulator readings[kReadings] = {sums_.probed[0]}, dg{};
      if constexpr (kCorrects) readings[kN] = sums_.read[0];
      const auto terms = [&] {
        Accumulator products = a * readings[kP];
        if constexpr (kCorrects) add_product(products, erased, readings[kN]);
        return products;
      };

      const float2 share = BlockCrossings::share<true>(decays, terms(), from_start);
#pragma unroll
      for (int block = 0; block < kSide - 1; ++block) {
        if (block < i) spanning_.add(block, share);
      }
      Crossings<true> crossings(decays, dg);
      earlier.gather(readings, shared_.weights, i, decays, stored_x,
                     [&](int level) { crossings.add(level, terms()); });
      add_product(dg, terms(), by_row(1.0F, 1.0F));
      rotate<true>(dg_, dg);
      rotate<true>(sums_.probed, sums_.probed[kSide - 1]);
      from_start = from_start * decays.whole();

      add_own_token(readings[kP], shared_.weights[kP], i, stored_x);
      put(i, readings[kP] * scale_factor_);
      if constexpr (kCorrects) {
        subtract_from_dbeta(shared_.dbeta[warp_index()] + 16 * i,
                            to_accumulator(stored_x) * readings[kN] * scale_factor_);
        rotate<true>(sums_.read, minus_beta(i) * readings[kN]);
      }
    }
    const float2 carried{from_start.x[0] * sums_.carried_share(0), from_start.x[2] * sums_.carried_share(1)};
#pragma unroll
    for (int block = 0; block < kSide; ++block) spanning_.add(block, carried);
  }

  // Calls put(j, dx) for each block. It mirrors EarlierTokens for two sources: A under P, and -beta X under
  // N.
  template <class Put>
  FLA_DEVICE void down(Put put) {
    OperandA<T> later[kReadings][kSide] = {};
    Accumulator totals[kSide] = {};
#pragma unroll kUnroll
    for (int j = kSide - 1; j >= 0; --j) {
      const LevelDecays decays(shared_.addresses.gates, j, warp_index());
      const OperandA<T> stored_x = load(shared_.addresses.x, j), stored_a = load(shared_.addresses.a, j);
      const Accumulator x = to_accumulator(stored_x);
      const auto weights = [&](int n, int i) {
        return shared_.weights[n].at(i, j).template b_transposed<T>();
      };

      Accumulator sums = sums_.written[kSide - 1], dg = dg_[kSide - 1];
#pragma unroll
      for (int i = kSide - 1; i > 0; --i) {
        if (i <= j) continue;
        sums = sums * totals[i];
        spanning_.add(i, BlockCrossings::share<false>(decays, x * sums, decay_between(totals, j, i)));
#pragma unroll
        for (int n = 0; n < kReadings; ++n) mma(sums, later[n][i], weights(n, i));
      }

      OperandA<T> levels[kReadings][kLevels];
      OperandB<T> own[kReadings];
#pragma unroll
      for (int n = 0; n < kReadings; ++n) {
        const OperandA<T> whole =
            round_levels(levels[n], decays, n == kP ? to_accumulator(stored_a) : erased_at(j, stored_x));
#pragma unroll
        for (int i = 1; i < kSide; ++i) {
          if (i <= j) later[n][i] = whole;
        }
        own[n] = weights(n, j);
      }
      Crossings<false> crossings(decays, dg);
#pragma unroll
      for (int level = kLevels - 1; level >= 0; --level) {
        decays.step_out(sums, level);
        crossings.add(level, x * sums);
#pragma unroll
        for (int n = 0; n < kReadings; ++n) add_level<false>(sums, levels[n][level], own[n], level);
      }
      add_level<false>(sums, stored_a, own[kP], -1);
#pragma unroll
      for (int i = 1; i < kSide; ++i) {
        if (i <= j) totals[i] = decays.whole();
      }
      if constexpr (kCorrects) add_product(sums, sums_.read[kSide - 1], by_row(1.0F, 1.0F));
      rotate<false>(dg_, dg);
      rotate<false>(sums_.written, sums_.written[0]);
      rotate<false>(sums_.read, sums_.read[0]);
      sync_warp();
      put(j, sums * scale_factor_);
    }
  }

  // After both, in place of the gates.
  FLA_DEVICE void leave_gate_gradient() const {
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      const float spanning[] = {spanning_.sum(j, 0), spanning_.sum(j, 1)};
#pragma unroll
      for (int e = 0; e < Accumulator::kSize; ++e)
        shared_.addresses.gates.transposed(j, warp_index(), e) =
            (dg_[j].x[e] + spanning[row_half(e)]) * scale_factor_;
    }
  }

 private:
  static constexpr int kReadings = kCorrects ? 2 : 1;

  static FLA_DEVICE OperandA<T> load(const TokenTile<T>& tile, int block) {
    return get_block<true>(tile, block, warp_index());
  }

  FLA_DEVICE Accumulator minus_beta(int block) const {
    return broadcast_columns(shared_.beta + 16 * block) * -1.0F;
  }

  FLA_DEVICE Accumulator erased_at(int block, const OperandA<T>& x) const {
    return kCorrects ? to_accumulator(x) * minus_beta(block) : Accumulator{};
  }

  // Over the blocks strictly between j and i.
  static FLA_DEVICE Accumulator decay_between(const Accumulator (&totals)[kSide], int j, int i) {
    Accumulator decay = by_row(1.0F, 1.0F);
#pragma unroll
    for (int block = 1; block < i; ++block) {
      if (block > j) decay = decay * totals[block];
    }
    return decay;
  }

  // Rounds readers times in_L for each level L within the block, and returns the next.
  static FLA_DEVICE OperandA<T> round_levels(OperandA<T> (&levels)[kLevels], const LevelDecays& decays,
                                             Accumulator readers) {
    readers = readers * decays.own();
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      levels[level] = to_a<T>(readers);
      decays.step_in(readers, level);
    }
    return to_a<T>(readers);
  }

  ContentSums<T, kCorrects>& sums_;
  GradientShared<T>& shared_;
  const float scale_factor_;
  Fragment dg_ = {};
  BlockCrossings spanning_;
};

// Leaves O in the tile of y, dx in that of x, and dg in that of the gates.
template <bool kOptions, class T, bool kCorrects>
FLA_DEVICE void address_gradients(ContentSums<T, kCorrects>& sums, GradientShared<T>& shared,
                                  const Problem& p, auto place) {
  const Epilogue reading(shared.contents.y, p.along_y, place), dx(shared.addresses.x, p.dx, place);
  sums.finish(shared, p.scale);
  Sweeps<T, kCorrects, kOptions ? 2 : kSide> sweeps(sums, shared);
  sweeps.up([&](int i, const Accumulator& block) {
    if (p.along_y.present()) reading.template put<true>(i, warp_index(), block);
  });
  sweeps.down([&](int j, const Accumulator& block) { dx.template put<true>(j, warp_index(), block); });
  sweeps.leave_gate_gradient();
}

// From the gradient of the log decays in the gates' tile to that of the given gates, which it starts to
// store. Narrow ones pass through the tile of a.
template <bool kOptions, class T>
FLA_DEVICE void store_gate_gradient(GradientShared<T>& shared, OwnLoads& loads, const GradientParams& launch,
                                    const Record& record, int tile) {
  const Problem& p = launch.problem;
  auto& narrow = reinterpret_cast<TokenTile<Bf16>&>(shared.addresses.a);
  const bool is_narrow = kOptions && arrives_narrow(p.gates), is_raw = kOptions && p.gate_rule.raw();
  if (is_narrow && is_raw) loads.finish();
  if (is_narrow || is_raw) {
    record.gates(p, shared.gate_parameters, tile)
        .pull_back(shared.addresses.gates, narrow, record.place(tile),
                   p.gate_partials + (record.index * p.gates.columns + kChunk * tile));
    sync_block();
  }
  if (is_narrow) {
    store_tiles<true>(&narrow, p.dgates, launch.dgates, record.place(tile));
  } else {
    store_tiles<true>(&shared.addresses.gates, p.dgates, launch.dgates, record.place(tile));
  }
}

// A norm needs all of a token's channels, so the block loads its dk and dq again, from the L2 cache.
FLA_DEVICE void pull_through_norms(GradientShared<Bf16>& shared, OwnLoads& loads,
                                   const GradientParams& launch, const Record& record) {
  auto& tiles = reinterpret_cast<TokenTile<Bf16>(&)[2][2][kPulledTiles]>(shared);
  static_assert(sizeof(tiles) <= sizeof(shared.contents) + sizeof(shared.addresses));
  complete_stores();
  sync_block();
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const auto& [map, tensor] = launch.pulled[i / 2][i % 2];
    if (tensor.present()) loads.load<true>(tiles[i / 2][i % 2], tensor, map, record.place(0));
  }
  loads.finish();
#pragma unroll 1
  for (int n = 0; n < 2; ++n) {
    const auto& [map, tensor] = launch.pulled[n][0];
    if (!tensor.present()) continue;
    pull_through_norm(tiles[n][0], tiles[n][1], n == 0 ? shared.norms.keys : shared.norms.queries);
    sync_block();
    store_tiles<true>(tiles[n][0], tensor, map, record.place(0), kPulledTiles);
  }
  wait_stores();
}

template <class T, bool kCorrects, bool kOptions>
__global__ void __launch_bounds__(kChunkThreads, 2)
    gradient_kernel(const __grid_constant__ GradientParams launch) {
  const Problem& p = launch.problem;
  auto& shared = tile_memory<GradientShared<T>>();
  const Record record(p);
  if (record.idle()) return;
  OwnLoads contents(shared.contents_loaded), addresses(shared.addresses_loaded);
  as_vector<float2>(shared.dbeta[warp_index()] + 2 * lane_index()) = {0.0F, 0.0F};
  sync_block();

  if (kOptions && p.norms != nullptr) contents.copy(&shared.norms, p.norms + record.index);
  if constexpr (kCorrects) contents.copy(&shared.beta, &p.solvers[record.index].beta);
  if constexpr (kNeedsScaling<T>) {
    contents.copy(&shared.forward, p.forward.scaling_of(record.index, p.y_tiles));
    contents.copy(&shared.reverse, p.reverse.scaling_of(record.index, p.y_tiles));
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
    if (kOptions && tile == 0 && p.gate_rule.raw())
      ChannelGates::Load(p.gate_rule, record.head).put(shared.gate_parameters);
    ContentSums<T, kCorrects> sums;
    sum_over_contents<kOptions>(sums, shared, contents, launch, record, tile);
    addresses.finish_earlier();  // with the first contents
    if (kOptions && (p.x.normalized || p.a.normalized)) normalize_tiles(tiles.x, tiles.a, shared.norms, true);
    if constexpr (kOptions)
      record.gates(p, shared.gate_parameters, tile).activate(tiles.gates, [] { sync_block(); });
    address_gradients<kOptions>(sums, shared, p, [&] { return record.place(tile); });
    sync_block();
    if (kOptions && arrives_narrow(p.gates) && p.gate_rule.raw())
      addresses.load<true>(tiles.a, p.gates, launch.gates, record.place(tile));
#pragma unroll 1
    for (int n = 0; n < (p.along_y.present() ? 2 : 1); ++n) {
      store_results<true>(n == 0 ? &tiles.x : &shared.contents.y, n == 0 ? p.dx : p.along_y,
                          n == 0 ? launch.dx : launch.o, record.place(tile));
    }
    if (p.dgates.present()) store_gate_gradient<kOptions>(shared, addresses, launch, record, tile);
    wait_stores();
    sync_block();
  }

  const GlobalMatrix betas = record.of(p.beta);
  const int token = pinned(thread_index());
  const StoredNumber logit(betas.from(token).data, betas.dtype,
                           p.beta_rule.is_logit && betas.contains(token, 0));
  if constexpr (kOptions && !kNeedsScaling<T>) {
    if (p.pulls_through_norms) pull_through_norms(shared, contents, launch, record);
  }

  if (!kCorrects || token >= kChunk) return;
  float dbeta = 0.0F;
#pragma unroll
  for (int warp = 0; warp < kSide; ++warp) dbeta += shared.dbeta[warp][token];
  if (p.beta_rule.is_logit) dbeta *= p.beta_rule.ceiling * Logistic(logit.get(betas.dtype)).sigmoid_slope();
  record.of(p.dbeta).store(token, 0, dbeta);
}

template <class T>
auto kernel_of_type(const Problem& p) {
  // fp16's scale factors make its code too long in any case.
  constexpr bool kAlways = kNeedsScaling<T>;
  const bool has_options = p.norms != nullptr || p.gate_rule.raw() || arrives_narrow(p.gates);
  if (!p.corrects) return has_options ? gradient_kernel<T, false, true> : gradient_kernel<T, false, kAlways>;
  return has_options ? gradient_kernel<T, true, true> : gradient_kernel<T, true, kAlways>;
}

}  // namespace

void find_gradients(const Problem& p, Stream stream) {
  const auto map = [&](const GlobalTensor& tensor) { return map_tensor(tensor, p.sequences); };
  GradientParams params{map(p.x.tensor), map(p.y.tensor), map(p.a.tensor), map(p.b.tensor), map(p.gates),
                        map(p.along_y),  map(p.dx),       map(p.dy),       map(p.dgates),   p};
  const auto pull = [&](int n, const Grouped& input, const GlobalTensor& gradient) {
    if (!p.pulls_through_norms || !input.normalized) return;
    params.pulled[n][0] = {map(gradient), gradient};
    params.pulled[n][1] = {map(input.tensor), input.tensor};
  };
  pull(0, p.x, p.dx);
  pull(0, p.y, p.dy);
  pull(1, p.a, p.along_y);
  pull(1, p.b, p.along_x);
  launch(p.is_bf16() ? kernel_of_type<Bf16>(p) : kernel_of_type<Fp16>(p),
         {p.records(), kChunkThreads, sizeof(GradientShared<Bf16>)}, stream, params);
}

}  // namespace fla_verify::gpu::chunked
