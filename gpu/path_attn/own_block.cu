// The backward of what queries do within their own block (see keys.cuh), given dX at its left edge:
//
//   dY = lower(dS C^T + dX U^T)          dQ = dX + dS K + dY W          dV += p^T dO
//   dK = dS^T Q          dW = dY^T Q          dU = Y^T dX          dC = Y^T dS
//
// A thread block is one warpgroup, for one block of one key head. It takes the group's query heads in order,
// and keeps the sums over them in the workspace. It writes dq and dv; factor_gradients takes the rest.
//
// Shared memory: 99 KB, or 163 KB for wide heads. In fp32 the keys' sheets do not fit, and are read in place.
//
// Rounding to the inputs' type: Y, p, dS, dY and the copy of dX.
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path {
namespace {

template <class T>
class OwnBlock {
 public:
  static size_t shared_bytes(int panels) {
    return kSheetsOffset + (3 * panels + (kCopiesKeys ? 4 * panels + 1 : 0)) * sizeof(Sheet<T>);
  }

  FLA_DEVICE OwnBlock(const Problem& p, const Place& at)
      : p_(p),
        at_(at),
        entry_(p.key_entry(at, at.block)),
        shared_(panel_memory<Shared>()),
        q_(reinterpret_cast<Sheet<T>*>(reinterpret_cast<char*>(&shared_) + kSheetsOffset)),
        d_o_(q_ + p.panels),
        dx_(d_o_ + p.panels),
        k_(resident(p.keys, 0)),
        v_(resident(p.values, 1)),
        w_(resident(p.w_sheets, 2)),
        u_(resident(p.u_sheets, 3)),
        c_(resident(p.c_sheets, 4)) {}

  FLA_DEVICE void add_head(int member) {
    const int head = at_.head * p_.group + member;
    const int64_t entry = p_.query_entry(at_, head, at_.block);
    Strip dq;
    load_queries(head, entry, dq);
    if (member + 1 < p_.group) prefetch_queries(head + 1);
    float* d_gate_sum = p_.d_gate_sums + entry * kBlock + thread_index() % kBlock;
    const float d_gate = *d_gate_sum;
    find_score_gradients();
    if (p_.dg.present() && thread_index() < kBlock) *d_gate_sum = d_gate + own_gate_gradient();
#pragma unroll 1
    for (int panel = 0; panel < p_.panels; ++panel) {
      if (panel > 0) p_.d_queries.at(entry)[panel].load(dq, at_.block > 0);
      write_query_gradients(head, panel, dq);
      add_key_gradients(member, panel);
    }
    Strip dc = {};
    add_product(dc, transpose(shared_.y), shared_.ds);
    p_.d_c.at(entry_)->add(dc, member > 0);
  }

 private:
  static constexpr bool kCopiesKeys = sizeof(T) == 2;
  static constexpr int kWarps = kWarpgroupSize / kWarpSize;

  struct Shared {
    Sheet<T> y, weights, ds, dy;
    float d_gate_shares[kWarps][kBlock];
    GateTerms gates;
    QueryTerms terms;
  };
  static constexpr size_t kSheetsOffset = round_up(sizeof(Shared), kSheetAlignment);

  FLA_DEVICE const Sheet<T>* resident(const SheetArray& array, int position) const {
    if constexpr (kCopiesKeys) {
      Sheet<T>* copy = dx_ + (1 + position) * p_.panels;
      start_copy(copy, array.at<T>(entry_), array.width);
      return copy;
    } else {
      return array.at<T>(entry_);
    }
  }

  // Leaves the first panel of dX in `dx`.
  FLA_DEVICE void load_queries(int head, int64_t entry, Strip& dx) {
    sync_block();
    start_copy(&shared_.gates, p_.gates + entry);
    start_copy(&shared_.terms, p_.query_terms + entry);
    start_copy(d_o_, p_.d_outputs.at<T>(entry), p_.panels);
#pragma unroll 1
    for (int panel = p_.panels - 1; panel >= 0; --panel) {
      Operand<T> q;
      p_.d_queries.at(entry)[panel].load(dx, at_.block > 0);
      read_panel(q, p_.q.tokens(at_.tokens(at_.block), head), panel);
      assign(q_[panel], q);
      assign(dx_[panel], dx);
    }
    share_sheets();
  }

  FLA_DEVICE void prefetch_queries(int head) const {
    const int64_t entry = p_.query_entry(at_, head, at_.block);
    const GlobalMatrix q = p_.q.tokens(at_.tokens(at_.block), head);
    const int row = thread_index() % kBlock, column = thread_index() / kBlock * kPanelWidth;
    if (q.contains(row, column)) prefetch(q.data + q.offset(row, column) * int{sizeof(T)});
    prefetch_items(p_.d_outputs.at<T>(entry), p_.panels);
    prefetch_items(p_.d_queries.at(entry), p_.panels);
  }

  FLA_DEVICE void find_score_gradients() {
    Strip y = {}, weights = {}, ds = {}, dy = {};
#pragma unroll 1
    for (int panel = 0; panel < p_.panels; ++panel) {
      Products<T>::begin(y, weights, ds, dy);
      start_product(y, q_[panel], transpose(w_[panel]));
      start_product(weights, q_[panel], transpose(k_[panel]));
      start_product(ds, d_o_[panel], transpose(v_[panel]));
      start_product(dy, dx_[panel], transpose(u_[panel]));
      Products<T>::finish(y, weights, ds, dy);
    }
    Operand<T> rounded;
    keep_lower(y, 0);
    assign(rounded, y);
    assign(shared_.y, rounded);
    add_product(weights, rounded, *c_);

    const GateTerms& gates = shared_.gates;
    const QueryTerms& terms = shared_.terms;
    const auto row_bias = [&](int row) { return -gates.excess[row] - terms.log_total[row]; };
    gate_own_block(weights, gates, p_.logit_scale);
    find_weights(weights, 1.0F, {row_bias(strip_row(0)), row_bias(strip_row(1))}, gates.excess);
    for_each_element([&](int n, int i, int row, int) {
      ds[n].x[i] = weights[n].x[i] * fmaf(ds[n].x[i], p_.scale, terms.offset[row]);
    });
    assign(shared_.weights, weights);
    assign(rounded, ds);
    assign(shared_.ds, rounded);
    add_product(dy, rounded, transpose(*c_));
    keep_lower(dy, 0);
    assign(shared_.dy, dy);
    if (p_.dg.present()) sum_rows_and_columns(ds);
    share_sheets();
  }

  // Each warp's share of dG: the sums of its rows of dS, less those of its part of every column. The diagonal
  // is in both, and is left out.
  FLA_DEVICE void sum_rows_and_columns(Strip& ds) {
    float* share = shared_.d_gate_shares[warp_index()];
    float rows[2] = {};
    keep_lower(ds, -1);
    for_each_element([&](int n, int i, int, int column) {
      rows[row_half(i)] += ds[n].x[i];
      if (row_half(i) == 1) return;
      float sum = ds[n].x[i] + ds[n].x[i + 2];
#pragma unroll
      for (int mask = 4; mask < kWarpSize; mask *= 2) sum += shuffle_xor(sum, mask);
      if (lane_index() < 4) share[column] = -sum;
    });
    sync_warp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_sum<4>(rows[half]);
      if (lane_index() % 4 == 0) share[strip_row(half)] += sum;
    }
  }

  FLA_DEVICE float own_gate_gradient() const {
    float sum = 0.0F;
#pragma unroll
    for (const auto& share : shared_.d_gate_shares) sum += share[thread_index()];
    return sum;
  }

  FLA_DEVICE void write_query_gradients(int head, int panel, Strip& dq) {
    Products<T>::begin(dq);
    start_product(dq, shared_.ds, k_[panel]);
    start_product(dq, shared_.dy, w_[panel]);
    Products<T>::finish(dq);
    write_panel<T>(p_.dq.tokens(at_.tokens(at_.block), head), panel, dq);
  }

  FLA_DEVICE void add_key_gradients(int member, int panel) {
    const bool last = member + 1 == p_.group, dv_written = member > 0 || at_.block + 1 < at_.blocks;
    Strip dv, dk, dw, du;
    p_.d_values.at(entry_)[panel].load(dv, last && dv_written);
    Products<T>::begin();
    start_product(dk, transpose(shared_.ds), q_[panel], false);
    start_product(dw, transpose(shared_.dy), q_[panel], false);
    start_product(du, transpose(shared_.y), dx_[panel], false);
    Products<T>::finish(dk, dw, du);
    p_.d_keys.at(entry_)[panel].add(dk, member > 0);
    p_.d_w.at(entry_)[panel].add(dw, member > 0);
    p_.d_u.at(entry_)[panel].add(du, member > 0);
    add_product(dv, transpose(shared_.weights), d_o_[panel]);
    if (!last) {
      p_.d_values.at(entry_)[panel].add(dv, dv_written);
    } else {
      write_panel<T>(p_.dv.tokens(at_.tokens(at_.block), at_.head), panel, dv);
    }
  }

  const Problem& p_;
  const Place at_;
  const int64_t entry_;
  Shared& shared_;
  Sheet<T>*q_, *d_o_, *dx_;
  const Sheet<T>*k_, *v_, *w_, *u_, *c_;
};

template <class T>
__global__ void __launch_bounds__(kWarpgroupSize) own_block_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const Place at = p.place(block_index());
  if (at.idle()) return;
  OwnBlock<T> block(p, at);
#pragma unroll 1
  for (int member = 0; member < p.group; ++member) block.add_head(member);
}

}  // namespace

void own_block_gradients(const Problem& p, Stream stream) {
  with_type(p.q.dtype, [&]<class T>(T) {
    launch(own_block_kernel<T>, early({p.places(), kWarpgroupSize, OwnBlock<T>::shared_bytes(p.panels)}),
           stream, p);
  });
}

}  // namespace fla_verify::gpu::path
