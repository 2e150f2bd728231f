// The gradients of x, y, g and beta in one chunk, from the traces of both scans. In the notation of
// problem.cuh and readout.cuh, with M the memory before the chunk, dM the cotangent after it, O the stored
// reading along y and N = strict_lower(D U^T):
//
//   R    = read(D) over j < i                                  x as it reads the memory
//   F_j  = (U dM)_j exp(G_last - G_j)                          x as it writes the next chunk's memory
//   E_j  = F_j + sum_{i >= j} (P_ij A_i - N_ij beta_i X_i) exp(G_i - G_j)
//
//   dy   = beta D            dbeta_i = D_i . Y_i - X_i . R_i            dx = E - beta R
//   dg_t = sum_{i >= t} (A O - X (beta R + E))_i + sum_j (X F)_j + exp(G_last) colsum(M dM)
//
// A linear rule has R = N = 0 and beta = 1.
//
// Ownership
//   Block: one chunk of one head, 64 channels of X at a time, and for each 64 channels of Y at a time.
//   Warp:  16 of those channels of X, over all tokens: up the chunk for R, then down it for E and dg.
//          With the first panel it also makes one row of blocks of N, and 16 tokens of dy.
//
// Shared memory: 94 kB, for two blocks on a multiprocessor. A third would make the registers spill.
//
// Rounding to 16 bits: N, each level's decayed X, beta X and A, and the results (but see results.cuh).
#include "gpu/chunked/readout.cuh"
#include "gpu/chunked/results.cuh"
#include "gpu/core/runtime.h"
#include "gpu/device/rows.cuh"
#include "gpu/recurrent/fold.cuh"

namespace fla_verify::gpu::chunked {
namespace {

struct GradientParams {
  PanelMap x, y, a, o, gates, dx, dy, dgates;
  Problem problem;
};

template <class T>
struct ContentTiles {
  Square u, d, memory, dmemory;
  TokenPanel<T> y;  // becomes dy
};

template <class T>
struct AddressTiles {
  GatePanel gates;        // becomes dg
  TokenPanel<T> x, a, o;  // o becomes dx
};

template <class T>
struct GradientShared {
  ContentTiles<T> contents;
  AddressTiles<T> addresses;
  PairWeights<T> p, n;
  alignas(16) float beta[kChunk];
  float dbeta[kSide][kChunk];  // each warp's share
  uint64_t contents_loaded, addresses_loaded;
};

// A warp's sums over Y, for its 16 channels of X.
struct ContentSums {
  Strip read = {};        // (D M)^T
  Strip written = {};     // (U dM)^T
  Accumulator carried{};  // M^T dM, whose diagonal is colsum(M dM)

  // `weights` sums D U^T.
  template <class T>
  FLA_DEVICE void add(const ContentTiles<T>& tiles, Strip& weights, bool corrects, bool with_weights) {
    run_products([&] { start_recall<T>(written, tiles.u, tiles.dmemory, true); }, written);
    if (corrects) {
      run_products([&] { start_recall<T>(read, tiles.d, tiles.memory, true); }, read);
      if (with_weights) run_products([&] { start_weights<T>(weights, tiles.d, tiles.u, true); }, weights);
    }
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
      mma(carried, tiles.memory.at(k, warp_index()).template a_transposed<T>(),
          tiles.dmemory.at(k, warp_index()).template b_transposed<T>());
    }
  }

