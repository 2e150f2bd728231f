// The gradients of one level's transforms. A node's is the sum over the rows of its sibling that passed
// through it, and a share of its parent's, P_parent = P_right P_left:
//
//   dP_left = X^T dX + P_right^T dP_parent          dP_right = dK^T K + dP_parent P_left^T
//
// Only nodes with tokens on both sides have one. The first kernel sums over a few blocks each, and the second
// adds those shares in a fixed order. A thread block is one warpgroup, for 64 x 64 elements. dP is Fine.
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path {
namespace {

constexpr int kShareStages = 3;

template <class T>
using ShareStages = Sheet<T>[kShareStages][2];

FLA_HOST_DEVICE int share_blocks(int level) { return level < 1 ? 1 : 2; }

template <class T>
__global__ void __launch_bounds__(kWarpgroupSize) share_kernel(const __grid_constant__ Walk walk) {
  await_earlier_kernels();
  const Problem& p = walk.p;
  const TransformPart part(p, share_blocks(walk.level));
  const Place& at = part.at;
  if (at.idle() || !at.crossed(walk.level, sibling(walk.level, at.block))) return;
  const bool queries = in_right_node(walk.level, at.block);
  const int blocks = min(share_blocks(walk.level), at.blocks - at.block);
  const int terms = blocks * (queries ? p.group : 1);
  auto& stages = panel_memory<ShareStages<T>>();
  const auto start_term = [&](int term) {
    if (term < terms) {
      const int block = at.block + term % blocks;
      const int64_t entry = p.level_entry(at, at.head * p.group + term / blocks, walk.level, block);
      const Sheet<T>* left =
          queries ? p.level_queries.at<T>(entry) : p.d_passed_keys.at<T>(p.key_entry(at, block));
      const Sheet<T>* right = queries ? p.d_passed_queries.at<T>(entry)
                                      : p.carried_keys.at<T>(p.carried_entry(at, walk.level, block));
      start_copy(&stages[term % kShareStages][0], left + part.row);
      start_copy(&stages[term % kShareStages][1], right + part.column);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int term = 0; term < kShareStages - 1; ++term) start_term(term);
  Strip sum = {};
#pragma unroll 1
  for (int term = 0; term < terms; ++term) {
    wait_copies<kShareStages - 2>();
    publish_panels();
    sync_block();
    start_term(term + kShareStages - 1);
    add_product(sum, transpose(stages[term % kShareStages][0]), stages[term % kShareStages][1]);
  }
  p.d_transform_shares.at(p.key_entry(at, at.block))[part.index].store(sum);
}

template <class F>
__global__ void __launch_bounds__(kWarpgroupSize) node_kernel(const __grid_constant__ Walk walk) {
  await_earlier_kernels();
  const Problem& p = walk.p;
  const int level = walk.level;
  const TransformPart part(p, 1 << level);
  const Place& at = part.at;
  if (!at.crossed(level, at.block)) return;
  const int other = sibling(level, at.block), end = min(other + (1 << level), at.blocks),
            parent = min(at.block, other);
  Strip sum = {};
#pragma unroll 4
  for (int block = other; block < end; block += share_blocks(level)) {
    Strip share;
    p.d_transform_shares.at(p.key_entry(at, block))[part.index].load(share);
    for_each_element([&](int n, int i, int, int) { sum[n].x[i] += share[n].x[i]; });
  }
  if (at.crossed(level + 1, parent)) {
    const Sheet<F>* d_parent = p.d_transforms.at<F>(p.node_entry(at, level + 1, parent));
    const Sheet<F>* transform = p.transforms.at<F>(p.node_entry(at, level, other));
#pragma unroll 1
    for (int i = 0; i < p.panels; ++i) {
      if (at.block == parent) {
        add_stored_product<true, false>(sum, transform[i * p.panels + part.row],
                                        d_parent[i * p.panels + part.column]);
      } else {
        add_stored_product<false, true>(sum, d_parent[part.row * p.panels + i],
                                        transform[part.column * p.panels + i]);
      }
    }
  }
  write_sheet(p.d_transforms.at<F>(p.node_entry(at, level, at.block))[part.index], sum);
}

}  // namespace

void level_transform_gradients(const Problem& p, int level, Stream stream) {
  if (level + 1 == p.levels) return;  // the root's children each touch an end
  with_type(p.q.dtype, [&]<class T>(T) {
    launch(share_kernel<T>, TransformPart::grid<T>(p, share_blocks(level), kShareStages), stream,
           Walk{p, level, 0});
    launch(node_kernel<Fine<T>>, TransformPart::grid<Fine<T>>(p, 1 << level), stream, Walk{p, level, 0});
  });
}

}  // namespace fla_verify::gpu::path
