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

  FLA_DEVICE void dots_with_w(Fragment& dots, const SquareTile<Fine<T>>* other) {
    clear(dots);
#pragma unroll 1
    for (int i = 0; i < kTiles; ++i) add_product(dots, w[i], transpose(other[i]));
  }

  // Leaves N in `inverse`, unless that starts at the last tile of U. `loaded` is called once the inputs are
  // in. K waits in U's place.
  template <class Loaded>
  FLA_DEVICE void build(const Problem& p, const Place& at, Square& inverse, Loaded loaded) {
    const TokenRange tokens = at.tokens(at.block);
    const GlobalMatrix beta = p.beta.tokens(tokens, at.head);
    const float steps[2] = {beta.load(fragment_row(0)), beta.load(fragment_row(1))};
    const float lane_steps[2] = {beta.load(lane_index()), beta.load(kWarpSize + lane_index())};
#pragma unroll 1
    for (int i = 0; i < kTiles; ++i) {
      Fragment directions, keys;
      read_tile<float>(directions, p.w.tokens(tokens, at.head), i);
      read_tile<T>(keys, p.k.tokens(tokens, at.head), i);
      assign(w[i], directions);
      assign(u[i], keys);
    }
    share_tiles();
    loaded();

    Fragment fragment;
    dots_with_w(fragment, u);
    keep_lower(fragment, -1);
    assign(c, fragment);
    dots_with_w(fragment, w);
    scale_rows(fragment, steps);
    sync_block();
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) store_block(inverse, first_fragment_row(), 16 * n, fragment[n]);
    share_tiles();
    invert_in_place<true>(inverse, [] { sync_block(); });

    for_each_element([&](int n, int i, int row, int column) {
      fragment[n].x[i] = -inverse(row, column) * shuffle(lane_steps[n / 2], column % kWarpSize);
    });
    Operand<Fine<T>> solver;
    assign(solver, fragment);
    sync_block();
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