  // This lane's share of colsum(M dM), for its upper or its lower row.
  FLA_DEVICE float carried_share(int half) const {
    const int apart = Accumulator::row(0) - Accumulator::column(0);
    return apart == 0 ? carried.x[6 * half] : apart == 1 ? carried.x[6 * half + 1] : 0.0F;
  }
};

// Replaces the warp's 16 tokens of y by dy, and adds D . Y to dbeta.
template <class T>
FLA_DEVICE void content_gradient(GradientShared<T>& shared, const auto& dy) {
  const int warp = warp_index(), row = 16 * warp + Accumulator::row(0);
  float dots[2] = {};
#pragma unroll
  for (int k = 0; k < kSide; ++k) {
    const Accumulator d = to_accumulator(shared.contents.d.at(k, warp).template a_transposed<T>());
    const Accumulator y = to_accumulator(get_block(shared.contents.y, warp, k));
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) dots[row_half(e)] += d.x[e] * y.x[e];
    sync_warp();
    dy.put(warp, k, d * by_row(shared.beta[row], shared.beta[row + 8]));
  }
  fold_lanes<2, 2>(dots);
  if (lane_index() % 2 == 0) shared.dbeta[warp][row + 4 * (lane_index() & 2)] += dots[0];
  sync_warp();
}

template <class T>
FLA_DEVICE void fetch_traces(const Loads& loads, ContentTiles<T>& tiles, const Problem& p,
                             const Record& record, int panel, int y_panel) {
  const int64_t tokens = record.index * p.y_panels + y_panel;
  const int64_t memory = (record.index * p.x_panels + panel) * p.y_panels + y_panel;
  loads.copy(&tiles.u, p.forward.tokens + tokens);
  loads.copy(&tiles.d, p.reverse.tokens + tokens);
  loads.copy(&tiles.memory, p.forward.memories + memory);
  loads.copy(&tiles.dmemory, p.reverse.memories + memory);
}

// The first tiles are on their way on entry, and the next panel's are on return.
template <class T>
FLA_DEVICE void sum_over_contents(ContentSums& sums, GradientShared<T>& shared, OwnLoads& loads,
                                  const GradientParams& launch, const Record& record, int panel) {
  const Problem& p = launch.problem;
  ContentTiles<T>& tiles = shared.contents;
  Strip weights = {};
#pragma unroll 1
  for (int y_panel = 0; y_panel < p.y_panels; ++y_panel) {
    const bool last = y_panel + 1 == p.y_panels;
    loads.finish();
    publish_panels();
    sums.add(tiles, weights, p.corrects, panel == 0);
    if (panel == 0)
      content_gradient(shared, ResultPanel(tiles.y, p.dy, [&] { return record.place(y_panel); }));
    sync_block();
    if (panel == 0) store_results(&tiles.y, p.dy, launch.dy, record.place(y_panel));
    if (!last || panel + 1 < p.x_panels)
      fetch_traces(loads, tiles, p, record, last ? panel + 1 : panel, last ? 0 : y_panel + 1);
    if (panel == 0 && !last) {
      wait_stores();
      sync_block();
      loads.load(tiles.y, p.y.tensor, launch.y, record.place(y_panel + 1, p.y.group));
    }
  }
  if (panel == 0) store_weights<false, T>(shared.n, {}, weights, 1.0F);
}

