// The gradients of the transforms, level by level from the top. A node's is the sum over the rows of its
// sibling that passed through it, and a share of its parent's, P_parent = P_right P_left:
//
//   dP_left = X^T dX + P_right^T dP_parent          dP_right = dK^T K + dP_parent P_left^T
//
// Only nodes with tokens on both sides have one. The first kernel sums over two blocks each, and the second
// adds those shares in a fixed order, or finds a small node's only share itself. A thread block is one
// warpgroup, for 64 x 64 elements. dP is Fine.
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

constexpr int kShareBlocks = 2;
constexpr int kShareStages = 3;

template <class T>
using ShareStages = SquareTile<T>[kShareStages][2];

// For a thread block with no work. One is enough to make the kernel end after those before it.
FLA_DEVICE void leave() {
  if (block_index() == 0) await_earlier_kernels();
}

// Shares need nothing from the levels above, so only the first kernel waits before it finds them.
FLA_DEVICE void begin_level(const Level& work) {
  if (work.level == work.p.levels - 2) await_earlier_kernels();
  let_next_kernel_start();
}

FLA_HOST_DEVICE bool has_several_shares(int level) { return 1 << level > kShareBlocks; }

// Adds the share of the blocks from `first` on to their sibling's gradient.
template <class T>
FLA_DEVICE void add_share(Fragment& sum, const Level& work, const TransformPart& part, int first) {
  const Problem& p = work.p;
  const Place& at = part.at;
  const bool queries = in_right_node(work.level, first);
  const int blocks = min(min(1 << work.level, kShareBlocks), at.blocks - first);
  const int terms = blocks * (queries ? p.group : 1);
  auto& stages = tile_memory<ShareStages<T>>();
  const auto start_term = [&](int term) {
    if (term < terms) {
      const int block = first + term % blocks;
      const int64_t entry = queries ? p.level_entry(at, at.head * p.group + term / blocks, work.level, block)
                                    : p.carried_entry(at, work.level, block);
      const SquareTile<T>* left = (queries ? p.level_queries : p.d_passed_keys).at<T>(entry);
      const SquareTile<T>* right = (queries ? p.d_passed_queries : p.carried_keys).at<T>(entry);
      start_copy(&stages[term % kShareStages][0], left + part.row);
      start_copy(&stages[term % kShareStages][1], right + part.column);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int term = 0; term < kShareStages - 1; ++term) start_term(term);
#pragma unroll 1
  for (int term = 0; term < terms; ++term) {
    wait_copies<kShareStages - 2>();
    publish_tiles();
    sync_block();
    start_term(term + kShareStages - 1);
    add_product(sum, transpose(stages[term % kShareStages][0]), stages[term % kShareStages][1]);
  }
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupSize) share_kernel(const __grid_constant__ Level work) {
  begin_level(work);
  const TransformPart part(work.p, kShareBlocks);
  const Place& at = part.at;
  if (at.idle() || !at.crossed(work.level, sibling(work.level, at.block))) return leave();
  Fragment sum = {};
  add_share<T>(sum, work, part, at.block);
  await_earlier_kernels();
  work.p.d_transform_shares.at(work.p.key_entry(at, at.block))[part.index].store(sum);
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupSize) node_kernel(const __grid_constant__ Level work) {
  begin_level(work);
  const Problem& p = work.p;
  using F = Fine<T>;
  const int level = work.level;
  const TransformPart part(p, 1 << level);
  const Place& at = part.at;
  if (!at.crossed(level, at.block)) return leave();
  const int other = sibling(level, at.block), end = min(other + (1 << level), at.blocks),
            parent = min(at.block, other);
  Fragment sum = {};
  if (!has_several_shares(level)) add_share<T>(sum, work, part, other);
  await_earlier_kernels();
  if (has_several_shares(level)) {
#pragma unroll 4
    for (int block = other; block < end; block += kShareBlocks) {
      Fragment share;
      p.d_transform_shares.at(p.key_entry(at, block))[part.index].load(share);
      for_each_element([&](int n, int i, int, int) { sum[n].x[i] += share[n].x[i]; });
    }
  }
  if (at.crossed(level + 1, parent)) {
    const SquareTile<F>* d_parent = p.d_transforms.at<F>(p.node_entry(at, level + 1, parent));
    const SquareTile<F>* transform = p.transforms.at<F>(p.node_entry(at, level, other));
#pragma unroll 1
    for (int i = 0; i < p.tiles; ++i) {
      if (at.block == parent) {
        add_stored_product<true, false>(sum, transform[i * p.tiles + part.row],
                                        d_parent[i * p.tiles + part.column]);
      } else {
        add_stored_product<false, true>(sum, d_parent[part.row * p.tiles + i],
                                        transform[part.column * p.tiles + i]);
      }
    }
  }
  write_square(p.d_transforms.at<F>(p.node_entry(at, level, at.block))[part.index], sum);
}

}  // namespace

void transform_gradients(const Problem& p, Stream stream) {
  with_type(p.q.dtype, [&]<class T>(T) {
    for (int level = p.levels - 2; level >= 0; --level) {  // the root's children each touch an end
      const Level work{p, level};
      if (has_several_shares(level))
        launch(share_kernel<T>, TransformPart::grid<T>(p, kShareBlocks, kShareStages), stream, work);
      launch(node_kernel<T>, TransformPart::grid<T>(p, 1 << level, kShareStages), stream, work);
    }
  });
}

}  // namespace fla_verify::gpu::path_attention
