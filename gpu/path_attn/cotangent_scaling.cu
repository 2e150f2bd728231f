// Finds each block's LargestRows. A thread block is one warpgroup, for one block of one key head.
#include "gpu/path_attn/cotangent_scaling.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

// The length of the longer of the lane's two rows.
FLA_DEVICE float longer_row(const GlobalMatrix& tokens, int tiles) {
  float squares[2] = {};
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    Fragment rows;
    read_tile<Fp16>(rows, tokens, tile);
    add_row_dots(squares, rows, rows);
  }
  return sqrtf(fmaxf(warp_sum<4>(squares[0]), warp_sum<4>(squares[1])));
}

__global__ void __launch_bounds__(kWarpgroupSize) largest_rows_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const Place at = p.place(block_index());
  if (at.idle()) return;
  const TokenRange tokens = at.tokens(at.block);
  LargestRows own{.v = fmaxf(longer_row(p.v.tokens(tokens, at.head), p.tiles), 0.0F)};
#pragma unroll 1
  for (int head = at.head * p.group; head < (at.head + 1) * p.group; ++head) {
    own.d_o = fmaxf(own.d_o, longer_row(p.d_o.tokens(tokens, head), p.tiles));
    own.dlse = fmaxf(own.dlse, fabsf(p.dlse.tokens(tokens, head).load(thread_index())));
  }
  auto& shares = shared_memory<float[3][kWarpgroupSize / kWarpSize]>();
  const auto barrier = [] { sync_block(); };
  const LargestRows all{block_largest(own.v, shares[0], barrier), block_largest(own.d_o, shares[1], barrier),
                        block_largest(own.dlse, shares[2], barrier)};
  if (thread_index() == 0) p.largest[p.key_entry(at, at.block)] = all;
}

}  // namespace

void find_largest_rows(const Problem& p, Stream stream) {
  if (p.largest != nullptr)
    launch(largest_rows_kernel,
           early({p.places(), kWarpgroupSize, sizeof(float[3][kWarpgroupSize / kWarpSize])}), stream, p);
}

}  // namespace fla_verify::gpu::path_attention
