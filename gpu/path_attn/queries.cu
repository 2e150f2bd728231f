// What the backward needs of each block of queries: its terms, its `do` as tiles, and its rows at the edge
// of every right node that holds them. A thread block is one warpgroup, for one block of one head.
//
// Rounding: as in the forward.
#include "gpu/path_attn/cotangent_scaling.cuh"
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

template <class T, int kTiles>
struct EdgeFactors {
  SquareTile<T> w[kTiles], u[kTiles];
};

template <class T, int kTiles>
__global__ void __launch_bounds__(kWarpgroupSize) prepare_queries_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const Place at = p.place(block_index() / p.group);
  if (at.idle()) return;
  const int head = at.head * p.group + block_index() % p.group;
  const int64_t entry = p.query_entry(at, head, at.block);
  const TokenRange tokens = at.tokens(at.block);
  auto& factors = tile_memory<EdgeFactors<T, kTiles>>();
  start_copy(factors.w, p.w_tiles.at<T>(p.key_entry(at, at.block)), kTiles);
  start_copy(factors.u, p.u_tiles.at<T>(p.key_entry(at, at.block)), kTiles);

  const int half = lane_index() % 2, row = fragment_row(half);
  const float lse = p.lse.tokens(tokens, head).load(row), dlse = p.dlse.tokens(tokens, head).load(row);
  const float since = p.gates[entry].since[row];
  const LongSum before = p.gates[entry].before;
  Operand<T> x[kTiles], y;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) read_tile(x[tile], p.q.tokens(tokens, head), tile);
  const float down = inverse(cotangent_scale_factor<T>(p, at));
  float delta[2] = {};
#pragma unroll 1
  for (int tile = 0; tile < kTiles; ++tile) {
    Fragment o, d_o;
    read_tile<T>(o, p.o.tokens(tokens, head), tile);
    read_tile<T>(d_o, p.d_o.tokens(tokens, head), tile);
    convert<T>(d_o, down);
    add_row_dots(delta, o, d_o);
    write_square(p.d_outputs.at<T>(entry)[tile], d_o);
  }
  QueryTerms& terms = p.query_terms[entry];
  const float deltas[2] = {warp_sum<4>(delta[0]), warp_sum<4>(delta[1])};
  if (lane_index() % 4 < 2) {
    const float log_total = row < tokens.length ? lse * kLog2E : INFINITY;
    terms.log_total[row] = log_total;
    terms.shift[row] = since - log_total;
    terms.offset[row] = p.scale * (dlse * down - (half == 0 ? deltas[0] : deltas[1]));
    if (row == 0) terms.before = before;
    p.d_gate_sums[entry * kBlock + row] = 0.0F;
  }

  share_tiles();
  if (at.block == 0) return;
  find_overlaps(y, x, factors.w);
  carry_to_edge(x, y, factors.u);
  sync_block();  // the transforms take the factors' place
  static_assert(sizeof(typename TransformRows<Fine<T>, kTiles>::Rows) <= sizeof(factors));
#pragma unroll 1
  for (int level = 0; level < p.levels; ++level) {
    if (!in_right_node(level, at.block)) continue;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      write_square(p.level_queries.at<T>(p.level_entry(at, head, level, at.block))[tile], x[tile]);
    const int first = sibling(level, at.block);
    if (first == 0) return;
    TransformRows<Fine<T>, kTiles> rows{p.transforms.at<Fine<T>>(p.node_entry(at, level, first))};
    carry_queries(x, rows);
  }
}

}  // namespace

void prepare_queries(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    launch(prepare_queries_kernel<T, kTiles>,
           early({p.places() * p.group, kWarpgroupSize, sizeof(EdgeFactors<T, kTiles>)}), stream, p);
  });
}

}  // namespace fla_verify::gpu::path_attention
