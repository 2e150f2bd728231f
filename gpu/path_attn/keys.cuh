// The factors of one block of 64 tokens, with rows Q, K, W and B = diag(beta):
//
//   N = (I + strict(B W W^T))^-1        Z = strict(W K^T)
//   U = -N B W                          C = -N B Z
//
// With Y = lower(Q W^T), the scores within the block are Q K^T + Y C. The queries at its left edge are Q + Y
// U, the keys at its right edge K + C^T W, and its transform is P = I + W^T U.
//
// All factors are Fine, since every later query passes through P.
#pragma once

#include "gpu/path_attn/problem.cuh"
#include "gpu/path_attn/product.cuh"
#include "gpu/triangular/inverse.cuh"

namespace fla_verify::gpu::path_attention {

// The shared memory of a block of one warpgroup.
template <class T, int kTiles>
struct Factors {
  SquareTile<Fine<T>> c, w[kTiles], u[kTiles];

  // K waits in U's place.
  FLA_DEVICE SquareTile<Exact<T>>& keys(int tile) { return reinterpret_cast<SquareTile<Exact<T>>&>(u[tile]); }

  // `inverse` may start at the last tile of U. `loaded` is called once the inputs are in, and `inverted` with
  // the warp's rows of N, once `inverse` is free.
  template <class Loaded, class Inverted>
  FLA_DEVICE void build(const Problem& p, const Place& at, Square& inverse, Loaded loaded,
                        Inverted inverted) {
    const TokenRange tokens = at.tokens(at.block);
    const GlobalMatrix beta = p.beta.tokens(tokens, at.head);
    const float steps[2] = {beta.load(fragment_row(0)), beta.load(fragment_row(1))};
    const float lane_steps[2] = {beta.load(lane_index()), beta.load(kWarpSize + lane_index())};
#pragma unroll 1
    for (int i = 0; i < kTiles; ++i) {
      start_read_as<T>(keys(i), p.k.tokens(tokens, at.head), i);
      start_read_as<float>(w[i], p.w.tokens(tokens, at.head), i);
    }
    share_tiles();

    Fragment z, fragment;
    Products<T>::begin();
#pragma unroll
    for (int i = 0; i < kTiles; ++i) start_product(z, w[i], transpose(keys(i)), i > 0);
    start_head_dots<kTiles>(fragment, w, w);
    Products<T>::commit();
    loaded();
    Products<T>::wait(z, fragment);
    keep_lower(z, -1);
    sync_warp();
    assign(c, z);
    publish_tiles();
    scale_rows(fragment, steps);
    sync_block();
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) store_block(inverse, first_fragment_row(), 16 * n, fragment[n]);
    sync_warp();
    invert_block_row<true>(fragment, inverse, 0, [] { sync_block(); });
    sync_block();
    inverted(fragment);

    for_each_element([&](int n, int i, int, int column) {
      fragment[n].x[i] *= -shuffle(lane_steps[n / 2], column % kWarpSize);
    });
    Operand<Fine<T>> solver;
    assign(solver, fragment);
#pragma unroll 1
    for (int i = 0; i < kTiles; ++i) {
      clear(fragment);
      add_product(fragment, solver, w[i]);
      assign(u[i], fragment);
    }
    clear(fragment);
    add_product(fragment, solver, c);
    replace(c, fragment);
  }
};

}  // namespace fla_verify::gpu::path_attention
