// dk, dv, dgv and dbeta of one chunk, from the traces of both scans. In the notation of chunked/scan.cuh and
// readout.cuh, with S the state before the chunk, dS the cotangent after it and N = strict_lower(D U^T):
//
//   R     = read(D) over j < i                                 v as it reads the state
//   F_j   = (U dS)_j exp(G_last - G_j)                         v as it writes the next chunk's state
//   B_j   = F_j + sum_{i >= j} (P_ij dO_i - N_ij beta_i V_i) exp(G_i - G_j)
//
//   dk    = beta D             dbeta_i = D_i . K_i - V_i . R_i             dv = B - beta R
//   dg_t  = sum_{i >= t} (dO O - V (beta R + B))_i + sum_j (V F)_j + exp(G_last) colsum(S dS)
//
// Ownership
//   Block: one chunk of one head, 64 channels of V at a time, and for each 64 channels of K at a time.
//   Warp:  16 of those channels of V, over all tokens: up the chunk for R, then down it for B and the running
//   sum.
//          With the first panel it also makes one column of blocks of N, and 16 tokens of dk.
//
// Shared memory: 56 kB. The products over K and the sweeps over tokens take turns in the same bytes.
//
// Rounding to 16 bits: N, each level's decayed V, beta V and dO, and the results. O is the stored output.
#include "gpu/chunked/readout.cuh"
#include "gpu/core/runtime.h"
#include "gpu/device/rows.cuh"
#include "gpu/oja/chunk.cuh"
#include "gpu/recurrent/fold.cuh"

namespace fla_verify::gpu::chunked {
namespace {

// Below this a decay is zero in fp32, and so is its gate's gradient; the sums would give their rounding
// noise.
constexpr float kDeadGate = -87.0F;

template <class T>
struct KeyTiles {
  Square u, d, state, dstate;
  Tile<T, kChunk, kChunk> k;  // becomes dk
};

template <class T>
struct ValueTiles {
  GateTile gates;                     // becomes dg
  Tile<T, kChunk, kChunk> v, d_o, o;  // o becomes dv
};

template <class T>
struct GradientShared {
  union {
    KeyTiles<T> keys;
    ValueTiles<T> values;
  };
  Triangle p, n;
  float beta[kChunk];
  float dbeta[kSide][kChunk];  // each warp's share
};

// A warp's sums over K, for its 16 channels of V.
template <class T>
struct KeySums {
  Readout<T> read;                  // (D S)^T, and N
  Accumulator written[kSide] = {};  // (U dS)^T
  float carried[2] = {};            // this lane's share of colsum(S dS)

  FLA_DEVICE void add(const KeyTiles<T>& tiles, int k, bool with_weights) {
    const OperandA<T> state = tiles.state.at[k][warp_index()].template a_transposed<T>();
    const OperandA<T> dstate = tiles.dstate.at[k][warp_index()].template a_transposed<T>();
    read.add([&](int i) { return tiles.d.at[k][i].template b_transposed<T>(); }, state, tiles.u.at[k],
             with_weights);
#pragma unroll
    for (int i = 0; i < kSide; ++i) mma(written[i], dstate, tiles.u.at[k][i].template b_transposed<T>());
    const Accumulator products = to_accumulator(state) * to_accumulator(dstate);
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) carried[row_half(e)] += products.x[e];
  }
};

// Replaces the warp's 16 tokens of k by dk, and adds D . K to dbeta.
template <class T>
FLA_DEVICE void key_gradient(GradientShared<T>& shared, int blocks) {
  const int warp = warp_index(), row = 16 * warp + Accumulator::row(0);
  float dots[2] = {};
  for (int k = 0; k < blocks; ++k) {
    const Accumulator d = to_accumulator(shared.keys.d.at[k][warp].template a_transposed<T>());
    const Accumulator products = d * load_block(shared.keys.k, 16 * warp, 16 * k);
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) dots[row_half(e)] += products.x[e];
    store_block(shared.keys.k, 16 * warp, 16 * k, d * by_row(shared.beta[row], shared.beta[row + 8]));
  }
  fold_lanes<2, 2>(dots);
  if (lane_index() % 2 == 0) shared.dbeta[warp][row + 4 * (lane_index() & 2)] += dots[0];
  sync_warp();
}

