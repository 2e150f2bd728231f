// The l2 norms of q and k, as one factor r = 1 / sqrt(sum(x^2) + 1e-6) for each token. The factor kernels
// find them, and every kernel applies them to tiles that it has loaded anyway.
#pragma once

#include "gpu/device/rows.cuh"
#include "gpu/recurrences/chunked/token_tile.cuh"
#include "gpu/recurrences/preprocess/tokens.cuh"

namespace fla_verify::gpu::chunked {

// 1 for a tensor that is used as it is given.
struct alignas(16) Norms {
  float keys[kChunk], queries[kChunk];
};

// The functions that follow take a warp's 16 tokens, whose sums of squares are the diagonal of X X^T.
template <class T>
FLA_DEVICE void add_squares(Accumulator& gram, const OperandA<T>& x) {
  mma(gram, x, to_b(x));
}

template <class T>
FLA_DEVICE void add_squares(Accumulator& gram, const TokenTile<T>& tile) {
#pragma unroll
  for (int c = 0; c < kSide; ++c) add_squares(gram, get_block(tile, warp_in_group(), c));
}

FLA_DEVICE void put_norms(float (&norms)[kChunk], const Accumulator& gram, bool normalized) {
  const int row = Accumulator::row(0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float squares = row % 2 == 0 ? gram.x[6 * half] : gram.x[6 * half + 1];
    const float norm = normalized ? fast_exp2(-0.5F * fast_log2(squares + kNormEpsilon)) : 1.0F;
    if (row / 2 == lane_index() % 4) norms[16 * warp_in_group() + row + 8 * half] = norm;
  }
}

// Of k and q, from a chunk in global memory. One that has no norm is an empty matrix. The order of the
// channels does not matter, so a lane takes whole vectors.
template <class T>
FLA_DEVICE void find_norms(Norms& norms, const GlobalMatrix (&chunks)[2]) {
  constexpr int kRuns = 4, kRun = 32;
  const int first_row = 16 * warp_in_group(), columns = max(chunks[0].columns, chunks[1].columns);
  const auto in_vectors = [](const GlobalMatrix& x) { return x.columns == 0 || has_whole_vectors(x); };
  Accumulator grams[2] = {};
  if (in_vectors(chunks[0]) && in_vectors(chunks[1])) {
    Accumulator upper[2] = {}, lower[2] = {};
#pragma unroll 1
    for (int first = lane_index() % 4 * 8; first / kRun * kRun < columns; first += kRuns * kRun) {
      uint4 vectors[2][kRuns][2];  // all on their way at once
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const GlobalMatrix& x = chunks[i / 2];
        const int row = first_row + lane_row(i % 2);
        const T* data = reinterpret_cast<T*>(x.data) + row * x.row_stride + first;
#pragma unroll
        for (int run = 0; run < kRuns; ++run)
          vectors[i / 2][run][i % 2] =
              x.contains(row, first + kRun * run) ? as_vector<uint4>(data + kRun * run) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          // A vector is both halves of the left factor as it is, so no load has to be waited for early.
          const uint4& v = vectors[i % 2][i / 2][half];
          mma_16x8x16<T>(upper[i % 2].x + 4 * half, {v.x, v.y, v.z, v.w}, v.x, v.z);
          mma_16x8x16<T>(lower[i % 2].x + 4 * half, {v.x, v.y, v.z, v.w}, v.y, v.w);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int n = i / 4, half = i / 2 % 2, e = 4 * half + i % 2;
      grams[n].x[6 * half + i % 2] = upper[n].x[e] + lower[n].x[e + 2];
    }
  } else {
#pragma unroll 1
    for (int column = 0; column < columns; column += 16) {
#pragma unroll
      for (int n = 0; n < 2; ++n) add_squares(grams[n], load_operand<T>(chunks[n], first_row, column));
    }
  }
  put_norms(norms.keys, grams[0], chunks[0].columns > 0);
  put_norms(norms.queries, grams[1], chunks[1].columns > 0);
}

// In place, and rounded again. A warp takes its 16 channels of every token; other warps need a barrier.
template <class T>
FLA_DEVICE void normalize_tile(TokenTile<T>& tile, const float* norms) {
  const int channels = warp_in_group();
  OperandA<T> blocks[kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i) blocks[i] = get_block<true>(tile, i, channels);
  sync_warp();
#pragma unroll
  for (int i = 0; i < kSide; ++i)
    put_block<true>(tile, i, channels,
                    to_a<T>(to_accumulator(blocks[i]) * broadcast_columns(norms + 16 * i)));
  publish_tiles();
  sync_warp();
}

// The most tiles of a gradient that the gradient kernels take back through its norm.
inline constexpr int kPulledTiles = 2;

// With y = r x, dx = r (dy - r^2 (dy . x) x). A warp makes that for its 16 tokens. All three are functions
// from a tile's number to the tile, and dx may be either of the others.
FLA_DEVICE void pull_through_norm(auto dy, auto x, auto dx, const float* norms) {
  const int warp = warp_in_group(), row = Accumulator::row(0);
  Accumulator products{};
#pragma unroll 1
  for (int tile = 0; tile < kPulledTiles; ++tile) {
#pragma unroll
    for (int c = 0; c < kSide; ++c)
      mma(products, get_block(dy(tile), warp, c), to_b(get_block(x(tile), warp, c)));
  }
  float r[2], along[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float dot =
        shuffle(row % 2 == 0 ? products.x[6 * half] : products.x[6 * half + 1], 4 * row + row / 2);
    r[half] = norms[16 * warp + row + 8 * half];
    along[half] = -dot * r[half] * r[half] * r[half];
  }
#pragma unroll 1
  for (int tile = 0; tile < kPulledTiles; ++tile) {
    Accumulator blocks[kSide];
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      blocks[c] = to_accumulator(get_block(dy(tile), warp, c)) * by_row(r[0], r[1]);
      add_product(blocks[c], to_accumulator(get_block(x(tile), warp, c)), by_row(along[0], along[1]));
    }
    sync_warp();
#pragma unroll
    for (int c = 0; c < kSide; ++c) put_block(dx(tile), warp, c, to_a<Bf16>(blocks[c]));
  }
}

}  // namespace fla_verify::gpu::chunked
