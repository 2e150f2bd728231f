// Everything that depends on the keys alone: each block's factors, the nodes' transforms, and the keys at the
// edge of every left node that holds them. Carried through all later nodes, they are k_cache.
//
// A thread block is one warpgroup, for one block of one head, or for 64 x 64 elements of a transform.
//
// Rounding to the inputs' type: the copies of W, U and C that the queries use; the keys at their block's
// edge; and each level's copy of them. Between levels the keys stay in fp32, and transforms are Fine.
#include "gpu/path_attn/keys.cuh"
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

// Other keys take too many registers, and are read again from the workspace.
template <class T>
constexpr bool kHoldsKeys = std::is_same_v<T, Bf16>;

// Whether any rows pass through a node. For k_cache, keys also pass those at the sequence's end.
FLA_DEVICE bool is_passed(const Problem& p, const Place& at, int level, int first) {
  return at.crossed(level, first) || (first > 0 && p.k_cache.present());
}

// It runs beside sum_gates, which has waited for the inputs and writes nothing that this kernel touches.
template <class T, int kTiles>
__global__ void __launch_bounds__(kWarpgroupSize, (kHopperCode && kTiles == 1 ? 4 : 2))
    factor_kernel(const __grid_constant__ Problem p) {
  let_next_kernel_start();
  if (block_index() + 1 == static_cast<int>(gridDim.x)) await_earlier_kernels();  // so that it ends last
  const Place at = p.place(block_index());
  if (at.idle()) return;
  const int64_t entry = p.key_entry(at, at.block);
  const TokenRange tokens = at.tokens(at.block);
  auto& factors = tile_memory<Factors<T, kTiles>>();
  auto* values = reinterpret_cast<SquareTile<T>*>(&factors.c);  // where 16-bit ones wait
#pragma unroll 1
  for (int i = 0; i < kTiles; ++i)
    start_read(sizeof(T) == 2 ? values[i] : p.values.at<T>(entry)[i], p.v.tokens(tokens, at.head), i);
  Operand<Exact<T>> exact_keys[kTiles];
  const auto copy_inputs = [&] {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      if constexpr (sizeof(T) == 2) copy_rows(p.values.at<T>(entry)[i], values[i]);
      copy_rows(p.keys.at<T>(entry)[i], factors.keys(i));
      if constexpr (kHoldsKeys<T>) assign(exact_keys[i], factors.keys(i));
    }
  };
  factors.build(p, at, reinterpret_cast<Square&>(factors.u[kTiles - 1]), copy_inputs, [](const Fragment&) {});
  copy_rows(*p.c_tiles.at<T>(entry), factors.c);
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    Fragment keys;
    if constexpr (kHoldsKeys<T>) {
      assign(keys, exact_keys[i]);
    } else {
      read_square(keys, p.keys.at<T>(entry)[i]);
    }
    Products<T>::begin(keys);
    start_product(keys, transpose(factors.c), factors.w[i]);
    Products<T>::commit();
    copy_rows(p.w_tiles.at<T>(entry)[i], factors.w[i]);
    copy_rows(p.u_tiles.at<T>(entry)[i], factors.u[i]);
    Products<T>::wait(keys);
    if (at.block + 1 < at.blocks) {
      write_square(p.carried_keys.at<T>(p.carried_entry(at, level_at(at.block + 1), at.block))[i], keys);
    } else if (p.k_cache.present()) {
      write_tile<T>(p.k_cache.tokens(tokens, at.head), i, keys);
    }
  }
  if (!is_passed(p, at, 0, at.block)) return;
#pragma unroll 1
  for (int part = 0; part < kTiles * kTiles; ++part) {
    const int i = part / kTiles, j = part % kTiles;
    Fragment transform;
    for_each_element([&](int n, int e, int row, int column) {
      transform[n].x[e] = i == j && row == column ? 1.0F : 0.0F;
    });
    add_product(transform, transpose(factors.w[i]), factors.u[j]);
    write_square(p.transforms.at<Fine<T>>(entry)[part], transform);
  }
}

// P = P_right P_left
template <class F>
__global__ void __launch_bounds__(kWarpgroupSize) join_kernel(const __grid_constant__ Level work) {
  const Problem& p = work.p;
  const TransformPart part(p, 1 << work.level);
  const Place& at = part.at;
  const int middle = at.block + (1 << work.level) / 2;
  await_earlier_kernels();
  if (middle >= at.blocks || !is_passed(p, at, work.level, at.block)) return;
  const SquareTile<F>* left = p.transforms.at<F>(p.node_entry(at, work.level - 1, at.block));
  const SquareTile<F>* right = p.transforms.at<F>(p.node_entry(at, work.level - 1, middle));
  Fragment product = {};
#pragma unroll 1
  for (int i = 0; i < p.tiles; ++i) {
    add_stored_product<false, false>(product, right[part.row * p.tiles + i], left[i * p.tiles + part.column]);
  }
  write_square(p.transforms.at<F>(p.node_entry(at, work.level, at.block))[part.index], product);
}

// The keys pass the largest node that starts at their edge, again and again. factor_kernel has written their
// first copy.
template <class T, int kTiles>
__global__ void __launch_bounds__(kWarpgroupSize, (kHopperCode && kTiles == 1 ? 4 : 1))
    carry_keys_kernel(const __grid_constant__ Problem p) {
  const Place at = p.place(block_index());
  await_earlier_kernels();
  const auto passes = [&](int edge) { return edge < at.blocks && is_passed(p, at, level_at(edge), edge); };
  const auto copy = [&](int edge) {
    return p.carried_keys.at<T>(p.carried_entry(at, level_at(edge), at.block));
  };
  int edge = at.block + 1;
  if (!passes(edge)) return;
  auto transforms = stream_transforms<Fine<T>, kTiles>([&, ahead = edge]() mutable {
    const int first = ahead;
    ahead += 1 << level_at(first);
    return passes(first) ? p.transforms.at<Fine<T>>(p.node_entry(at, level_at(first), first)) : nullptr;
  });
  Fragment keys[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) read_square(keys[tile], copy(edge)[tile]);
#pragma unroll 1
  while (passes(edge)) {
    pass_through<true, T>(keys, transforms);
    edge += 1 << level_at(edge);
    if (edge >= at.blocks) break;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) write_square(copy(edge)[tile], keys[tile]);
  }
  if (!p.k_cache.present()) return;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    write_tile<T>(p.k_cache.tokens(at.tokens(at.block), at.head), tile, keys[tile]);
  }
}

}  // namespace

void prepare_keys(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    constexpr size_t kStreamBytes = sizeof(TransformStages<Fine<T>, kTiles>);
    const size_t factor_bytes = sizeof(Factors<T, kTiles>) - sizeof(SquareTile<Fine<T>>) + sizeof(Square);
    launch(factor_kernel<T, kTiles>, early({p.places(), kWarpgroupSize, factor_bytes}), stream, p);
    const int top = p.levels - (p.k_cache.present() ? 1 : 2);  // the root's children each touch an end
    for (int level = 1; level <= top; ++level) {
      launch(join_kernel<Fine<T>>, TransformPart::grid<Fine<T>>(p, 1 << level), stream, Level{p, level});
    }
    launch(carry_keys_kernel<T, kTiles>, early({p.places(), kWarpgroupSize, kStreamBytes}), stream, p);
  });
}

}  // namespace fla_verify::gpu::path_attention
