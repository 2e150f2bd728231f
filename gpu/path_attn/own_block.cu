// The backward of what queries do within their own block (see keys.cuh), given dX at its left edge:
//
//   dY = lower(dS C^T + dX U^T)          dQ = dX + dS K + dY W          dV += p^T dO
//   dK = dS^T Q          dW = dY^T Q          dU = Y^T dX          dC = Y^T dS
//
// It writes dq and dv; factor_gradients takes the rest.
//
// Ownership
//   Block: one block of one key head. It takes the group's query heads in order.
//   Warpgroup: one tile of the heads, whose sums over the group stay in its registers. The first also finds
//   Y, p, dS and dY. The last sums dC, for which no registers are left, in 10 KB more of shared memory if the
//   GPU has them, and else in the workspace.
//
// Shared memory: 99 KB, or on Hopper 163 KB for wide heads. Other GPUs then read the keys' tiles in place,
// and so does fp32, which takes 115 or 163 KB even so.
//
// Rounding to the inputs' type: Y, p, dS, dY and the copy of dX. dQ starts from that copy plus a bf16
// remainder.
#include "gpu/path_attn/cotangent_scaling.cuh"
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

constexpr int kWarps = kWarpgroupSize / kWarpSize;

template <class T, int kTiles>
struct KeyTiles {
  SquareTile<T> k[kTiles], v[kTiles], w[kTiles], u[kTiles], c;
};

template <class T, int kTiles, bool kHopper = kHopperCode>
struct OwnTiles {
  static constexpr bool kCopiesKeys = sizeof(T) == 2 && (kHopper || kTiles == 1);

  SquareTile<T> y, weights, ds, dy, q[kTiles], d_o[kTiles], dx[kTiles];
  std::conditional_t<kCopiesKeys, KeyTiles<T, kTiles>, char> keys;
  GateTerms gates;
  QueryTerms terms;
  float d_gate_shares[kWarps][kBlock];
};

struct OwnWork {
  Problem p;
  bool holds_dc;  // in shared memory, after the tiles
};

// The sums of a warp's rows of a fragment, for the columns 2 lane and 2 lane + 1.
FLA_DEVICE float2 column_sums(const Fragment& fragment) {
  float sums[4 * kTileBlocks];
#pragma unroll
  for (int c = 0; c < 4 * kTileBlocks; ++c) {
    const float* pair = fragment[c / 4].x + c % 2 + (c & 2) * 2;
    sums[c] = pair[0] + pair[2];
  }
#pragma unroll
  for (int step = 0; step < 3; ++step) {
    const int kept = 2 * kTileBlocks >> step;
    const bool upper = (lane_index() & 2 * kept) != 0;
#pragma unroll
    for (int c = 0; c < 2 * kTileBlocks; ++c) {  // a constant bound, or `sums` goes to local memory
      if (c >= kept) continue;
      const float low = sums[c], high = sums[c + kept];
      sums[c] = (upper ? high : low) + shuffle_xor(upper ? low : high, 2 * kept);
    }
  }
  return {sums[0], sums[1]};
}

template <class T, int kTiles>
class OwnBlock {
 public:
  FLA_DEVICE OwnBlock(const OwnWork& work, const Place& at)
      : p_(work.p),
        holds_dc_(work.holds_dc),
        at_(at),
        tile_(kTiles > 1 ? warpgroup_index() : 0),
        s_(tile_memory<Tiles>()) {}

  FLA_DEVICE void run() {
    if constexpr (Tiles::kCopiesKeys) {
      start_copy(s_.keys.k + tile_, p_.keys.at<T>(key_entry()) + tile_);
      start_copy(s_.keys.v + tile_, p_.values.at<T>(key_entry()) + tile_);
      start_copy(s_.keys.w + tile_, p_.w_tiles.at<T>(key_entry()) + tile_);
      start_copy(s_.keys.u + tile_, p_.u_tiles.at<T>(key_entry()) + tile_);
      if (tile_ == 0) start_copy(&s_.keys.c, p_.c_tiles.at<T>(key_entry()));
    }
    p_.d_values.at(key_entry())[tile_].load(dv_, at_.block + 1 < at_.blocks);
    Fragment dx, dq;
    const int end = (at_.head + 1) * p_.group;
    start_loading(end - p_.group);
    load_dx(dx, end - p_.group);
#pragma unroll 1
    for (int head = end - p_.group;; ++head) {
      split_dx(dx);
      share_tiles();
      if (head + 1 < end) prefetch_queries(head + 1);
      if (tile_ == 0) {
        find_score_gradients(dq);
      } else {
        load_dx(dq, head);
      }
      share_tiles();
      add_gradients(head, dq, dx);
      sync_block();
      if (head + 1 == end) break;
      start_loading(head + 1);
      write_query_gradients(head, dq);
    }
    write_query_gradients(end - 1, dq);
    p_.d_keys.at(key_entry())[tile_].store(dk_);
    p_.d_w.at(key_entry())[tile_].store(dw_);
    p_.d_u.at(key_entry())[tile_].store(du_);
    convert<T>(dv_, scale_factor_);
    write_tile(p_.dv.tokens(tokens(), at_.head), tile_, dv_, s_.d_o[tile_]);
  }

