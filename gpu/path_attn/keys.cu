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

FLA_DEVICE uint32_t to_fp16(uint32_t high_pair, uint32_t low_pair) {
  const float2 high = unpack<Bf16>(high_pair), low = unpack<Bf16>(low_pair);
  return pack<Fp16>(high.x + low.x, high.y + low.y);
}

// Writes a Fine tile in shared memory to the workspace, rounded to T.
template <class T>
FLA_DEVICE void narrow(SquareTile<T>& target, const SquareTile<Fine<T>>& source) {
  constexpr int kVectors = sizeof(SquareTile<T>) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kVectors; first += kWarpgroupSize) {
    const int index = first + group_thread();
    uint4 vector = reinterpret_cast<const uint4*>(&source)[index];  // of a Split tile's high part
    if constexpr (std::is_same_v<T, Fp16>) {
      const uint4 low = reinterpret_cast<const uint4*>(&source.low)[index];
      vector = {to_fp16(vector.x, low.x), to_fp16(vector.y, low.y), to_fp16(vector.z, low.z),
                to_fp16(vector.w, low.w)};
    }
    reinterpret_cast<uint4*>(&target)[index] = vector;
  }
}

// Copies a tile of a block's tokens to the workspace.
template <class T>
FLA_DEVICE void copy_tile(SquareTile<T>& target, const GlobalMatrix& tokens, int tile) {
  if (sizeof(T) != 2 || !tokens.vectorized || tokens.columns % 8 != 0) {
    Operand<T> rows;
    read_tile(rows, tokens, tile);
    return write_square(target, rows);
  }
  constexpr int kRowStep = kWarpgroupSize / 8;
  const int first = group_thread() / 8, column = group_thread() % 8 * 8;
  const GlobalMatrix source = tokens.from(first, tile * kTileWidth + column);
  uint4 vectors[kBlock / kRowStep] = {};
#pragma unroll
  for (int row = 0; row < kBlock; row += kRowStep) {
    if (source.contains(row, 0))
      vectors[row / kRowStep] =
          as_vector<uint4>(reinterpret_cast<const T*>(source.data) + row * source.row_stride);
  }
#pragma unroll
  for (int row = 0; row < kBlock; row += kRowStep)
    store_vector(target.at(first + row, column), vectors[row / kRowStep]);
}

// It starts beside sum_gates, which has waited for the inputs and writes nothing that this kernel touches.
template <class T, int kTiles>
__global__ void __launch_bounds__(kWarpgroupSize, (kHopperCode && kTiles == 1 ? 4 : 2))
    factor_kernel(const __grid_constant__ Problem p) {
  const Place at = p.place(block_index());
  if (at.idle()) return await_earlier_kernels();
  const int64_t entry = p.key_entry(at, at.block);
  auto& factors = tile_memory<Factors<T, kTiles>>();
  factors.build(p, at, reinterpret_cast<Square&>(factors.u[kTiles - 1]),
                [&] { prefetch_tokens<T>(p.v.tokens(at.tokens(at.block), at.head)); });
  await_earlier_kernels();
  narrow(*p.c_tiles.at<T>(entry), factors.c);
#pragma unroll 1
  for (int i = 0; i < kTiles; ++i) {
    Operand<T> keys;
    read_tile(keys, p.k.tokens(at.tokens(at.block), at.head), i);
    copy_tile(p.values.at<T>(entry)[i], p.v.tokens(at.tokens(at.block), at.head), i);
    narrow(p.w_tiles.at<T>(entry)[i], factors.w[i]);
    narrow(p.u_tiles.at<T>(entry)[i], factors.u[i]);
    write_square(p.keys.at<T>(entry)[i], keys);
    Fragment fragment;
    assign(fragment, keys);
    add_product(fragment, transpose(factors.c), factors.w[i]);
    write_square(p.edge_keys.at<T>(entry)[i], fragment);
    if (at.block == 0) continue;  // nothing passes through the first block
#pragma unroll 1
    for (int j = 0; j < kTiles; ++j) {
      for_each_element([&](int n, int e, int row, int column) {
        fragment[n].x[e] = i == j && row == column ? 1.0F : 0.0F;
      });
      add_product(fragment, transpose(factors.w[i]), factors.u[j]);
      write_square(p.transforms.at<Fine<T>>(entry)[i * kTiles + j], fragment);
    }
  }
}

// P = P_right P_left
template <class F>
__global__ void __launch_bounds__(kWarpgroupSize) join_kernel(const __grid_constant__ Level work) {
  await_earlier_kernels();
  const Problem& p = work.p;
  const TransformPart part(p, 1 << work.level);
  const Place& at = part.at;
  const int middle = at.block + (1 << work.level) / 2;
  if (at.block == 0 || middle >= at.blocks) return;
  const SquareTile<F>* left = p.transforms.at<F>(p.node_entry(at, work.level - 1, at.block));
  const SquareTile<F>* right = p.transforms.at<F>(p.node_entry(at, work.level - 1, middle));
  Fragment product = {};
#pragma unroll 1
  for (int i = 0; i < p.tiles; ++i) {
    add_stored_product<false, false>(product, right[part.row * p.tiles + i], left[i * p.tiles + part.column]);
  }
  write_square(p.transforms.at<F>(p.node_entry(at, work.level, at.block))[part.index], product);
}

template <class T, int kTiles>
__global__ void __launch_bounds__(kWarpgroupSize, (kHopperCode && kTiles == 1 ? 5 : 1))
    carry_keys_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const Place at = p.place(block_index());
  if (at.idle()) return;
  Fragment keys[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile)
    read_square(keys[tile], p.edge_keys.at<T>(p.key_entry(at, at.block))[tile]);
#pragma unroll 1
  for (int level = 0; level < p.levels; ++level) {
    const int first = sibling(level, at.block);
    if (first < at.block || first >= at.blocks) continue;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      write_square(p.carried_keys.at<T>(p.carried_entry(at, level, at.block))[tile], keys[tile]);
    }
    if (!at.crossed(level, first) && !p.k_cache.present()) return;
    TransformRows<Fine<T>, kTiles> rows{p.transforms.at<Fine<T>>(p.node_entry(at, level, first))};
    pass_through<true, T>(keys, rows);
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
    constexpr size_t kTileBytes = sizeof(SquareTile<Fine<T>>);
    const size_t factor_bytes = sizeof(Factors<T, kTiles>) - kTileBytes + sizeof(Square);
    launch(factor_kernel<T, kTiles>, early({p.places(), kWarpgroupSize, factor_bytes}), stream, p);
    for (int level = 1; level < p.levels; ++level) {
      launch(join_kernel<Fine<T>>, TransformPart::grid<Fine<T>>(p, 1 << level), stream, Level{p, level});
    }
    launch(carry_keys_kernel<T, kTiles>, early({p.places(), kWarpgroupSize, kTiles * kTileBytes}), stream, p);
  });
}

}  // namespace fla_verify::gpu::path_attention