// Replaces each element by its sum with all later tokens of its channel. `later` holds those of later blocks.
FLA_DEVICE void sum_to_end(Accumulator& block, float (&later)[2]) {
#pragma unroll
  for (int pair = 3; pair >= 0; --pair) {
    float total = block.x[2 * pair] + block.x[2 * pair + 1], after = later[pair % 2];
#pragma unroll
    for (int mask = 1; mask <= 2; mask *= 2) {
      const float other = shuffle_xor(total, mask);
      if ((lane_index() & mask) == 0) after += other;
      total += other;
    }
    block.x[2 * pair + 1] += after;
    block.x[2 * pair] += block.x[2 * pair + 1];
    later[pair % 2] += total;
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

// The sweep down the chunk, which mirrors add_earlier_tokens for two sources: A under P, and -beta X under
// N.
template <class T>
class LaterTokens {
 public:
  // E for block j, given (U dM)^T for it. Call it for j = 3, 2, 1, 0. `from_memory` becomes F.
  FLA_DEVICE Accumulator gather(const GradientShared<T>& shared, int j, Accumulator& from_memory,
                                OperandA<T> stored_a, const Accumulator& erased) {
    if constexpr (kNeedsUnits<T>) stored_a = to_a<T>(to_accumulator(stored_a) * shared.p.unit(j));
    Accumulator sums = from_memory;
#pragma unroll
    for (int i = kSide - 1; i > j; --i) {
      sums = sums * totals_[i];
      mma(sums, a_[i], shared.p.blocks.at(i, j).template b_transposed<T>());
      mma(sums, erased_[i], shared.n.blocks.at(i, j).template b_transposed<T>());
    }
    const Ladder ladder(shared.addresses.gates, j, warp_index());
    OperandA<T> a_levels[kLevels], erased_levels[kLevels];
    a_[j] = climb(a_levels, ladder, to_accumulator(stored_a));
    erased_[j] = climb(erased_levels, ladder, erased * shared.n.unit(j));
    const OperandB<T> p = shared.p.blocks.at(j, j).template b_transposed<T>(),
                      n = shared.n.blocks.at(j, j).template b_transposed<T>();
    from_memory = from_memory * to_end_;
#pragma unroll
    for (int level = kLevels - 1; level >= 0; --level) {
      ladder.step_out(from_memory, level);
      ladder.step_out(sums, level);
      add_level<false>(sums, a_levels[level], p, level);
      add_level<false>(sums, erased_levels[level], n, level);
    }
    add_level<false>(sums, stored_a, p, -1);
    totals_[j] = ladder.whole();
    to_end_ = to_end_ * totals_[j];
    return sums;
  }

  // Over the blocks gathered so far.
  FLA_DEVICE float decay(int half) const { return to_end_.x[2 * half]; }

 private:
  // Rounds readers times in_L for each level L within the block, and returns the next.
  static FLA_DEVICE OperandA<T> climb(OperandA<T> (&levels)[kLevels], const Ladder& ladder,
                                      Accumulator readers) {
    readers = readers * ladder.decays();
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      levels[level] = to_a<T>(readers);
      ladder.step_in(readers, level);
    }
    return to_a<T>(readers);
  }

  OperandA<T> a_[kSide], erased_[kSide];
  Accumulator totals_[kSide], to_end_ = by_row(1.0F, 1.0F);
};

// Adds each channel's constant to dg. `dead` has a bit for each of the lane's elements.
FLA_DEVICE void finish_gate_gradient(GatePanel& tile, const float (&constant)[2], uint32_t dead) {
#pragma unroll
  for (int i = 0; i < kSide * Accumulator::kSize; ++i) {
    const int j = i / Accumulator::kSize, e = i % Accumulator::kSize;
    float& dg = tile.transposed(j, warp_index(), e);
    dg = (dead >> i & 1) != 0 ? 0.0F : dg + constant[row_half(e)];
  }
}

// Leaves dx in the tile of o, and dg in that of the gates.
template <class T>
FLA_DEVICE void address_gradients(ContentSums& sums, GradientShared<T>& shared, const Problem& p,
                                  auto place) {
  AddressTiles<T>& tiles = shared.addresses;
  const ResultPanel reading(tiles.o, p.along_y, place), result(tiles.o, p.dx, place);
  const bool corrects = p.corrects;
  const int channels = warp_index();
  if (corrects) add_earlier_tokens<false>(sums.read, shared.n, tiles.gates, tiles.x);

  LaterTokens<T> later;
  float running[2] = {}, constant[2] = {};
  uint32_t dead = 0;
#pragma unroll
  for (int j = kSide - 1; j >= 0; --j) {
    const auto load = [&](const auto& tile) { return get_block<true>(tile, j, channels); };
    const Accumulator minus_beta = broadcast_columns(shared.beta + 16 * j) * (corrects ? -1.0F : 0.0F);
    Accumulator x = to_accumulator(load(tiles.x));
    subtract_from_dbeta(shared.dbeta[warp_index()] + 16 * j, x * sums.read[j]);
    const Accumulator as_reader = minus_beta * sums.read[j];
    Accumulator dx = later.gather(shared, j, sums.written[j], load(tiles.a), x * minus_beta);

    x = to_accumulator(load(tiles.x));  // again, to spare the registers in between
    Accumulator dg = to_accumulator(load(tiles.a)) * reading.get_transposed(j, channels);
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      dg.x[e] += x.x[e] * (as_reader.x[e] - dx.x[e]);
      dx.x[e] += as_reader.x[e];
      constant[row_half(e)] += x.x[e] * sums.written[j].x[e];
    }
    sync_warp();
    result.template put<true>(j, channels, dx);
    sum_to_end(dg, running);
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      float& gate = tiles.gates.transposed(j, channels, e);
      if (gate < kDeadGate) dead |= 1U << (Accumulator::kSize * j + e);
      gate = dg.x[e];
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    constant[half] = warp_sum<4>(constant[half] + later.decay(half) * sums.carried_share(half));
  }
  finish_gate_gradient(tiles.gates, constant, dead);
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 2)
    gradient_kernel(const __grid_constant__ GradientParams launch) {
  const Problem& p = launch.problem;
  auto& shared = panel_memory<GradientShared<T>>();
  const Record record(p);
  if (record.idle()) return;
  const int token = thread_index();
  OwnLoads contents(shared.contents_loaded), addresses(shared.addresses_loaded);
  if (!p.corrects && token < kChunk) shared.beta[token] = 1.0F;
  as_vector<float2>(shared.dbeta[warp_index()] + 2 * lane_index()) = {0.0F, 0.0F};
  sync_block();

  fetch_traces(contents, shared.contents, p, record, 0, 0);
  contents.load(shared.contents.y, p.y.tensor, launch.y, record.place(0, p.y.group));
  if (p.corrects) contents.copy(&shared.beta, &p.solvers[record.index].beta);
  addresses.copy(&shared.p.blocks, p.y_weights + record.index);
  if constexpr (kNeedsUnits<T>) addresses.copy(&shared.p.units, p.y_units + record.index);
#pragma unroll 1
  for (int panel = 0; panel < p.x_panels; ++panel) {
    AddressTiles<T>& tiles = shared.addresses;
    addresses.load(tiles.x, p.x.tensor, launch.x, record.place(panel, p.x.group));
    addresses.load(tiles.a, p.a.tensor, launch.a, record.place(panel, p.a.group));
    if (!bypasses_panels<T>(p.along_y)) addresses.load(tiles.o, p.along_y, launch.o, record.place(panel));
    addresses.load(tiles.gates, p.gates, launch.gates, record.place(panel));
    ContentSums sums;
    sum_over_contents(sums, shared, contents, launch, record, panel);
    addresses.finish_earlier();  // with the first contents
    address_gradients(sums, shared, p, [&] { return record.place(panel); });
    sync_block();
    store_results(&tiles.o, p.dx, launch.dx, record.place(panel));
    if (p.dgates.present()) store_panels(&tiles.gates, p.dgates, launch.dgates, record.place(panel));
    wait_stores();
    sync_block();
  }

  if (token >= kChunk) return;
  float dbeta = 0.0F;
#pragma unroll
  for (int warp = 0; warp < kSide; ++warp) dbeta += shared.dbeta[warp][token];
  if (p.beta_rule.is_logit) dbeta *= p.beta_rule.slope(record.of(p.beta).load(pinned(token)));
  record.of(p.dbeta).store(token, 0, dbeta);
}

}  // namespace

void find_gradients(const Problem& p, Stream stream) {
  const auto map = [&](const GlobalTensor& tensor) { return map_panels(tensor, p.sequences); };
  launch(p.is_bf16() ? gradient_kernel<Bf16> : gradient_kernel<Fp16>,
         {p.records(), kChunkThreads, sizeof(GradientShared<Bf16>)}, stream,
         {map(p.x.tensor), map(p.y.tensor), map(p.a.tensor), map(p.along_y), map_gates(p.gates, p.sequences),
          map(p.dx), map(p.dy), map_gates(p.dgates, p.sequences), p});
}

}  // namespace fla_verify::gpu::chunked
