// The backward's query side. With p the softmax weights, the scores get  ds = p (scale do.v + offset).
//
// The levels are visited from the top down. At each, the queries X of the right nodes are carried to their
// edge again, and their gradient comes back through the left sibling, whose keys then add to it:
//
//   dX <- dX P^T + dS K          dG_i += sum_j ds_ij
//
// X, and dX as it arrived, are left for the level's other kernels; the next level overwrites them.
//
// Ownership
//   Block: 128 queries of one head (64 at level 0), and a loader. Warpgroup: 64 of them.
//
// Rounding to the inputs' type: as in the forward; dS; the copy of dX. The sums themselves stay in fp32.
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path {
namespace {

template <class T, int kPanels>
struct EdgeFactors {
  Sheet<T> w[kPanels], u[kPanels];
};

// Once for each block of queries: its terms, its rows at the block's edge, and its `do` as sheets.
template <class T, int kPanels>
__global__ void __launch_bounds__(kWarpgroupSize) prepare_queries_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const Place at = p.place(block_index() / p.group);
  if (at.idle()) return;
  const int head = at.head * p.group + block_index() % p.group;
  const int64_t entry = p.query_entry(at, head, at.block);
  const TokenRange tokens = at.tokens(at.block);
  auto& factors = panel_memory<EdgeFactors<T, kPanels>>();
  start_copy(factors.w, p.w_sheets.at<T>(p.key_entry(at, at.block)), kPanels);
  start_copy(factors.u, p.u_sheets.at<T>(p.key_entry(at, at.block)), kPanels);

  Operand<T> x[kPanels], y;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) read_panel(x[panel], p.q.tokens(tokens, head), panel);
  float delta[2] = {};
#pragma unroll 1
  for (int panel = 0; panel < kPanels; ++panel) {
    Strip o, d_o;
    read_panel<T>(o, p.o.tokens(tokens, head), panel);
    read_panel<T>(d_o, p.d_o.tokens(tokens, head), panel);
    add_row_dots(delta, o, d_o);
    write_sheet(p.d_outputs.at<T>(entry)[panel], d_o);
  }
  QueryTerms& terms = p.query_terms[entry];
  const float deltas[2] = {warp_sum<4>(delta[0]), warp_sum<4>(delta[1])};
  if (lane_index() % 4 < 2) {
    const int half = lane_index() % 2, row = strip_row(half);
    const float log_total = row < tokens.length ? p.lse.tokens(tokens, head).load(row) * kLog2E : INFINITY;
    terms.log_total[row] = log_total;
    terms.shift[row] = p.gates[entry].since[row] - log_total;
    terms.offset[row] =
        p.scale * (p.dlse.tokens(tokens, head).load(row) - (half == 0 ? deltas[0] : deltas[1]));
    if (row == 0) terms.before = p.gates[entry].before;
    p.d_gate_sums[entry * kBlock + row] = 0.0F;
  }

  share_sheets();
  find_overlaps(y, x, factors.w);
  carry_to_edge(x, y, factors.u);
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) write_sheet(p.edge_queries.at<T>(entry)[panel], x[panel]);
}

template <class T, int kPanels>
class QueryGradients {
 public:
  FLA_DEVICE QueryGradients(const Walk& walk, ItemRing<T, kPanels>& ring)
      : p_(walk.p), level_(walk.level), ring_(ring) {}

  FLA_DEVICE void run(const Place& at, int head, int reader) {
    const int block = at.block + reader;
    const int64_t entry = p_.query_entry(at, head, block),
                  level_entry = p_.level_entry(at, head, level_, block);
    const bool crossed = at.crossed(level_, sibling(level_, block));
    assign_panels(x_, p_.edge_queries.at<T>(entry));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) p_.d_queries.at(entry)[panel].load(dx_[panel], crossed);
    prefetch_items(p_.d_outputs.at<T>(entry), kPanels);
    prefetch_items(p_.query_terms + entry);
    prefetch_items(p_.d_gate_sums + entry * kBlock, kBlock);
    if (reader + 1 < ring_.readers()) ring_.skip(kPanels);
#pragma unroll 1
    for (int rest = block & ((1 << level_) - 1); rest != 0; rest &= rest - 1) carry_queries(x_, ring_);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      write_sheet(p_.level_queries.at<T>(level_entry)[panel], x_[panel]);
      if (crossed) write_sheet(p_.d_passed_queries.at<T>(level_entry)[panel], dx_[panel]);
    }

    assign_panels(d_o_, p_.d_outputs.at<T>(entry));
    const QueryTerms& terms = p_.query_terms[entry];
    float* d_gate_sums = p_.d_gate_sums + entry * kBlock;
    before_ = terms.before;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shift_[half] = terms.shift[strip_row(half)];
      offset_[half] = terms.offset[strip_row(half)];
      d_gate_[half] = lane_index() % 4 == 0 ? d_gate_sums[strip_row(half)] : 0.0F;
    }
    if (crossed) pass_through<true, T>(dx_, ring_);

    visit_blocks<kPanels == 1>(ring_, 1 << level_, ring_.readers() > 1, *this);

