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

namespace fla_verify::gpu::path {

// The shared memory of a block of one warpgroup.
template <class T, int kPanels>
struct Factors {
  struct Columns {
    Sheet<Fine<T>> w, k, u;
  };

  Sheet<Fine<T>> c;
  Columns panels[kPanels];

  // W W^T, or W K^T.
  FLA_DEVICE void dots_with_w(Strip& dots, Sheet<Fine<T>> Columns::* other) {
    clear(dots);
#pragma unroll 1
    for (int i = 0; i < kPanels; ++i) add_product(dots, panels[i].w, transpose(panels[i].*other));
  }

  // Leaves N in `inverse`, unless that starts at the last panel's U. `loaded` is called once the inputs are
  // in.
  template <class Loaded>
  FLA_DEVICE void build(const Problem& p, const Place& at, Square& inverse, Loaded loaded) {
    const TokenRange tokens = at.tokens(at.block);
    const GlobalMatrix beta = p.beta.tokens(tokens, at.head);
    const float steps[2] = {beta.load(strip_row(0)), beta.load(strip_row(1))};
    const float lane_steps[2] = {beta.load(lane_index()), beta.load(kWarpSize + lane_index())};
#pragma unroll 1
    for (int i = 0; i < kPanels; ++i) {
      Strip w, keys;
      read_panel<float>(w, p.w.tokens(tokens, at.head), i);
      read_panel<T>(keys, p.k.tokens(tokens, at.head), i);
      assign(panels[i].w, w);
      assign(panels[i].k, keys);
    }
    share_sheets();
    loaded();

    Strip strip;
    dots_with_w(strip, &Columns::k);
    keep_lower(strip, -1);
    assign(c, strip);
    dots_with_w(strip, &Columns::w);
    scale_rows(strip, steps);
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) store_block(inverse, first_strip_row(), 16 * n, strip[n]);
    share_sheets();
    invert_in_place<true>(inverse, [] { sync_block(); });

    for_each_element([&](int n, int i, int row, int column) {
      strip[n].x[i] = -inverse(row, column) * shuffle(lane_steps[n / 2], column % kWarpSize);
    });
    Operand<Fine<T>> solver;
    assign(solver, strip);
    sync_block();
#pragma unroll 1
    for (int i = 0; i < kPanels; ++i) {
      clear(strip);
      add_product(strip, solver, panels[i].w);
      assign(panels[i].u, strip);
    }
    clear(strip);
    add_product(strip, solver, c);
    replace(c, strip);
  }
};

}  // namespace fla_verify::gpu::path