template <class T>
FLA_DEVICE void sum_over_keys(KeySums<T>& sums, GradientShared<T>& shared, const OjaGradientParams& p,
                              const Record& record, int panel) {
  KeyTiles<T>& tiles = shared.keys;
#pragma unroll 1
  for (int key_panel = 0; key_panel < p.size.y_panels; ++key_panel) {
    const int blocks = p.size.blocks_in(key_panel);
    const int64_t tokens = record.index * p.size.y_panels + key_panel;
    const int64_t memory = (record.index * p.size.x_panels + panel) * p.size.y_panels + key_panel;
    fetch_rows(tiles.u, p.forward.tokens[tokens], blocks);
    fetch_rows(tiles.d, p.reverse.tokens[tokens], blocks);
    fetch_rows(tiles.state, p.forward.memories[memory], blocks);
    fetch_rows(tiles.dstate, p.reverse.memories[memory], blocks);
    if (panel == 0)
      load_tile<kChunkThreads>(tiles.k, record.of(p.k, key_panel, p.group), pinned(thread_index()));
    finish_fetches();
#pragma unroll 1
    for (int k = 0; k < blocks; ++k) sums.add(tiles, k, panel == 0);
    if (panel == 0) {
      key_gradient(shared, blocks);
      store_tile<kWarpSize>(record.of(p.dk, key_panel).from(16 * warp_index()),
                            tile_rows<16>(tiles.k, 16 * warp_index()), pinned(lane_index()));
    }
    sync_block();
  }
  if (panel == 0) sums.read.store_weights(shared.n, 1.0F, false);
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

// Subtracts V . R over the warp's channels from dbeta of one block of tokens.
FLA_DEVICE void subtract_from_dbeta(float* dbeta, const Accumulator& products) {
  const float* x = products.x;
  float sums[] = {x[0] + x[2], x[1] + x[3], x[4] + x[6], x[5] + x[7]};
  fold_lanes<4, 16, 4>(sums);
  const int lane = lane_index();
  if ((lane & 4) == 0) dbeta[Accumulator::column(0) + (lane & 8) / 8 + (lane & 16) / 2] -= sums[0];
}

// The sweep down the chunk, which mirrors add_earlier_tokens for two sources: dO under P, and -beta V under
// N.
template <class T>
class LaterTokens {
 public:
  // B for block j, given (U dS)^T for it. Call it for j = 3, 2, 1, 0. `from_state` becomes F.
  FLA_DEVICE Accumulator gather(const GradientShared<T>& shared, int j, Accumulator& from_state,
                                const OperandA<T>& stored_d_o, const Accumulator& erased) {
    Accumulator beyond = from_state, result{};
#pragma unroll
    for (int i = kSide - 1; i > j; --i) {
      beyond = beyond * totals_[i];
      mma(beyond, d_o_[i], shared.p.at(i, j).template b_transposed<T>());
      mma(beyond, erased_[i], shared.n.at(i, j).template b_transposed<T>());
    }
    const OperandB<T> p = shared.p.at(j, j).template b_transposed<T>(),
                      n = shared.n.at(j, j).template b_transposed<T>();
    const Accumulator d_o = to_accumulator(stored_d_o);
    Ladder ladder(shared.values.gates, 16 * j, 16 * warp_index());
    mma(result, stored_d_o, at_level(p, -1));
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      Accumulator part{};
      mma(part, to_a<T>(d_o * ladder.in), at_level(p, level));
      mma(part, to_a<T>(erased * ladder.in), at_level(n, level));
      add_product(result, ladder.out, part);
      ladder.climb(level);
    }
    add_product(result, ladder.out, beyond);
    from_state = from_state * ladder.out * to_end_;
    d_o_[j] = to_a<T>(d_o * ladder.in);
    erased_[j] = to_a<T>(erased * ladder.in);
    totals_[j] = ladder.whole();
    to_end_ = to_end_ * totals_[j];
    return result;
  }

  // Over the blocks gathered so far.
  FLA_DEVICE float decay(int half) const { return to_end_.x[2 * half]; }

 private:
  OperandA<T> d_o_[kSide], erased_[kSide];
  Accumulator totals_[kSide], to_end_ = by_row(1.0F, 1.0F);
};

