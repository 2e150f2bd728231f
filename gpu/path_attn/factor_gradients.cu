// The backward of a block's factors (see keys.cuh). The queries' dK, dW, dU and dC are given, and so are dK'
// of the keys at the block's edge and dP of its transform:
//
//   E  = -N^T (dC + W dK'^T)          F = -N^T (dU + W dP)
//   dZ = strict(B E)                  dA = strict(E C^T + F U^T)
//
//   dbeta = row sums of  E * Z + F * W + dA * (W W^T)
//   dw    = dW + U dP^T + C dK' + B F + dZ K + (B dA + dA^T B) W
//   dk    = dK + dK' + dZ^T W
//
// A thread block is one warpgroup, for one block of one head. Every factor is Fine. Shared memory: 96 KB, or
// 144 KB for wide heads.
#include "gpu/path_attn/cotangent_scaling.cuh"
#include "gpu/path_attn/keys.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

// Shared memory starts with this, and the factors follow.
template <class T>
union Scratch {
  Square inverse;
  SquareTile<Fine<T>> squares[2];  // once N has had its last use
};

template <class T, int kTiles>
class FactorGradients {
 public:
  FLA_DEVICE FactorGradients(const Problem& p, const Place& at)
      : p_(p),
        at_(at),
        entry_(p.key_entry(at, at.block)),
        scratch_(tile_memory<Scratch<T>>()),
        f_(*reinterpret_cast<Factors<T, kTiles>*>(&scratch_ + 1)) {}

