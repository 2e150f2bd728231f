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
// The code must stay within the 128 kB of the instruction cache, or the kernel takes twice as long.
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

struct GradientParams {
  TensorMap x, y, a, b, gates, o, dx, dy, dgates;
  Problem problem;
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
  float beta[kChunk];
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
  loads.load(tiles.b, p.b.tensor, launch.b, record.place(y_tile, p.b.group));
}

// Each turn sums one tile of Y and fetches the next, which after the last belongs to the next tile of X.
// The very first turn only fetches. After the next barrier the tile of y is free.
template <class T, bool kCorrects>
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
      publish_tiles();
      sums.add(tiles);
      if (tile == 0) {
        weights.add(tiles);
        content_gradient<kCorrects>(shared, Epilogue(tiles.y, p.dy, [&] { return record.place(y_tile); }));
      }
      sync_block();
      if (tile == 0) store_results(&tiles.y, p.dy, launch.dy, record.place(y_tile));
    }
    if (!last || tile + 1 < p.x_tiles)
      fetch_contents(loads, tiles, launch, record, last ? tile + 1 : tile, last ? 0 : y_tile + 1);
    if (tile > 0) continue;
    if (last) weights.store(shared, p.scale);
    wait_stores();
    if (kCorrects && !last) {
      sync_block();
      loads.load(tiles.y, p.y.tensor, launch.y, record.place(y_tile + 1, p.y.group));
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

// A warp's two sweeps over its 16 channels. All sums lack the weights' scale factor.
template <class T, bool kCorrects>
class Sweeps {
 public:
  FLA_DEVICE Sweeps(ContentSums<T, kCorrects>& sums, GradientShared<T>& shared)
      : sums_(sums), shared_(shared), scale_factor_(shared.scale_factor(shared.weight_scale_factor)) {}

  // Calls put(i, O) for each block, and leaves -beta R in place of (D M)^T.
  template <class Put>
  FLA_DEVICE void up(Put put) {
    EarlierTokens<T> earlier;
    Accumulator from_start = by_row(1.0F, 1.0F);
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      const LevelDecays decays(shared_.addresses.gates, i, warp_index());
      const OperandA<T> stored_x = load(shared_.addresses.x, i);
      const Accumulator a = to_accumulator(load(shared_.addresses.a, i)), erased = erased_at(i, stored_x);
      Accumulator readings[kReadings] = {sums_.probed[i]};
      if constexpr (kCorrects) readings[kN] = sums_.read[i];
      const auto terms = [&] {
        Accumulator products = a * readings[kP];
        if constexpr (kCorrects) add_product(products, erased, readings[kN]);
        return products;
      };

#pragma unroll
      for (int block = 0; block < i; ++block) spanning_.add<true>(block, decays, terms(), from_start);
      Crossings<true> crossings(decays, dg_[i]);
      earlier.gather(readings, shared_.weights, i, decays, stored_x,
                     [&](int level) { crossings.add(level, terms()); });
      add_product(dg_[i], terms(), by_row(1.0F, 1.0F));
      from_start = from_start * decays.whole();

      add_own_token(readings[kP], shared_.weights[kP], i, stored_x);
      put(i, readings[kP] * scale_factor_);
      if constexpr (kCorrects) {
        subtract_from_dbeta(shared_.dbeta[warp_index()] + 16 * i,
                            to_accumulator(stored_x) * readings[kN] * scale_factor_);
        sums_.read[i] = minus_beta(i) * readings[kN];
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kSide; ++i)
      spanning_.add(i / 2, i % 2, from_start.x[i % 2 * 2] * sums_.carried_share(i % 2));
  }

  // Calls put(j, dx) for each block. It mirrors EarlierTokens for two sources: A under P, and -beta X under
  // N.
  template <class Put>
  FLA_DEVICE void down(Put put) {
    OperandA<T> later[kReadings][kSide];
    Accumulator totals[kSide];
#pragma unroll
    for (int j = kSide - 1; j >= 0; --j) {
      const LevelDecays decays(shared_.addresses.gates, j, warp_index());
      const OperandA<T> stored_x = load(shared_.addresses.x, j), stored_a = load(shared_.addresses.a, j);
      const Accumulator x = to_accumulator(stored_x);
      const auto weights = [&](int n, int i) {
        return shared_.weights[n].at(i, j).template b_transposed<T>();
      };

      Accumulator sums = sums_.written[j];
#pragma unroll
      for (int i = kSide - 1; i > j; --i) {
        sums = sums * totals[i];
        spanning_.add<false>(i, decays, x * sums, decay_between(totals, j, i));
#pragma unroll
        for (int n = 0; n < kReadings; ++n) mma(sums, later[n][i], weights(n, i));
      }

      OperandA<T> levels[kReadings][kLevels];
      OperandB<T> own[kReadings];
#pragma unroll
      for (int n = 0; n < kReadings; ++n) {
        later[n][j] =
            round_levels(levels[n], decays, n == kP ? to_accumulator(stored_a) : erased_at(j, stored_x));
        own[n] = weights(n, j);
      }
      Crossings<false> crossings(decays, dg_[j]);
#pragma unroll
      for (int level = kLevels - 1; level >= 0; --level) {
        decays.step_out(sums, level);
        crossings.add(level, x * sums);
#pragma unroll
        for (int n = 0; n < kReadings; ++n) add_level<false>(sums, levels[n][level], own[n], level);
      }
      add_level<false>(sums, stored_a, own[kP], -1);
      totals[j] = decays.whole();
      if constexpr (kCorrects) add_product(sums, sums_.read[j], by_row(1.0F, 1.0F));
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
    for (int block = j + 1; block < i; ++block) decay = decay * totals[block];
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
template <class T, bool kCorrects>
FLA_DEVICE void address_gradients(ContentSums<T, kCorrects>& sums, GradientShared<T>& shared,
                                  const Problem& p, auto place) {
  const Epilogue reading(shared.contents.y, p.along_y, place), dx(shared.addresses.x, p.dx, place);
  sums.finish(shared, p.scale);
  Sweeps<T, kCorrects> sweeps(sums, shared);
  sweeps.up([&](int i, const Accumulator& block) {
    if (p.along_y.present()) reading.template put<true>(i, warp_index(), block);
  });
  sweeps.down([&](int j, const Accumulator& block) { dx.template put<true>(j, warp_index(), block); });
  sweeps.leave_gate_gradient();
}

template <class T, bool kCorrects>
__global__ void __launch_bounds__(kChunkThreads, 2)
    gradient_kernel(const __grid_constant__ GradientParams launch) {
  const Problem& p = launch.problem;
  auto& shared = tile_memory<GradientShared<T>>();
  const Record record(p);
  if (record.idle()) return;
  OwnLoads contents(shared.contents_loaded), addresses(shared.addresses_loaded);
  as_vector<float2>(shared.dbeta[warp_index()] + 2 * lane_index()) = {0.0F, 0.0F};
  sync_block();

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
      addresses.load(n == 0 ? tiles.x : tiles.a, source.tensor, n == 0 ? launch.x : launch.a,
                     record.place(tile, source.group));
    }
    addresses.load(tiles.gates, p.gates, launch.gates, record.place(tile));
    ContentSums<T, kCorrects> sums;
    sum_over_contents(sums, shared, contents, launch, record, tile);
    addresses.finish_earlier();  // with the first contents
    address_gradients(sums, shared, p, [&] { return record.place(tile); });
    sync_block();
#pragma unroll 1
    for (int n = 0; n < (p.along_y.present() ? 2 : 1); ++n) {
      store_results(n == 0 ? &tiles.x : &shared.contents.y, n == 0 ? p.dx : p.along_y,
                    n == 0 ? launch.dx : launch.o, record.place(tile));
    }
    if (p.dgates.present()) store_tiles(&tiles.gates, p.dgates, launch.dgates, record.place(tile));
    wait_stores();
    sync_block();
  }

  const int token = thread_index();
  if (!kCorrects || token >= kChunk) return;
  float dbeta = 0.0F;
#pragma unroll
  for (int warp = 0; warp < kSide; ++warp) dbeta += shared.dbeta[warp][token];
  if (p.beta_rule.is_logit) dbeta *= p.beta_rule.slope(record.of(p.beta).load(pinned(token)));
  record.of(p.dbeta).store(token, 0, dbeta);
}

template <class T>
auto kernel_of_type(const Problem& p) {
  return p.corrects ? gradient_kernel<T, true> : gradient_kernel<T, false>;
}

}  // namespace

void find_gradients(const Problem& p, Stream stream) {
  const auto map = [&](const GlobalTensor& tensor) { return map_tensor(tensor, p.sequences); };
  launch(p.is_bf16() ? kernel_of_type<Bf16>(p) : kernel_of_type<Fp16>(p),
         {p.records(), kChunkThreads, sizeof(GradientShared<Bf16>)}, stream,
         {map(p.x.tensor), map(p.y.tensor), map(p.a.tensor), map(p.b.tensor), map_gates(p.gates, p.sequences),
          map(p.along_y), map(p.dx), map(p.dy), map_gates(p.dgates, p.sequences), p});
}

}  // namespace fla_verify::gpu::chunked
