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
//          With the first panel it also makes one column of blocks of N, and 16 tokens of dy.
//
// Shared memory: 98 kB, for two blocks on a multiprocessor. A third would make the registers spill.
//
// Rounding to 16 bits: N, each level's decayed X, beta X and A, and the results.
#include "gpu/chunked/readout.cuh"
#include "gpu/core/runtime.h"
#include "gpu/device/rows.cuh"
#include "gpu/recurrent/fold.cuh"

namespace fla_verify::gpu::chunked {
namespace {

template <class T>
struct ContentTiles {
  Square u, d, memory, dmemory;
  Tile<T, kChunk, kChunk> y;  // becomes dy
};

template <class T>
struct AddressTiles {
  GateTile gates;                   // becomes dg
  Tile<T, kChunk, kChunk> x, a, o;  // o becomes dx
};

template <class T>
struct GradientShared {
  ContentTiles<T> contents;
  AddressTiles<T> addresses;
  Triangle p, n;
  float beta[kChunk];
  float dbeta[kSide][kChunk];  // each warp's share
};

// A warp's sums over Y, for its 16 channels of X.
template <class T>
struct ContentSums {
  Readout<T> read;                  // (D M)^T, and N
  Accumulator written[kSide] = {};  // (U dM)^T
  float carried[2] = {};            // this lane's share of colsum(M dM)

  FLA_DEVICE void add(const ContentTiles<T>& tiles, int k, bool corrects, bool with_weights) {
    const OperandA<T> memory = tiles.memory.at(k, warp_index()).template a_transposed<T>();
    const OperandA<T> dmemory = tiles.dmemory.at(k, warp_index()).template a_transposed<T>();
    const auto d = [&](int i) { return tiles.d.at(k, i).template b_transposed<T>(); };
    if (corrects) read.add(d, memory, tiles.u, k, with_weights);
#pragma unroll
    for (int i = 0; i < kSide; ++i) mma(written[i], dmemory, tiles.u.at(k, i).template b_transposed<T>());
    const Accumulator products = to_accumulator(memory) * to_accumulator(dmemory);
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) carried[row_half(e)] += products.x[e];
  }
};

// Replaces the warp's 16 tokens of y by dy, and adds D . Y to dbeta.
template <class T>
FLA_DEVICE void content_gradient(GradientShared<T>& shared, int blocks) {
  const int warp = warp_index(), row = 16 * warp + Accumulator::row(0);
  float dots[2] = {};
  for (int k = 0; k < blocks; ++k) {
    const Accumulator d = to_accumulator(shared.contents.d.at(k, warp).template a_transposed<T>());
    const Accumulator products = d * load_block(shared.contents.y, 16 * warp, 16 * k);
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) dots[row_half(e)] += products.x[e];
    store_block(shared.contents.y, 16 * warp, 16 * k, d * by_row(shared.beta[row], shared.beta[row + 8]));
  }
  fold_lanes<2, 2>(dots);
  if (lane_index() % 2 == 0) shared.dbeta[warp][row + 4 * (lane_index() & 2)] += dots[0];
  sync_warp();
}

template <class T>
FLA_DEVICE void fetch_contents(ContentTiles<T>& tiles, const Problem& p, const Record& record, int panel,
                               int y_panel) {
  const int blocks = p.blocks_in(y_panel);
  const int64_t tokens = record.index * p.y_panels + y_panel;
  const int64_t memory = (record.index * p.x_panels + panel) * p.y_panels + y_panel;
  fetch_rows(tiles.u, p.forward.tokens[tokens], blocks);
  fetch_rows(tiles.d, p.reverse.tokens[tokens], blocks);
  fetch_rows(tiles.memory, p.forward.memories[memory], blocks);
  fetch_rows(tiles.dmemory, p.reverse.memories[memory], blocks);
  if (panel == 0) load_tile<kChunkThreads>(tiles.y, record.of(p.y, y_panel), pinned(thread_index()));
}

// The first tiles are on their way on entry, and the next panel's are on return.
template <class T>
FLA_DEVICE void sum_over_contents(ContentSums<T>& sums, GradientShared<T>& shared, const Problem& p,
                                  const Record& record, int panel) {
  ContentTiles<T>& tiles = shared.contents;
#pragma unroll 1
  for (int y_panel = 0; y_panel < p.y_panels; ++y_panel) {
    const int blocks = p.blocks_in(y_panel), token = 16 * warp_index();
    const bool last = y_panel + 1 == p.y_panels;
    finish_fetches();
#pragma unroll 1
    for (int k = 0; k < blocks; ++k) sums.add(tiles, k, p.corrects, panel == 0);
    if (panel == 0) {
      content_gradient(shared, blocks);
      store_tile<kWarpSize>(record.of(p.dy, y_panel).from(token), tile_rows<16>(tiles.y, token),
                            pinned(lane_index()));
      if (last) sums.read.store_weights(shared.n, 1.0F, false);
    }
    sync_block();
    if (last && panel + 1 == p.x_panels) break;
    fetch_contents(tiles, p, record, last ? panel + 1 : panel, last ? 0 : y_panel + 1);
  }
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
                                const OperandA<T>& stored_a, const Accumulator& erased) {
    Accumulator beyond = from_memory, result{};
#pragma unroll
    for (int i = kSide - 1; i > j; --i) {
      beyond = beyond * totals_[i];
      mma(beyond, a_[i], shared.p.at(i, j).template b_transposed<T>());
      mma(beyond, erased_[i], shared.n.at(i, j).template b_transposed<T>());
    }
    const OperandB<T> p = shared.p.at(j, j).template b_transposed<T>(),
                      n = shared.n.at(j, j).template b_transposed<T>();
    const Accumulator a = to_accumulator(stored_a);
    Ladder ladder(shared.addresses.gates, 16 * j, 16 * warp_index());
    mma(result, stored_a, at_level(p, -1));
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      Accumulator part{};
      mma(part, to_a<T>(a * ladder.in), at_level(p, level));
      mma(part, to_a<T>(erased * ladder.in), at_level(n, level));
      add_product(result, ladder.out, part);
      ladder.climb(level);
    }
    add_product(result, ladder.out, beyond);
    from_memory = from_memory * ladder.out * to_end_;
    a_[j] = to_a<T>(a * ladder.in);
    erased_[j] = to_a<T>(erased * ladder.in);
    totals_[j] = ladder.whole();
    to_end_ = to_end_ * totals_[j];
    return result;
  }

  // Over the blocks gathered so far.
  FLA_DEVICE float decay(int half) const { return to_end_.x[2 * half]; }

 private:
  OperandA<T> a_[kSide], erased_[kSide];
  Accumulator totals_[kSide], to_end_ = by_row(1.0F, 1.0F);
};

