// The steps of one chunk's gradients that gradients.cu and pipelined_gradients.cu share. The first has the
// formulas.
#pragma once

#include "gpu/recurrences/chunked/anchored_sweeps.cuh"
#include "gpu/recurrences/chunked/epilogue.cuh"
#include "gpu/recurrences/chunked/level_sweeps.cuh"

namespace fla_verify::gpu::chunked {

struct GradientMaps {
  TensorMap x, y, a, b, gates, o, dx, dy, dgates;  // `o` is of either reading

  static GradientMaps of(const Problem& p) {
    const auto map = [&](const GlobalTensor& tensor) { return map_tensor(tensor, p.sequences); };
    return {map(p.x.tensor), map(p.y.tensor), map(p.a.tensor),
            map(p.b.tensor), map(p.gates),    map(p.along_y.present() ? p.along_y : p.along_x),
            map(p.dx),       map(p.dy),       map(p.dgates)};
  }
};

// A warp's row of blocks of B U^T and of D U^T, or one of kParts parts of its columns.
template <class T, bool kCorrects, int kParts>
struct WeightSums {
  static constexpr int kBlocks = kSide / kParts;
  Accumulator p[kBlocks] = {}, n[kBlocks] = {};

  FLA_DEVICE void start(const TokenTile<T>& b, const Square& u, const Square& d, bool add, int part = 0) {
    start_weights<T>(p, b, u, add, kBlocks * part);
    if constexpr (kCorrects) start_weights<T>(n, d, u, add, kBlocks * part);
  }

  // Leaves P and N in shared memory.
  FLA_DEVICE void store(SweepShared<T>& shared, float scale, int part = 0) const {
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
#pragma unroll
    for (int j = 0; kCorrects && !kNeedsScaling<T> && j < kBlocks; ++j) {
      if (kBlocks * part + j == warp_in_group()) put_diagonal(shared.own_terms, n[j]);
    }
    store_lower<true, T>(shared.weights[kP], p, factors[kP], kBlocks * part);
    if constexpr (kCorrects) store_lower<false, T>(shared.weights[kN], n, factors[kN], kBlocks * part);
  }
};

// Makes dy of the warp's 16 tokens in one tile of Y. Returns D . Y of a token, for SweepShared::add_to_dbeta.
template <bool kCorrects, class T>
FLA_DEVICE float content_gradient(const Square& corrections, float scale_factor, const TokenTile<T>& y,
                                  const float* beta, const auto& dy) {
  const int warp = own_block_row(), row = 16 * warp + Accumulator::row(0);
  float dots[2] = {};
#pragma unroll 1
  for (int k = 0; k < kSide; ++k) {
    const Accumulator d = to_accumulator(corrections.at(k, warp).template a_transposed<T>()) * scale_factor;
    if constexpr (kCorrects) {
      add_dots(dots, d, to_accumulator(get_block(y, warp, k)));
      sync_warp();
    }
    dy.put(warp, k, kCorrects ? d * by_row(beta[row], beta[row + 8]) : d);
  }
  if constexpr (kCorrects) fold_lanes<2, 2>(dots);
  return dots[0];
}

// From the sums over Y and the log2 decays `g` of the warp's 16 channels to O, dx and the gradient of the log
// decays. `reading` and `dx` are epilogues.
template <class T, bool kCorrects>
FLA_DEVICE void sweep_chunk(ContentSums<T, kCorrects>& sums, SweepShared<T>& shared, const TokenTile<T>& x,
                            const TokenTile<T>& a, const Problem& p, const Fragment& g, const auto& reading,
                            const auto& dx, Fragment& dg) {
  const auto channels = [&](const TokenTile<T>& given, const float* norms, bool normalized) {
    return WarpChannels<T>{given, normalized ? norms : shared.ones, normalized};
  };
  const SweepInputs<T, kCorrects> in{sums, shared, channels(x, shared.norms.keys, p.x.normalized),
                                     channels(a, shared.norms.queries, p.a.normalized)};
  const auto sweep = [&](auto&& sweeps) {
    sweeps.up([&](int i, const Accumulator& block) {
      if (!kNeedsScaling<T> || p.along_y.present()) reading.template put<true>(i, own_block_row(), block);
    });
    sweeps.down([&](int j, const Accumulator& block) { dx.template put<true>(j, own_block_row(), block); });
    sweeps.gate_gradient(dg);
  };

  sums.finish(shared, p.scale);
  if constexpr (!kNeedsScaling<T>) {
    if (const AnchoredDecays decays(g); can_anchor_sweeps(g, decays)) {
      sweep(AnchoredSweeps(in, decays));
      return;
    }
  }
  Fragment copy_of_g;
  sweep(LevelSweeps(in, g, copy_of_g));
}

// Of a token's beta after its activation, once the warps of kParts warpgroups have swept the chunk.
template <int kParts, class T>
FLA_DEVICE float beta_gradient(const SweepShared<T>& shared, int token) {
  float sum = 0.0F;
#pragma unroll
  for (int warp = 0; warp < kParts * kSide; ++warp) sum += shared.dbeta[warp][token];
  return !kNeedsScaling<T> ? choose_beta_gradient(sum, shared.own_terms[token], shared.beta[token],
                                                  shared.weights[kN], token)
                           : sum;
}

// Starts writing dg, which TileGates::pull_back has left in place of the gates.
FLA_DEVICE void store_gate_gradient(const GateTile& gates, const Problem& p, const TensorMap& map,
                                    const TileCoord& place) {
  if (arrives_narrow(p.gates)) {
    store_tiles<true>(&gates.narrow<Bf16>(), p.dgates, map, place);
  } else if (p.dgates.present()) {
    store_tiles<true>(&gates, p.dgates, map, place);
  }
}

// Returns false, and launches nothing, if that kernel does not serve the problem.
bool find_gradients_pipelined(const Problem& problem, Stream stream);

}  // namespace fla_verify::gpu::chunked
