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
  const Place at = p.place(block_index() / p.group);
  if (at.idle()) return;
  const int head = at.head * p.group + block_index() % p.group;
  const int64_t entry = p.query_entry(at, head, at.block);
  const TokenRange tokens = at.tokens(at.block);
  auto& factors = panel_memory<EdgeFactors<T, kPanels>>();
  start_copy(factors.w, p.w_sheets.at<T>(p.key_entry(at, at.block)), kPanels);
  start_copy(factors.u, p.u_sheets.at<T>(p.key_entry(at, at.block)), kPanels);

  float delta[2] = {};
#pragma unroll 1
  for (int panel = 0; panel < kPanels; ++panel) {
    Strip o, d_o;
    read_panel<T>(o, p.o.tokens(tokens, head), panel);
    read_panel<T>(d_o, p.d_o.tokens(tokens, head), panel);
    add_row_dots(delta, o, d_o);
    assign(p.d_outputs.at<T>(entry)[panel], d_o);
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

  Operand<T> x[kPanels], y;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) read_panel(x[panel], p.q.tokens(tokens, head), panel);
  share_sheets();
  find_overlaps(y, x, factors.w);
  carry_to_edge(x, y, factors.u);
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) assign(p.edge_queries.at<T>(entry)[panel], x[panel]);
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
    if (reader + 1 < ring_.readers()) ring_.skip(kPanels);
#pragma unroll 1
    for (int rest = block & ((1 << level_) - 1); rest != 0; rest &= rest - 1) carry_queries(x_, ring_);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      assign(p_.level_queries.at<T>(level_entry)[panel], x_[panel]);
      if (crossed) assign(p_.d_passed_queries.at<T>(level_entry)[panel], dx_[panel]);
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

#pragma unroll 1
    for (int keys = 0; keys < 1 << level_; ++keys) add_block();

#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) p_.d_queries.at(entry)[panel].store(dx_[panel]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_sum<4>(d_gate_[half]);
      if (lane_index() % 4 == 0) d_gate_sums[strip_row(half)] = sum;
    }
  }

 private:
  FLA_DEVICE void add_block() {
    const auto& item = ring_.acquire();
    Strip weights, d_scores;
    Products<T>::begin(x_, d_o_);
    start_head_dots<kPanels>(weights, x_, item.heads[0]);
    Products<T>::commit();
    start_head_dots<kPanels>(d_scores, d_o_, item.heads[1]);
    Products<T>::commit();
    const auto between = static_cast<float>(before_ - item.gates.through);
    Products<T>::wait_for_earlier(weights);
    find_weights(weights, p_.logit_scale, {shift_[0] + between, shift_[1] + between}, item.gates.after);
    Products<T>::wait(d_scores);
    float sums[2] = {};
    for_each_element([&](int n, int i, int, int) {
      d_scores[n].x[i] = weights[n].x[i] * fmaf(d_scores[n].x[i], p_.scale, offset_[row_half(i)]);
      sums[row_half(i)] += d_scores[n].x[i];
    });
    d_gate_[0] += sums[0];
    d_gate_[1] += sums[1];
    Operand<T> rounded;
    assign(rounded, d_scores);
    Products<T>::begin(dx_, rounded);
    start_head_mix(dx_, rounded, item.heads[0]);
    Products<T>::finish(dx_, rounded);
    ring_.release();
  }

  const Problem& p_;
  const int level_;
  ItemRing<T, kPanels>& ring_;
  Operand<T> x_[kPanels], d_o_[kPanels];
  Strip dx_[kPanels];
  float shift_[2], offset_[2], d_gate_[2];
  double before_;
};

// The grid counts only the blocks of right nodes, which are at most half of all.
template <class T, int kPanels>
__global__ void __launch_bounds__(kRingThreads, 1) query_gradient_kernel(const __grid_constant__ Walk walk) {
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
  ring.template run<sizeof(T) == 2>(
      load, [&](int reader) { QueryGradients<T, kPanels>(walk, ring).run(at, head, reader); });
}

}  // namespace

void prepare_queries(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kPanels>(T, std::integral_constant<int, kPanels>) {
    launch(prepare_queries_kernel<T, kPanels>,
           {p.places() * p.group, kWarpgroupSize, sizeof(EdgeFactors<T, kPanels>)}, stream, p);
  });
}

void level_query_gradients(const Problem& p, int level, Stream stream) {
  with_tiling(p, [&]<class T, int kPanels>(T, std::integral_constant<int, kPanels>) {
    launch_walk<T, kPanels>(query_gradient_kernel<T, kPanels>, p.places(2 * readers_at(level)) * p.group, p,
                            level, stream);
  });
}

}  // namespace fla_verify::gpu::path
