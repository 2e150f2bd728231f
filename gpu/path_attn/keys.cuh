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

// The shared memory of a block of one warpgroup. Only as many panels exist as the head has.
template <class T>
struct Factors {
  struct Columns {
    Sheet<Fine<T>> w, k, u;
  };

  union {
    Square inverse;             // N, once `build` returns
    Sheet<Fine<T>> scratch[2];  // the caller's, when it is done with N
  };
  Sheet<Fine<T>> c;

  static size_t bytes(int panels) { return sizeof(Factors) + panels * sizeof(Columns); }
  FLA_DEVICE Columns& panel(int index) { return reinterpret_cast<Columns*>(this + 1)[index]; }

  // W W^T, or W K^T.
  FLA_DEVICE void dots_with_w(Strip& dots, Sheet<Fine<T>> Columns::* other, int panels) {
    clear(dots);
#pragma unroll 1
    for (int i = 0; i < panels; ++i) add_product(dots, panel(i).w, transpose(panel(i).*other));
  }

  FLA_DEVICE void build(const Problem& p, const Place& at) {
    const TokenRange tokens = at.tokens(at.block);
    const GlobalMatrix beta = p.beta.tokens(tokens, at.head);
    const float steps[2] = {beta.load(strip_row(0)), beta.load(strip_row(1))};
    const float lane_steps[2] = {beta.load(lane_index()), beta.load(kWarpSize + lane_index())};
    Strip strip;
#pragma unroll 1
    for (int i = 0; i < p.panels; ++i) {
      Strip keys;
      read_panel<float>(strip, p.w.tokens(tokens, at.head), i);
      read_panel<T>(keys, p.k.tokens(tokens, at.head), i);
      assign(panel(i).w, strip);
      assign(panel(i).k, keys);
    }
    share_sheets();

    dots_with_w(strip, &Columns::k, p.panels);
    keep_lower(strip, -1);
    assign(c, strip);
    dots_with_w(strip, &Columns::w, p.panels);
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
#pragma unroll 1
    for (int i = 0; i < p.panels; ++i) {
      clear(strip);
      add_product(strip, solver, panel(i).w);
      assign(panel(i).u, strip);
    }
    clear(strip);
    add_product(strip, solver, c);
    replace(c, strip);
  }
};

}  // namespace fla_verify::gpu::path