  FLA_DEVICE void run() {
    f_.build(p_, at_, scratch_.inverse, [&] { prefetch_gradients(); });
    const GlobalMatrix beta = p_.beta.tokens(tokens(), at_.head);
    steps_[0] = beta.load(fragment_row(0));
    steps_[1] = beta.load(fragment_row(1));
    Fragment fragment;
    for_each_element(
        [&](int n, int i, int row, int column) { fragment[n].x[i] = -scratch_.inverse(column, row); });
    assign(solver_, fragment);

    // Loops count to p_.tiles: with a constant, the compiler holds values from step to step and spills.
    through_c();
#pragma unroll 1
    for (int i = 0; i < p_.tiles; ++i) through_u(i);
    through_inverse();
#pragma unroll 1
    for (int i = 0; i < p_.tiles; ++i) write_gradients(i);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_sum<4>(d_beta_[half]) * scale_factor_;
      if (lane_index() % 4 == 0) p_.dbeta.tokens(tokens(), at_.head).store(fragment_row(half), 0, sum);
    }
  }

 private:
  using Columns = typename Factors<T, kTiles>::Columns;

  FLA_DEVICE TokenRange tokens() const { return at_.tokens(at_.block); }
  FLA_DEVICE bool has_later() const { return at_.block + 1 < at_.blocks; }
  FLA_DEVICE SquareTile<Fine<T>>& scratch() { return scratch_.squares[0]; }
  FLA_DEVICE SquareTile<Fine<T>>& dz() { return scratch_.squares[1]; }
  FLA_DEVICE SquareTile<Fine<T>>& scaled_da() { return f_.tiles[0].u; }  // once U has had its last use

  FLA_DEVICE const SquareTile<Fine<T>>& d_transform(int row, int column) const {
    return p_.d_transforms.at<Fine<T>>(entry_)[row * kTiles + column];
  }

  FLA_DEVICE void prefetch_gradients() const {
    prefetch_items(p_.d_c.at(entry_));
    prefetch_items(p_.d_carried_keys.at(entry_), kTiles);
    prefetch_items(p_.d_u.at(entry_), kTiles);
    prefetch_items(p_.d_w.at(entry_), kTiles);
    prefetch_items(p_.d_keys.at(entry_), kTiles);
    if (at_.crossed(0, at_.block)) prefetch_items(&d_transform(0, 0), kTiles * kTiles);
  }

  // x <- -N^T x, and dA += x other^T
  FLA_DEVICE void solve(Fragment& x, const SquareTile<Fine<T>>& other) {
    replace(scratch(), x);
    clear(x);
    add_product(x, solver_, scratch());
    Operand<Fine<T>> solved;
    assign(solved, x);
    add_product(da_, solved, transpose(other));
  }

  FLA_DEVICE void through_c() {
    Fragment e, fragment;
    p_.d_c.at(entry_)->load(e);
#pragma unroll 1
    for (int i = 0; i < p_.tiles && has_later(); ++i) {
      p_.d_carried_keys.at(entry_)[i].load(fragment);
      replace(scratch(), fragment);
      add_product(e, f_.tiles[i].w, transpose(scratch()));
    }
    keep_lower(e, -1);
    solve(e, f_.c);
    keep_lower(e, -1);
    f_.dots_with_w(fragment, &Columns::k);
    add_row_dots(d_beta_, e, fragment);
    scale_rows(e, steps_);
    replace(dz(), e);
  }

  FLA_DEVICE void through_u(int i) {
    Fragment f, dw, w;
    p_.d_u.at(entry_)[i].load(f);
    p_.d_w.at(entry_)[i].load(dw);
#pragma unroll 1
    for (int j = 0; j < p_.tiles && at_.crossed(0, at_.block); ++j) {
      replace(scratch(), d_transform(j, i));
      add_product(f, f_.tiles[j].w, scratch());
      if (j != i) replace(scratch(), d_transform(i, j));
      add_product(dw, f_.tiles[j].u, transpose(scratch()));
    }
    solve(f, f_.tiles[i].u);
    assign(w, f_.tiles[i].w);
    add_row_dots(d_beta_, f, w);
    for_each_element([&](int n, int e, int, int) { dw[n].x[e] += steps_[row_half(e)] * f[n].x[e]; });
    p_.d_w.at(entry_)[i].store(dw);
  }

  FLA_DEVICE void through_inverse() {
    Fragment gram;
    keep_lower(da_, -1);
    f_.dots_with_w(gram, &Columns::w);
    add_row_dots(d_beta_, da_, gram);
    scale_rows(da_, steps_);
    replace(scaled_da(), da_);
  }

  FLA_DEVICE void write_gradients(int i) {
    const Columns& tile = f_.tiles[i];
    Fragment dw, dk, d_edge;
    p_.d_w.at(entry_)[i].load(dw);
    p_.d_keys.at(entry_)[i].load(dk);
    p_.d_carried_keys.at(entry_)[i].load(d_edge, has_later());
    replace(scratch(), d_edge);
    for_each_element([&](int n, int e, int, int) { dk[n].x[e] += d_edge[n].x[e]; });
    Products<T>::begin(dw, dk);
    start_product(dw, f_.c, scratch());
    start_product(dw, dz(), tile.k);
    start_product(dw, scaled_da(), tile.w);
    start_product(dw, transpose(scaled_da()), tile.w);
    start_product(dk, transpose(dz()), tile.w);
    Products<T>::finish(dw, dk);
    convert<T>(dw, scale_factor_);
    convert<T>(dk, scale_factor_);
    write_tile<float>(p_.dw.tokens(tokens(), at_.head), i, dw);
    write_tile<T>(p_.dk.tokens(tokens(), at_.head), i, dk);
  }

  const Problem& p_;
  const Place at_;
  const int64_t entry_;
  const float scale_factor_ = cotangent_scale_factor<T>(p_, at_);
  Scratch<T>& scratch_;
  Factors<T, kTiles>& f_;
  Operand<Fine<T>> solver_;  // -N^T
  Fragment da_ = {};
  float steps_[2], d_beta_[2] = {};
};

template <class T, int kTiles>
__global__ void __launch_bounds__(kWarpgroupSize) factor_gradient_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const Place at = p.place(block_index());
  if (!at.idle()) FactorGradients<T, kTiles>(p, at).run();
}

}  // namespace

void factor_gradients(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    launch(factor_gradient_kernel<T, kTiles>,
           early({p.places(), kWarpgroupSize, sizeof(Scratch<T>) + sizeof(Factors<T, kTiles>)}), stream, p);
  });
}

}  // namespace fla_verify::gpu::path_attention