// Leaves dv in the tile of o, and dg in that of the gates.
template <class T>
FLA_DEVICE void value_gradients(KeySums<T>& sums, GradientShared<T>& shared) {
  ValueTiles<T>& tiles = shared.values;
  const int channel = 16 * warp_index();
  Accumulator(&blocks)[kSide] = sums.read.sums;  // R, then dg less its constant
  add_earlier_tokens<false>(blocks, shared.n, tiles.gates, tiles.v);

  LaterTokens<T> later;
  float running[2] = {}, constant[2] = {};
#pragma unroll
  for (int j = kSide - 1; j >= 0; --j) {
    const Accumulator v = to_accumulator(load_a_transposed(tiles.v, 16 * j, channel));
    const Accumulator minus_beta = broadcast_columns(shared.beta + 16 * j) * -1.0F;
    const OperandA<T> d_o = load_a_transposed(tiles.d_o, 16 * j, channel);
    subtract_from_dbeta(shared.dbeta[warp_index()] + 16 * j, v * blocks[j]);
    Accumulator dv = later.gather(shared, j, sums.written[j], d_o, v * minus_beta);
    Accumulator dg = to_accumulator(d_o) * to_accumulator(load_a_transposed(tiles.o, 16 * j, channel));
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      const float as_reader = minus_beta.x[e] * blocks[j].x[e];
      dg.x[e] += v.x[e] * (as_reader - dv.x[e]);
      dv.x[e] += as_reader;
      constant[row_half(e)] += v.x[e] * sums.written[j].x[e];
    }
    store_block_transposed(tiles.o, 16 * j, channel, to_a<T>(dv));
    sum_to_end(dg, running);
    blocks[j] = dg;
  }

#pragma unroll
  for (int half = 0; half < 2; ++half)
    constant[half] = warp_sum<4>(constant[half] + later.decay(half) * sums.carried[half]);
#pragma unroll
  for (int i = 0; i < kSide * Accumulator::kSize; ++i) {
    const int j = i / Accumulator::kSize, e = i % Accumulator::kSize;
    float& gate = tiles.gates(16 * j + Accumulator::column(e), channel + Accumulator::row(e));
    gate = gate < kDeadGate ? 0.0F : blocks[j].x[e] + constant[row_half(e)];
  }
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 3)
    gradient_kernel(const __grid_constant__ OjaGradientParams p) {
  auto& shared = shared_memory<GradientShared<T>>();
  const Record record(p.size);
  if (record.idle()) return;
  fetch<kChunkThreads>(shared.p, p.forward.weights[record.index]);
  fetch<kChunkThreads>(shared.beta, p.factors.solvers[record.index].beta);
  as_vector<float2>(shared.dbeta[warp_index()] + 2 * lane_index()) = {0.0F, 0.0F};

#pragma unroll 1
  for (int panel = 0; panel < p.size.x_panels; ++panel) {
    KeySums<T> sums;
    sum_over_keys(sums, shared, p, record, panel);
    ValueTiles<T>& tiles = shared.values;
    load_tile<kChunkThreads>(tiles.gates, record.of(p.gates, panel), pinned(thread_index()));
    load_tile<kChunkThreads>(tiles.v, record.of(p.v, panel), pinned(thread_index()));
    load_tile<kChunkThreads>(tiles.d_o, record.of(p.d_o, panel), pinned(thread_index()));
    load_tile<kChunkThreads>(tiles.o, record.of(p.o, panel), pinned(thread_index()));
    finish_fetches();
    value_gradients(sums, shared);
    sync_block();
    store_tile<kChunkThreads>(record.of(p.dv, panel), tiles.o, pinned(thread_index()));
    if (p.dgates.present())
      store_tile<kChunkThreads>(record.of(p.dgates, panel), tiles.gates, pinned(thread_index()));
    sync_block();
  }

  if (const int token = thread_index(); token < kChunk) {
    float sum = 0.0F;
    for (const auto& share : shared.dbeta) sum += share[token];
    if (p.beta_rule.is_logit) sum *= p.beta_rule.slope(record.of(p.beta).load(token));
    record.of(p.dbeta).store(token, 0, sum);
  }
}

}  // namespace

void compute_oja_other_gradients(const OjaGradientParams& params, Stream stream) {
  launch(params.v.dtype == DType::kBf16 ? gradient_kernel<Bf16> : gradient_kernel<Fp16>,
         {params.size.records(), kChunkThreads, sizeof(GradientShared<Bf16>)}, stream, params);
}

}  // namespace fla_verify::gpu::chunked
