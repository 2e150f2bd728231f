// What the sweeps of gradients.cu start from: their shared memory, and a warp's sums and operands for its 16
// channels of X, as [channel, token].
#pragma once

#include "gpu/device/fold.cuh"
#include "gpu/device/rows.cuh"
#include "gpu/recurrences/chunked/beta_gradient.cuh"
#include "gpu/recurrences/chunked/readout.cuh"

namespace fla_verify::gpu::chunked {

enum Weights { kP, kN };

// What the sweeps of one chunk share, beside its tiles.
template <class T>
struct SweepShared {
  Triangle weights[2];
  TraceScaling forward, reverse;
  Norms norms;
  float ones[kChunk];  // the norms of a tensor that has none
  float beta[kChunk];
  float own_terms[kChunk];  // N's diagonal
  ChannelGates gate_parameters;
  float dbeta[2 * kSide][kChunk];  // each warp's share
  float largest[kSide];            // of each warp's weights
  float weight_scale_factor;

  static FLA_DEVICE float scale_factor(const float& stored) { return kNeedsScaling<T> ? stored : 1.0F; }

  FLA_DEVICE void clear_dbeta() {
    as_vector<float2>(dbeta[warp_index()] + 2 * lane_index()) = {0.0F, 0.0F};
    sync_warp();
  }

  // Of the warp's 16 tokens, as content_gradient returns them.
  FLA_DEVICE void add_to_dbeta(float dot) {
    const int token = 16 * own_block_row() + Accumulator::row(0) + 4 * (lane_index() & 2);
    if (lane_index() % 2 == 0) dbeta[warp_index()][token] += dot;
    sync_warp();
  }
};

// A warp's sums over Y, for its 16 channels of X.
template <class T, bool kCorrects>
struct ContentSums {
  Fragment probed = {};   // (B M)^T
  Fragment read = {};     // (D M)^T
  Fragment written = {};  // (U dM)^T
  Accumulator carried{};  // M^T dM, whose diagonal is colsum(M dM)

  // These two take one tile of Y.
  FLA_DEVICE void start(const TokenTile<T>& b, const Square& u, const Square& d, const Square& memory,
                        const Square& dmemory, bool add) {
    start_recall<T>(probed, b, memory, add);
    if constexpr (kCorrects) start_recall<T>(read, d, memory, add);
    start_recall<T>(written, u, dmemory, add);
  }

  FLA_DEVICE void add_carried(const Square& memory, const Square& dmemory) {
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
      mma(carried, memory.at(k, own_block_row()).template a_transposed<T>(),
          dmemory.at(k, own_block_row()).template b_transposed<T>());
    }
  }

  // From the traces' scale factors to that of the weights. It also applies the scale.
  FLA_DEVICE void finish(const SweepShared<T>& shared, float scale) {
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
    float shares[2] = {};
    add_diagonal(shares, carried);
    return shares[half];
  }
};

// A warp's channels of X or of A, whose tile lacks the l2 norm.
template <class T>
struct WarpChannels {
  const TokenTile<T>& tile;
  const float* norms;
  bool normalized;

  FLA_DEVICE OperandA<T> given(int block) const { return get_block<true>(tile, block, own_block_row()); }
  FLA_DEVICE Accumulator at(int block, float factor = 1.0F) const {
    return to_accumulator(given(block)) * (broadcast_columns(norms + 16 * block) * factor);
  }
  FLA_DEVICE OperandA<T> rounded(int block) const { return normalized ? to_a<T>(at(block)) : given(block); }
};

// Each lane gets one token's.
FLA_DEVICE float sum_over_channels(const Accumulator& block) {
  const float* x = block.x;
  float sums[] = {x[0] + x[2], x[1] + x[3], x[4] + x[6], x[5] + x[7]};
  fold_lanes<4, 16, 4>(sums);
  return sums[0];
}

// All that a warp's sweeps up and down the chunk start from.
template <class T, bool kCorrects>
struct SweepInputs {
  ContentSums<T, kCorrects>& sums;
  SweepShared<T>& shared;
  WarpChannels<T> x, a;

  FLA_DEVICE Accumulator minus_beta(int block) const {
    return broadcast_columns(shared.beta + 16 * block) * -1.0F;
  }

  // X . R of these blocks of tokens, each from sum_over_channels.
  template <int kBlocks>
  FLA_DEVICE void subtract_from_dbeta(const float (&dots)[kBlocks], int first = 0) const {
    const int lane = lane_index(), token = Accumulator::column(0) + (lane & 8) / 8 + (lane & 16) / 2;
    if ((lane & 4) != 0) return;
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) shared.dbeta[warp_index()][16 * (first + n) + token] -= dots[n];
  }
};

}  // namespace fla_verify::gpu::chunked
