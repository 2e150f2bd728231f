// What the forward and the backward of scaled_dot_kkt share: a warp's rows of the Gram matrix, and their
// weights.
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

template <class T>
using KeyTile = Tile<T, kSquareSize, 256 / sizeof(T)>;

// gram[b] += K[own rows] K[block b]^T over the tile's first `width` channels, for b from `first` to the
// diagonal.
template <class Keys>
FLA_DEVICE void add_gram(BlockRow& gram, const Keys& keys, int width, int first) {
  const int warp = warp_index();
  if constexpr (std::is_same_v<typename Keys::Element, float>) {
#pragma unroll
    for (int b = 0; b < kSquareBlocks; ++b) {
      if (b < first || b > warp) continue;
      for (int c = 0; c < width; c += 4) {
#pragma unroll
        for (int i = 0; i < Accumulator::kSize; ++i) {
          const float4 x = as_vector<float4>(keys.at(16 * warp + Accumulator::row(i), c));
          const float4 y = as_vector<float4>(keys.at(16 * b + Accumulator::column(i), c));
          gram[b].x[i] += (x.x * y.x + x.y * y.y) + (x.z * y.z + x.w * y.w);
        }
      }
    }
  } else {
#pragma unroll 2
    for (int c = 0; c < width; c += 16) {
      const auto own = load_a(keys, 16 * warp, c);
#pragma unroll
      for (int b = 0; b < kSquareBlocks; ++b) {
        if (b >= first && b <= warp) mma(gram[b], own, load_b(keys, 16 * b, c));
      }
    }
  }
}

// What a thread needs of one value head: the betas of its two rows, and in warp 0 two gates.
struct HeadScalars {
  float beta[2], gate[2];
};

// Two rows of a column that has at least one. Both loads start before either is converted: one after the
// other, they would cost the block a second trip to memory.
FLA_DEVICE void load_two(float (&values)[2], const GlobalMatrix& column, int first, int second) {
  with_type(column.dtype, [&]<class T>(T) {
    const T* data = reinterpret_cast<const T*>(column.data);
    const T a = data[min(first, column.rows - 1) * column.row_stride];
    const T b = data[min(second, column.rows - 1) * column.row_stride];
    values[0] = to_float(a);
    values[1] = to_float(b);
  });
  if (first >= column.rows) values[0] = 0.0F;
  if (second >= column.rows) values[1] = 0.0F;
}

FLA_DEVICE HeadScalars load_scalars(const KktParams& p, const TokenRange& tokens, int head) {
  const int row = 16 * warp_index() + Accumulator::row(0);
  HeadScalars scalars{};
  if (p.g.present() && warp_index() == 0)
    load_two(scalars.gate, p.g.tokens(tokens, head), 2 * lane_index(), 2 * lane_index() + 1);
  load_two(scalars.beta, p.beta.tokens(tokens, head), row, row + 8);
  return scalars;
}

// Turns block b of the warp's rows of the Gram matrix into that block of A.
FLA_DEVICE void weigh(Accumulator& block, int b, const HeadScalars& scalars, const GateSums* gates) {
  if (gates != nullptr) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      block.x[i] *= gates->decay(16 * warp_index() + Accumulator::row(i), 16 * b + Accumulator::column(i));
    }
  }
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) {
    const bool below = b < warp_index() || Accumulator::column(i) < Accumulator::row(i);
    block.x[i] = below ? scalars.beta[i / 2 % 2] * block.x[i] : 0.0F;
  }
}

// The Gram matrix, one tile of channels at a time. `meanwhile` runs while the first tile is on its way. On
// return no warp reads the tile any more.
template <class Keys, class Meanwhile>
FLA_DEVICE void find_gram(BlockRow& gram, Keys& tile, const GlobalMatrix& keys, int first,
                          Meanwhile meanwhile) {
#pragma unroll
  for (int b = 0; b < kSquareBlocks; ++b) gram[b] = {};
#pragma unroll 1
  for (int channel = 0; channel < keys.columns; channel += Keys::kColumns) {
    load_tile<kSquareThreads>(tile, keys.from(0, channel));
    commit_copies();
    if (channel == 0) meanwhile();
    wait_copies();
    sync_block();
    add_gram(gram, tile, min(keys.columns - channel, int{Keys::kColumns}), first);
    sync_block();
  }
}

// The head's gate sums, or null if there are no gates. No warp may still be reading the previous ones.
FLA_DEVICE const GateSums* sum_gates(GateSums& gates, const KktParams& p, const HeadScalars& scalars) {
  if (!p.g.present()) return nullptr;
  if (warp_index() == 0) gates.fill(scalars.gate[0], scalars.gate[1]);
  sync_block();
  return &gates;
}

}  // namespace fla_verify::gpu
