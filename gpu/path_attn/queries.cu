// What the backward needs of each block of queries: its terms, its `do` as tiles, and its rows at the edge
// of every right node that holds them. A thread block is one warpgroup, for one block of one head.
//
// Rounding: as in the forward.
#include "gpu/path_attn/cotangent_scaling.cuh"
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

// The stages of the transforms take the places of o and do, and then of W and U.
template <class T, int kTiles>
struct QueryTiles {
  SquareTile<T> o[kTiles], d_o[kTiles], w[kTiles], u[kTiles], q[kTiles];
  static_assert(sizeof(TransformRows<Fine<T>, kTiles>) <= sizeof(o) + sizeof(d_o));
};

// It needs nothing from the kernel before it but, in fp16, the scale factor.
template <class T, int kTiles>
__global__ void __launch_bounds__(kWarpgroupSize, (kHopperCode && sizeof(T) == 2 && kTiles == 1 ? 5 : 1))
    prepare_queries_kernel(const __grid_constant__ Problem p) {
  const Place at = p.place(block_index() / p.group);
  if (at.idle()) return await_earlier_kernels();
  const int head = at.head * p.group + block_index() % p.group;
  const int64_t entry = p.query_entry(at, head, at.block);
  const TokenRange tokens = at.tokens(at.block);
  auto& s = tile_memory<QueryTiles<T, kTiles>>();
#pragma unroll 1
  for (int tile = 0; tile < kTiles; ++tile) {
    start_read(s.o[tile], p.o.tokens(tokens, head), tile);
    start_read(s.d_o[tile], p.d_o.tokens(tokens, head), tile);
    start_read(s.q[tile], p.q.tokens(tokens, head), tile);
  }
  start_copy(s.w, p.w_tiles.at<T>(p.key_entry(at, at.block)), kTiles);
  start_copy(s.u, p.u_tiles.at<T>(p.key_entry(at, at.block)), kTiles);

  const int half = lane_index() % 2, row = fragment_row(half);
  const float lse = p.lse.tokens(tokens, head).load(row), dlse = p.dlse.tokens(tokens, head).load(row);
  await_earlier_kernels();
  const float since = p.gates[entry].since[row];
  const LongSum before = p.gates[entry].before;
  const float down = inverse(cotangent_scale_factor<T>(p, at));
  share_tiles();
  float delta[2] = {};
#pragma unroll 1
  for (int tile = 0; tile < kTiles; ++tile) {
    Fragment o, d_o;
    assign(o, s.o[tile]);
    assign(d_o, s.d_o[tile]);
    convert<T>(d_o, down);
    add_row_dots(delta, o, d_o);
    if constexpr (kNeedsScaling<T>) {
      write_square(p.d_outputs.at<T>(entry)[tile], d_o, s.d_o[tile]);
    } else {
      copy_rows(p.d_outputs.at<T>(entry)[tile], s.d_o[tile]);
    }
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
  if (at.block == 0) return;

  // The queries pass the largest node that ends at their edge, again and again.
  sync_block();
  auto transforms = stream_transforms<Fine<T>, kTiles>([&, ahead = at.block]() mutable {
    const int level = level_at(ahead);
    ahead -= 1 << level;
    return ahead > 0 ? p.transforms.at<Fine<T>>(p.node_entry(at, level, ahead)) : nullptr;
  });
  Operand<T> x[kTiles], y;
  assign_tiles(x, s.q);
  find_overlaps(y, x, s.w);
  carry_to_edge(x, y, s.u);
#pragma unroll 1
  for (int edge = at.block;;) {
    SquareTile<T>* copy = p.level_queries.at<T>(p.level_entry(at, head, level_at(edge), at.block));
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) write_square(copy[tile], x[tile], s.q[tile]);
    edge -= 1 << level_at(edge);
    if (edge == 0) return;
    carry_queries(x, transforms);
  }
}

}  // namespace

void prepare_queries(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    launch(prepare_queries_kernel<T, kTiles>,
           early({p.places() * p.group, kWarpgroupSize, sizeof(QueryTiles<T, kTiles>)}), stream, p);
  });
}

}  // namespace fla_verify::gpu::path_attention
