// What the forward and the backward of scaled_dot_kkt share: the Gram matrix, and its weights.
#pragma once

#include "gpu/device/decay.cuh"
#include "gpu/triangular/chunks.cuh"
#include "gpu/triangular/kkt.h"

namespace fla_verify::gpu {

struct KktParams {
  GlobalTensor k, beta, g, A;
  Sequences sequences;
  int group;  // value heads for each key head

  explicit KktParams(const KktArgs& args)
      : k(args.k),
        beta(args.beta),
        g(args.g),
        A(args.A),
        sequences(args.cu_seqlens, args.k.shape[0], args.k.shape[1]),
        group(beta.rows / k.rows) {}
};

// kkt_direct.cu, which does not invert.
bool suits_direct_kkt(const KktParams& p);
void launch_direct_kkt(const KktParams& p, Stream stream);

template <class T>
using KeyTile = Tile<T, kSquareSize, 256 / sizeof(T)>;

// Adds the tile's first `width` channels to the block rows from `top` on, each from block `first` to the
// diagonal.
template <int kRows, class Keys>
FLA_DEVICE void add_gram(BlockRow (&gram)[kRows], const Keys& keys, int width, int top, int first) {
  if constexpr (std::is_same_v<typename Keys::Element, float>) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int b = 0; b < kSquareBlocks; ++b) {
        if (b < first || b > top + r) continue;
#pragma unroll 1
        for (int c = 0; c < width; c += 4) {
#pragma unroll
          for (int i = 0; i < Accumulator::kSize; ++i) {
            const float4 x = as_vector<float4>(keys.at(16 * (top + r) + Accumulator::row(i), c));
            const float4 y = as_vector<float4>(keys.at(16 * b + Accumulator::column(i), c));
            gram[r][b].x[i] += (x.x * y.x + x.y * y.y) + (x.z * y.z + x.w * y.w);
          }
        }
      }
    }
  } else {
#pragma unroll 1
    for (int c = 0; c < width; c += 16) {
      OperandA<typename Keys::Element> own[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) own[r] = load_a(keys, 16 * (top + r), c);
#pragma unroll
      for (int b = 0; b < kSquareBlocks; ++b) {
        if (b < first || b >= top + kRows) continue;
        const auto other = load_b(keys, 16 * b, c);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if (b <= top + r) mma(gram[r][b], own[r], other);
        }
      }
    }
  }
}

// The Gram matrix, by a block whose warps each have kRows block rows, one tile of channels at a time. On
// return no warp reads the tile any more.
template <int kRows, class Keys>
FLA_DEVICE void find_gram(BlockRow (&gram)[kRows], Keys& tile, const GlobalMatrix& keys, int first = 0) {
  constexpr int kWarps = kSquareBlocks / kRows;
#pragma unroll
  for (int i = 0; i < kRows * kSquareBlocks; ++i) gram[i / kSquareBlocks][i % kSquareBlocks] = {};
#pragma unroll 1
  for (int channel = 0; channel < keys.columns; channel += Keys::kColumns) {
    load_tile<kWarps * kWarpSize>(tile, keys.from(0, channel));
    commit_copies();
    wait_copies();
    sync_block();
    add_gram(gram, tile, min(keys.columns - channel, int{Keys::kColumns}), warp_index() % kWarps * kRows,
             first);
    sync_block();
  }
}

// One value head's gates and betas, on their way to a warp.
struct HeadInputs {
  StoredPair gates, beta;

  FLA_DEVICE HeadInputs(const KktParams& p, const TokenRange& tokens, int head)
      : gates(p.g.tokens(tokens, head)), beta(p.beta.tokens(tokens, head)) {}
};

// The same in shared memory.
struct HeadWeights {
  GateSums gates;
  float beta[kSquareSize];

  // By one warp. A barrier must come before they are used.
  FLA_DEVICE void fill(const KktParams& p, const HeadInputs& in) {
    as_vector<float2>(beta + 2 * lane_index()) = {in.beta.get(0, p.beta.dtype), in.beta.get(1, p.beta.dtype)};
    if (p.g.present()) gates.fill(in.gates.get(0, p.g.dtype), in.gates.get(1, p.g.dtype));
  }

  // These two turn block (row, column) of the Gram matrix into that of A.
  FLA_DEVICE void decay(Accumulator& block, int row, int column) const {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i)
      block.x[i] *= gates.decay(16 * row + Accumulator::row(i), 16 * column + Accumulator::column(i));
  }

  FLA_DEVICE void weigh(Accumulator& block, int row, int column) const {
    scale_rows(block, {beta[16 * row + lane_row(0)], beta[16 * row + lane_row(1)]});
    if (row == column) keep_strictly_lower(block);
  }
};

}  // namespace fla_verify::gpu
