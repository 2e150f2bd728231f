// The backward of a block's factors (see keys.cuh). The queries' dK, dW, dU and dC are given, and so are dK'
// of the keys at the block's edge and dP of its transform:
//
//   E = strict(-N^T (dC + W dK'^T))          F = -N^T (dU + W dP)
//   dA = strict(E C^T + F U^T)               G = F + E K + dA W
//
//   dbeta = row sums of  G * W
//   dw    = dW + U dP^T + C dK' + B G + dA^T B W
//   dk    = dK + dK' + E^T B W
//
// A thread block is one warpgroup, for one block of one head. Every factor is Fine. Shared memory: 65 KB, or
// 97 KB for wide heads.
#include "gpu/path_attn/cotangent_scaling.cuh"
#include "gpu/path_attn/keys.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

// Shared memory starts with this, and the factors follow.
template <class T>
union Scratch {
  Square inverse;
  SquareTile<Fine<T>> square;  // once N has been read
};

template <class T, int kTiles>
class FactorGradients {
 public:
  FLA_DEVICE FactorGradients(const Problem& p, const Place& at)
      : p_(p), at_(at), entry_(p.key_entry(at, at.block)) {}

  FLA_DEVICE void run() {
    Square& inverse = inverse_tile();
    factors().build(
        p_, at_, inverse, [&] { prefetch_gradients(); },
        [&](const Fragment& rows) {
#pragma unroll
          for (int n = 0; n < kTileBlocks; ++n) store_block(inverse, first_fragment_row(), 16 * n, rows[n]);
        });
    await_earlier_kernels();
    Fragment e;
    for_each_element([&](int n, int i, int row, int column) { e[n].x[i] = -inverse(column, row); });
    assign(solver_, e);

    p_.d_c[entry_].load(e);
#pragma unroll 1
    for (int i = 0; i < kTiles; ++i) add_edge_terms(i, e);
    through_c(e);
#pragma unroll 1
    for (int i = 0; i < kTiles; ++i) through_u(i);
    keep_lower(da_, -1);
    replace(da_tile(), da_);
    float d_beta[2] = {};
#pragma unroll 1
    for (int i = 0; i < kTiles; ++i) write_gradients(i, d_beta);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_sum<4>(d_beta[half]) * scale_factor_;
      if (lane_index() % 4 == 0) p_.dbeta.tokens(tokens(), at_.head).store(fragment_row(half), 0, sum);
    }
  }

 private:
  FLA_DEVICE TokenRange tokens() const { return at_.tokens(at_.block); }
  FLA_DEVICE bool has_later() const { return at_.block + 1 < at_.blocks; }

  // Pinned, or the compiler keeps the descriptors of every tile in registers from one product to the next.
  template <class Part>
  static FLA_DEVICE Part& shared_at(int byte) {
    return *reinterpret_cast<Part*>(&tile_memory<char>() + pinned(byte));
  }
  static FLA_DEVICE Square& inverse_tile() { return shared_at<Scratch<T>>(0).inverse; }
  static FLA_DEVICE SquareTile<Fine<T>>& scratch() { return shared_at<Scratch<T>>(0).square; }
  static FLA_DEVICE SquareTile<Exact<T>>& keys() { return shared_at<SquareTile<Exact<T>>>(0); }  // in scratch
  static FLA_DEVICE Factors<T, kTiles>& factors() {
    return shared_at<Factors<T, kTiles>>(sizeof(Scratch<T>));
  }

  // These take the places of C and U, once those have had their last use.
  static FLA_DEVICE SquareTile<Fine<T>>& e_tile() { return factors().c; }
  static FLA_DEVICE SquareTile<Fine<T>>& da_tile() { return factors().u[0]; }

  FLA_DEVICE const SquareTile<Fine<T>>& d_transform(int row, int column) const {
    return p_.d_transforms.at<Fine<T>>(entry_)[row * kTiles + column];
  }

  FLA_DEVICE void prefetch_gradients() const {
    prefetch_items(p_.d_c + entry_);
    prefetch_items(p_.d_carried_keys.at(entry_), kTiles);
    prefetch_items(p_.d_u.at(entry_), kTiles);
    prefetch_items(p_.d_w.at(entry_), kTiles);
    prefetch_items(p_.d_keys.at(entry_), kTiles);
    if (at_.crossed(0, at_.block)) prefetch_items(&d_transform(0, 0), kTiles * kTiles);
  }

  // With several tiles, sums wait in the workspace from one loop to the next.
  FLA_DEVICE void park(const SumsArray& array, int tile, const Fragment& sums) const {
    if constexpr (kTiles > 1) array.at(entry_)[tile].store(sums);
  }

  FLA_DEVICE void unpark(const SumsArray& array, int tile, Fragment& sums) const {
    if constexpr (kTiles > 1) array.at(entry_)[tile].load(sums);
  }

  // These start to fill the scratch tile, once every warp has finished with it.
  FLA_DEVICE void start_d_transform(int row, int column) const {
    sync_block();
    if (at_.crossed(0, at_.block)) start_copy(&scratch(), &d_transform(row, column));
  }

  FLA_DEVICE void start_keys(int tile) const {
    sync_block();
    start_read_as<T>(keys(), p_.k.tokens(tokens(), at_.head), tile);
  }

  // dC += W dK'^T  and  dW += C dK'
  FLA_DEVICE void add_edge_terms(int i, Fragment& dc) {
    p_.d_carried_keys.at(entry_)[i].load(dw_, has_later());
    replace(scratch(), dw_);
    p_.d_w.at(entry_)[i].load(dw_);
    if (!has_later()) return;
    add_product(dc, factors().w[i], transpose(scratch()));
    add_product(dw_, factors().c, scratch());
    park(p_.d_w, i, dw_);
  }

  // x <- -N^T x
  FLA_DEVICE void solve(Fragment& x) {
    replace(scratch(), x);
    clear(x);
    add_product(x, solver_, scratch());
  }

  FLA_DEVICE void through_c(Fragment& e) {
    keep_lower(e, -1);
    solve(e);
    start_d_transform(0, 0);
    keep_lower(e, -1);
    Operand<Fine<T>> solved;
    assign(solved, e);
    clear(da_);
    add_product(da_, solved, transpose(factors().c));
    sync_block();
    assign(e_tile(), solved);
  }

  // Finds a tile of F, and on the way adds U dP^T to dW.
  FLA_DEVICE void through_u(int i) {
    share_tiles();
    p_.d_u.at(entry_)[i].load(f_);
#pragma unroll 1
    for (int j = 0; j < kTiles && at_.crossed(0, at_.block); ++j) {
      if (j > 0) replace(scratch(), d_transform(j, i));
      unpark(p_.d_w, j, dw_);
      add_product(dw_, factors().u[i], transpose(scratch()));
      park(p_.d_w, j, dw_);
      add_product(f_, factors().w[j], scratch());
    }
    solve(f_);
    if (i + 1 < kTiles) {
      start_d_transform(0, i + 1);
    } else {
      start_keys(0);
    }
    park(p_.d_u, i, f_);
    Operand<Fine<T>> solved;
    assign(solved, f_);
    add_product(da_, solved, transpose(factors().u[i]));
  }

  FLA_DEVICE void write_gradients(int i, float (&d_beta)[2]) {
    const GlobalMatrix beta = p_.beta.tokens(tokens(), at_.head);
    const float steps[2] = {beta.load(fragment_row(0)), beta.load(fragment_row(1))};
    Fragment& g = f_;
    unpark(p_.d_u, i, g);
    unpark(p_.d_w, i, dw_);
    if (i > 0) share_tiles();
    Products<T>::begin(g);
    start_product(g, e_tile(), keys());
    start_product(g, da_tile(), factors().w[i]);
    Products<T>::commit();
    Fragment dk, rows;
    p_.d_keys.at(entry_)[i].load(dk);
    p_.d_carried_keys.at(entry_)[i].load(rows, has_later());
    for_each_element([&](int n, int e, int, int) { dk[n].x[e] += rows[n].x[e]; });
    Products<T>::wait(g);
    assign(rows, factors().w[i]);
    add_row_dots(d_beta, g, rows);
    for_each_element([&](int n, int e, int, int) { dw_[n].x[e] += steps[row_half(e)] * g[n].x[e]; });

    scale_rows(rows, steps);
    replace(scratch(), rows);
    Products<T>::begin(dw_, dk);
    start_product(dw_, transpose(da_tile()), scratch());
    start_product(dk, transpose(e_tile()), scratch());
    Products<T>::finish(dw_, dk);
    if (i + 1 < kTiles) start_keys(i + 1);
    convert<T>(dw_, scale_factor_);
    convert<T>(dk, scale_factor_);
    write_tile<float>(p_.dw.tokens(tokens(), at_.head), i, dw_);
    write_tile<T>(p_.dk.tokens(tokens(), at_.head), i, dk);
  }

  const Problem& p_;
  const Place at_;
  const int64_t entry_;
  const float scale_factor_ = cotangent_scale_factor<T>(p_, at_);
  Operand<Fine<T>> solver_;  // -N^T
  Fragment da_, dw_, f_;
};

template <class T, int kTiles>
__global__ void __launch_bounds__(kWarpgroupSize) factor_gradient_kernel(const __grid_constant__ Problem p) {
  const Place at = p.place(block_index());
  if (at.idle()) return await_earlier_kernels();
  FactorGradients<T, kTiles>(p, at).run();
}

}  // namespace

void factor_gradients(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    launch(factor_gradient_kernel<T, kTiles>,
           early({p.places(), kWarpgroupSize, sizeof(Scratch<T>) + sizeof(Factors<T, kTiles>)}), stream, p);
  });
}

}  // namespace fla_verify::gpu::path_attention