 private:
  using Tiles = OwnTiles<T, kTiles>;
  using KeyTile = SquareTile<std::conditional_t<Tiles::kCopiesKeys || sizeof(T) == 4, T, InPlace<T>>>;

  FLA_DEVICE int64_t key_entry() const { return p_.key_entry(at_, at_.block); }
  FLA_DEVICE int64_t query_entry(int head) const { return p_.query_entry(at_, head, at_.block); }
  FLA_DEVICE TokenRange tokens() const { return at_.tokens(at_.block); }

  // The tiles that `array` has for this block. Their copies start at tile `first` of the keys'.
  FLA_DEVICE const KeyTile* resident(const TileArray& array, int first) const {
    if constexpr (Tiles::kCopiesKeys) {
      return reinterpret_cast<const KeyTile*>(&s_.keys) + first;
    } else {
      return static_cast<const KeyTile*>(array.at<T>(key_entry()));
    }
  }

  FLA_DEVICE const KeyTile* k() const { return resident(p_.keys, 0); }
  FLA_DEVICE const KeyTile* v() const { return resident(p_.values, kTiles); }
  FLA_DEVICE const KeyTile* w() const { return resident(p_.w_tiles, 2 * kTiles); }
  FLA_DEVICE const KeyTile* u() const { return resident(p_.u_tiles, 3 * kTiles); }
  FLA_DEVICE const KeyTile& c() const { return *resident(p_.c_tiles, 4 * kTiles); }

  FLA_DEVICE void start_loading(int head) {
    const int64_t entry = query_entry(head);
    if (tile_ == 0) {
      start_copy(&s_.gates, p_.gates + entry);
      start_copy(&s_.terms, p_.query_terms + entry);
    }
    start_copy(s_.d_o + tile_, p_.d_outputs.at<T>(entry) + tile_);
    start_read(s_.q[tile_], p_.q.tokens(tokens(), head), tile_);
  }

  FLA_DEVICE void load_dx(Fragment& dx, int head, bool wanted = true) const {
    p_.d_queries.at(query_entry(head))[tile_].load(dx, wanted && at_.block > 0);
  }

  FLA_DEVICE void prefetch_queries(int head) const {
    const int64_t entry = query_entry(head);
    if (tile_ == 0) prefetch_tokens<T>(p_.q.tokens(tokens(), head));
    prefetch_items(p_.d_outputs.at<T>(entry) + tile_);
    prefetch_items(p_.d_queries.at(entry) + tile_);
    prefetch_items(p_.gates + entry);
    prefetch_items(p_.query_terms + entry);
  }

  // The first warpgroup has no registers for dX until it has found dY. What rounding takes from dX waits in
  // dY's place.
  FLA_DEVICE SquareTile<Bf16>& dx_remainder() { return reinterpret_cast<SquareTile<Bf16>&>(s_.dy); }

  FLA_DEVICE void split_dx(const Fragment& dx) {
    Operand<T> rounded;
    assign(rounded, dx);
    assign(s_.dx[tile_], rounded);
    if (sizeof(T) == 4 || tile_ > 0) return;
    Fragment rest;
    assign(rest, rounded);
    for_each_element([&](int n, int i, int, int) { rest[n].x[i] = dx[n].x[i] - rest[n].x[i]; });
    assign(dx_remainder(), rest);
  }

  FLA_DEVICE void join_dx(Fragment& dx) {
    assign(dx, s_.dx[0]);
    if constexpr (sizeof(T) == 2) {
      Operand<Bf16> rest;
      assign(rest, dx_remainder());
      for_each_element<2>([&](int n, int i, int, int) {
        const float2 pair = unpack<Bf16>(rest.blocks[n].r[i / 2]);
        dx[n].x[i] += pair.x;
        dx[n].x[i + 1] += pair.y;
      });
      sync_warp();
    }
  }

  // The sums leave registers for two fragments. A product fills one while the other is worked on.
  FLA_DEVICE void find_score_gradients(Fragment& dx) {
    Fragment weights, fragment;
    Operand<T> rounded;
    Products<T>::begin();
    start_head_dots<kTiles>(fragment, s_.q, w());
    Products<T>::commit();
    start_head_dots<kTiles>(weights, s_.q, k());
    Products<T>::commit();
    Products<T>::template wait<1>(fragment);
    keep_lower(fragment, 0);
    assign(rounded, fragment);
    Products<T>::wait(weights);
    Products<T>::begin(rounded);
    start_product(weights, rounded, c());
    Products<T>::commit();
    start_head_dots<kTiles>(fragment, s_.d_o, v());
    Products<T>::commit();
    assign(s_.y, rounded);
    Products<T>::template wait<1>(weights, rounded);

    const auto row_bias = [&](int row) { return -s_.gates.excess[row] - s_.terms.log_total[row]; };
    gate_own_block(weights, s_.gates, p_.logit_scale);
    find_weights(weights, 1.0F, {row_bias(fragment_row(0)), row_bias(fragment_row(1))}, s_.gates.excess);
    assign(s_.weights, weights);
    Products<T>::wait(fragment);
    for_each_element([&](int n, int i, int row, int) {
      weights[n].x[i] *= fmaf(fragment[n].x[i], p_.scale, s_.terms.offset[row]);
    });
    assign(rounded, weights);
    assign(s_.ds, rounded);

    Products<T>::begin(rounded);
    start_head_dots<kTiles>(fragment, s_.dx, u());
    start_product(fragment, rounded, transpose(c()));
    Products<T>::commit();
    sum_rows_and_columns(weights);
    Products<T>::wait(fragment, rounded);
    keep_lower(fragment, 0);
    assign(rounded, fragment);
    join_dx(dx);
    assign(s_.dy, rounded);
  }