// Adds each channel's constant to dg. `dead` has a bit for each of the lane's elements.
FLA_DEVICE void finish_gate_gradient(GateTile& tile, const float (&constant)[2], uint32_t dead) {
#pragma unroll
  for (int i = 0; i < kSide * Accumulator::kSize; ++i) {
    const int j = i / Accumulator::kSize, e = i % Accumulator::kSize;
    float& dg = tile(16 * j + Accumulator::column(e), 16 * warp_index() + Accumulator::row(e));
    dg = (dead >> i & 1) != 0 ? 0.0F : dg + constant[row_half(e)];
  }
}

// Leaves dx in the tile of o, and dg in that of the gates.
template <class T>
FLA_DEVICE void address_gradients(ContentSums<T>& sums, GradientShared<T>& shared, bool corrects) {
  AddressTiles<T>& tiles = shared.addresses;
  const int channel = 16 * warp_index();
  if (corrects) add_earlier_tokens<false>(sums.read.sums, shared.n, tiles.gates, tiles.x);

  LaterTokens<T> later;
  float running[2] = {}, constant[2] = {};
  uint32_t dead = 0;
#pragma unroll
  for (int j = kSide - 1; j >= 0; --j) {
    const auto load = [&](const auto& tile) { return load_a_transposed(tile, 16 * j, channel); };
    const Accumulator minus_beta = broadcast_columns(shared.beta + 16 * j) * (corrects ? -1.0F : 0.0F);
    Accumulator x = to_accumulator(load(tiles.x));
    subtract_from_dbeta(shared.dbeta[warp_index()] + 16 * j, x * sums.read.sums[j]);
    const Accumulator as_reader = minus_beta * sums.read.sums[j];
    Accumulator dx = later.gather(shared, j, sums.written[j], load(tiles.a), x * minus_beta);

    x = to_accumulator(load(tiles.x));  // again, to spare the registers in between
    Accumulator dg = to_accumulator(load(tiles.a)) * to_accumulator(load(tiles.o));
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      dg.x[e] += x.x[e] * (as_reader.x[e] - dx.x[e]);
      dx.x[e] += as_reader.x[e];
      constant[row_half(e)] += x.x[e] * sums.written[j].x[e];
    }
    store_block_transposed(tiles.o, 16 * j, channel, to_a<T>(dx));
    sum_to_end(dg, running);
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      float& gate = tiles.gates(16 * j + Accumulator::column(e), channel + Accumulator::row(e));
      if (gate < kDeadGate) dead |= 1U << (Accumulator::kSize * j + e);
      gate = dg.x[e];
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    constant[half] = warp_sum<4>(constant[half] + later.decay(half) * sums.carried[half]);
  }
  finish_gate_gradient(tiles.gates, constant, dead);
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 2) gradient_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_memory<GradientShared<T>>();
  const Record record(p);
  if (record.idle()) return;
  const int token = thread_index();
  fetch<kChunkThreads>(shared.p, p.y_weights[record.index]);
  if (p.corrects) fetch<kChunkThreads>(shared.beta, p.solvers[record.index].beta);
  if (!p.corrects && token < kChunk) shared.beta[token] = 1.0F;
  as_vector<float2>(shared.dbeta[warp_index()] + 2 * lane_index()) = {0.0F, 0.0F};

  fetch_contents(shared.contents, p, record, 0, 0);
#pragma unroll 1
  for (int panel = 0; panel < p.x_panels; ++panel) {
    AddressTiles<T>& tiles = shared.addresses;
    load_tile<kChunkThreads>(tiles.x, record.of(p.x, panel), pinned(token));
    load_tile<kChunkThreads>(tiles.a, record.of(p.a, panel), pinned(token));
    load_tile<kChunkThreads>(tiles.o, record.of(p.along_y, panel), pinned(token));
    load_gates(tiles.gates, p, record, panel);
    ContentSums<T> sums;
    sum_over_contents(sums, shared, p, record, panel);
    address_gradients(sums, shared, p.corrects);
    sync_block();
    store_tile<kChunkThreads>(record.of(p.dx, panel), tiles.o, pinned(token));
    if (p.dgates.present()) store_tile<kChunkThreads>(record.of(p.dgates, panel), tiles.gates, pinned(token));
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

void find_gradients(const Problem& problem, Stream stream) {
  launch(problem.is_bf16() ? gradient_kernel<Bf16> : gradient_kernel<Fp16>,
         {problem.records(), kChunkThreads, sizeof(GradientShared<Bf16>)}, stream, problem);
}

}  // namespace fla_verify::gpu::chunked