#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) p_.d_queries.at(entry)[panel].store(dx_[panel]);
    store_row_sums(d_gate_sums, d_gate_);
  }

  // The steps of visit_blocks.
  FLA_DEVICE void start_scores(const Item<T, kPanels>& item) {
    Products<T>::begin(x_, d_o_);
    start_head_dots<kPanels>(weights_, x_, item.heads[0]);
    start_head_dots<kPanels>(d_weights_, d_o_, item.heads[1]);
    Products<T>::commit();
    between_ = before_ - item.gates.through;
  }

  FLA_DEVICE void wait_for_scores() { Products<T>::wait(weights_, d_weights_); }

  FLA_DEVICE void weigh(const Item<T, kPanels>& item) {
    find_weights(weights_, p_.logit_scale, {shift_[0] + between_, shift_[1] + between_}, item.gates.after);
    float sums[2] = {};
    for_each_element([&](int n, int i, int, int) {
      weights_[n].x[i] *= fmaf(d_weights_[n].x[i], p_.scale, offset_[row_half(i)]);
      sums[row_half(i)] += weights_[n].x[i];
    });
    d_gate_[0] += sums[0];
    d_gate_[1] += sums[1];
    assign(d_scores_, weights_);
  }

  FLA_DEVICE void start_mix(const Item<T, kPanels>& item) {
    Products<T>::begin(dx_, d_scores_);
    start_head_mix(dx_, d_scores_, item.heads[0]);
    Products<T>::commit();
  }

  FLA_DEVICE void wait_for_mix() { Products<T>::wait(dx_, d_scores_); }

 private:
  const Problem& p_;
  const int level_;
  ItemRing<T, kPanels>& ring_;
  Operand<T> x_[kPanels], d_o_[kPanels], d_scores_;
  Strip dx_[kPanels], weights_, d_weights_;
  float shift_[2], offset_[2], d_gate_[2], between_;
  LongSum before_;
};

// The grid counts only the blocks of right nodes, which are at most half of all.
template <class T, int kPanels>
__global__ void __launch_bounds__(kRingThreads, 1) query_gradient_kernel(const __grid_constant__ Walk walk) {
  await_earlier_kernels();
  const Problem& p = walk.p;
  const int level = walk.level;
  Place at = p.place(block_index() / p.group, 2 * readers_at(level));
  if (at.idle()) return;
  const int rank = at.block / 2;
  at.block = rank + (rank >> level << level) + (1 << level);
  if (at.idle()) return;
  const int head = at.head * p.group + block_index() % p.group;
  auto ring = make_ring<T, kPanels>(walk, min(readers_at(level), at.blocks - at.block));
  const auto load = [&] {
    const int last = at.block + ring.readers() - 1, first = sibling(level, last);
    for (int lower = 0; lower < level; ++lower) {
      if (in_right_node(lower, last)) send_transform(ring, p, at, lower, sibling(lower, last));
    }
    if (at.crossed(level, first)) send_transform(ring, p, at, level, first);
    send_keys(ring, p, at, head, level, first);
  };
  ring.template run<kReaderRegisters<T>>(
      load, [&](int reader) { QueryGradients<T, kPanels>(walk, ring).run(at, head, reader); });
}

}  // namespace

void prepare_queries(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kPanels>(T, std::integral_constant<int, kPanels>) {
    launch(prepare_queries_kernel<T, kPanels>,
           early({p.places() * p.group, kWarpgroupSize, sizeof(EdgeFactors<T, kPanels>)}), stream, p);
  });
}

void level_query_gradients(const Problem& p, int level, Stream stream) {
  with_tiling(p, [&]<class T, int kPanels>(T, std::integral_constant<int, kPanels>) {
    launch_walk<T, kPanels>(query_gradient_kernel<T, kPanels>, p.places(2 * readers_at(level)) * p.group, p,
                            level, stream);
  });
}

}  // namespace fla_verify::gpu::path
