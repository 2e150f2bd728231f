// What the Based kernels share. With  a_ij = 1 + s_ij + s_ij^2 / 2,  every result is a sum over the other
// side:
//
//   o_i, z_i = sum_{j <= i} a_ij [v_j, 1]            dq_i = sum_{j <= i} ds_ij k_j
//   dv_j     = sum_{i >= j} a_ij r_i do_i            dk_j = sum_{i >= j} ds_ij q_i
//
//   ds_ij = scale (1 + s_ij) r_i (do_i.v_j + e_i)
//   r_i = 1 / (z_i + eps),  e_i = dz_i / r_i - do_i.o_i;   without use_norm,  r_i = 1,  e_i = dz_i.
//
// Near pairs are evaluated directly. All the other tokens on one side act through a state, the sum of their
// features times their values. fused.cu does both in one kernel where it can. Otherwise states.cu stores the
// state at the edge of every segment, and segments.cu goes on from there.
#pragma once

#include "gpu/based/moments.cuh"
#include "gpu/based/range.cuh"
#include "gpu/device/sequences.cuh"

namespace fla_verify::gpu::based_attention {

inline constexpr int kChunk = 64;
inline constexpr float kEpsilon = 1e-6F;

// Of a chunk's tokens, the first of the 16 that this warp has.
FLA_DEVICE int first_row() { return warp_index() % 4 * 16; }

template <class T>
inline constexpr int kSegmentOf = kPiecesOf<T> == 1 ? 256 : 128;

// For one tile of 64 value columns, with the features' weights applied.
template <int kPieces>
struct State {
  Bf16 values[kPieces][kFeatures * kTileWidth];  // sum of phi(k) v,  or of r phi(q) do
  Moments moments;
};

struct Weights {
  float r, e;
};

// Chunks of the other side, in shared memory.
template <int kPieces, int kChunks, class Piece = Bf16>
struct Others {
  SwizzledTile<Piece, kChunks * kChunk> w[kPieces];
  SwizzledTile<Piece, kChunks * kChannels> y[kPieces];  // transposed; 16 rows for each chunk
  float r[kChunks * kChunk], e[kChunks * kChunk];       // in reverse
};

enum class Pass { kOutput, kQueryGradient, kKeyGradients };

// One direction of the sums. The other side is (k, v) going forward, and (q, do) in reverse.
struct Sweep {
  Sequences sequences;
  GlobalTensor other, other_values;
  int heads;  // H
  int group;  // HQ / H
  int tiles;  // of value columns
  float scale;
  Weights* weights;  // [tile, B, HQ, T], for the backward; the segment kernels use one tile
  void* states;      // [boundary, H, tile]
  Peaks* peaks;      // null unless the fused kernels have gone first

  // Whether the segment kernels have nothing to do. A whole warp asks.
  FLA_DEVICE bool is_done() const { return peaks != nullptr && peaks->suit_fusion(scale); }

  FLA_HOST_DEVICE int64_t batch() const { return sequences.packed() ? 1 : sequences.count; }

  FLA_DEVICE Weights* weights_of(const TokenRange& range, int query_head, int tile = 0) const {
    const int64_t row = tile * batch() + range.batch;
    return weights + (row * heads * group + query_head) * sequences.tokens + range.begin;
  }

  // Numbers the points `offset` tokens into a sequence, a positive multiple of `spacing`. They are at least
  // `spacing` apart, also across sequences, so short sequences cost no memory.
  FLA_DEVICE int64_t boundary(const TokenRange& whole, int offset, int spacing, int head, int tile) const {
    const int64_t token = int64_t{whole.batch} * sequences.tokens + whole.begin + offset;
    return ((token / spacing - 1) * heads + head) * tiles + tile;
  }

  // The state at the start of a segment, from the second on.
  template <class T>
  FLA_DEVICE auto& state(const TokenRange& whole, int segment, int head, int tile) const {
    return static_cast<State<kPiecesOf<T>>*>(
        states)[boundary(whole, segment * kSegmentOf<T>, kSegmentOf<T>, head, tile)];
  }
};

// A long sequence's states are summed by several blocks, each over a span of segments.
struct Spans {
  static constexpr int kFloats = 34 * 3 * kWarpgroupSize;  // one span's total

  int segments;
  float* totals;  // [boundary, H, tile, kFloats]; null if no sequence has a second span
};

// The tensors of the side that a segment kernel writes. Those that it does not use are absent.
struct Own {
  GlobalTensor x, values;  // q and do, or k and v
  GlobalTensor o, z, dz;   // o stands for dv in reverse
  GlobalTensor dx;
  bool use_norm;
};

// The tokens of one head, in a tensor whose type is known.
template <class T>
FLA_DEVICE GlobalMatrix tokens_as(GlobalTensor tensor, const TokenRange& range, int head) {
  tensor.dtype = kDTypeOf<T>;
  return tensor.tokens(range, head);
}

void launch_states(DType dtype, const Sweep& sweep, const Spans& spans, bool reverse, Stream stream);
void launch_segments(DType dtype, Pass pass, const Sweep& sweep, const Own& own, Stream stream);

}  // namespace fla_verify::gpu::based_attention