  // Each warp's share of dG: the sums of its rows of dS, less those of its part of every column. The diagonal
  // is in both, and is left out.
  FLA_DEVICE void sum_rows_and_columns(Fragment& ds) {
    float* share = s_.d_gate_shares[warp_index()];
    float rows[2] = {};
    keep_lower(ds, -1);
    for_each_element([&](int n, int i, int, int) { rows[row_half(i)] += ds[n].x[i]; });
    const float2 columns = column_sums(ds);
    as_vector<float2>(share + 2 * lane_index()) = {-columns.x, -columns.y};
    sync_warp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_sum<4>(rows[half]);
      if (lane_index() % 4 == 0) share[fragment_row(half)] += sum;
    }
  }

  // dq comes in as dX. The next head's dX is loaded under the products.
  FLA_DEVICE void add_gradients(int head, Fragment& dq, Fragment& next_dx) {
    const bool is_last = head + 1 == (at_.head + 1) * p_.group, sums_dc = tile_ + 1 == kTiles;
    Fragment dc;
    const bool has_sum = sums_dc && head > at_.head * p_.group;
    auto& held = *reinterpret_cast<LowerSums*>(&s_ + 1);
    if (holds_dc_) {
      held.load(dc, has_sum);
    } else {
      p_.d_c[key_entry()].load(dc, has_sum);
    }
    Products<T>::begin(dc, dq, dk_, dw_, du_, dv_);
    start_product(dc, transpose(s_.y), s_.ds);
    Products<T>::commit();
    start_product(dk_, transpose(s_.ds), s_.q[tile_]);
    start_product(dw_, transpose(s_.dy), s_.q[tile_]);
    start_product(du_, transpose(s_.y), s_.dx[tile_]);
    start_product(dv_, transpose(s_.weights), s_.d_o[tile_]);
    start_product(dq, s_.ds, k()[tile_]);
    start_product(dq, s_.dy, w()[tile_]);
    Products<T>::commit();
    Products<T>::template wait<1>(dc);
    if (sums_dc && holds_dc_ && !is_last) held.store(dc);
    if (sums_dc && (!holds_dc_ || is_last)) p_.d_c[key_entry()].store(dc);
    load_dx(next_dx, head + 1, !is_last);
    Products<T>::wait(dq, dk_, dw_, du_, dv_);
  }

  // The loads for the next head may be under way.
  FLA_DEVICE void write_query_gradients(int head, Fragment& dq) {
    convert<T>(dq, scale_factor_);
    write_tile(p_.dq.tokens(tokens(), head), tile_, dq, tile_ == 0 ? s_.y : s_.weights);
    if (!p_.dg.present() || thread_index() >= kBlock) return;
    float sum = 0.0F;
#pragma unroll
    for (const auto& share : s_.d_gate_shares) sum += share[thread_index()];
    add_in_cache(p_.d_gate_sums[query_entry(head) * kBlock + thread_index()], sum);
  }

  const Problem& p_;
  const bool holds_dc_;
  const Place at_;
  const int tile_;
  Tiles& s_;
  const float scale_factor_ = cotangent_scale_factor<T>(p_, at_);
  Fragment dk_ = {}, dw_ = {}, du_ = {}, dv_;
};

template <class T, int kTiles>
__global__ void __launch_bounds__(kTiles* kWarpgroupSize)
    own_block_kernel(const __grid_constant__ OwnWork work) {
  await_earlier_kernels();
  const Place at = work.p.place(block_index());
  if (!at.idle()) OwnBlock<T, kTiles>(work, at).run();
}

}  // namespace

size_t backward_shared_bytes(const Problem& p) {
  size_t bytes = 0;
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    bytes = device_limits().hopper ? sizeof(OwnTiles<T, kTiles, true>) : sizeof(OwnTiles<T, kTiles, false>);
  });
  return bytes;
}

void own_block_gradients(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    const size_t least = backward_shared_bytes(p), with_dc = least + sizeof(LowerSums);
    const bool holds_dc = with_dc <= device_limits().shared_bytes;
    launch(own_block_kernel<T, kTiles>,
           early({p.places(), kTiles * kWarpgroupSize, holds_dc ? with_dc : least}), stream,
           OwnWork{p, holds_dc});
  });
}

}  // namespace fla_verify::gpu::path_attention
