// path_fwd_stage on the tensor cores: four products for each block of keys.
//
//   t = x W1^T      s = x K^T      x -= t W2      acc += softmax weights(s) V
//
// Ownership
//   Block: 192 queries of one head (128 if a head is wider than 64), and a warpgroup that only loads.
//   Warpgroup: 64 of them, with x and acc in fp32 registers. It sits out the blocks that are not before them.
//
// Shared memory: three stages of K, V, W1 and W2, 96 KB (192 KB for wide heads); fewer if the GPU has
// too little.
//
// Rounding: x to k's type for s, and to w's type for t; t to w's type; the weights to v's type. The carried
// x, the logits and the totals stay in fp32. Gates are taken relative to each block's last key, so that a
// large running sum cancels before it is scaled.
#include <algorithm>

#include "gpu/core/runtime.h"
#include "gpu/device/bulk.cuh"
#include "gpu/device/pipeline.cuh"
#include "gpu/device/tensor_map.cuh"
#include "gpu/path/stage.cuh"
#include "gpu/path/steps.cuh"

namespace fla_verify::gpu::path_stage {
namespace {

template <class Key, class W, int kTiles, int kKeys>
struct Tiling {
  static constexpr int kConsumers = kTiles == 1 ? 3 : 2;
  static constexpr int kQueries = kConsumers * 64;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  static constexpr int kConsumerRegisters = kTiles == 1 ? 160 : 240;

  struct Stage {
    SwizzledTile<Key, kKeys> k[kTiles], v[kTiles];
    SwizzledTile<W, kKeys> w1[kTiles], w2[kTiles];
    float bias[kKeys];  // of each key: logit_scale (anchor - g_cumsum)
    float anchor;
    char keeps_tiles_aligned[kTileAlignment - (kKeys + 1) * sizeof(float)];
  };
  static_assert(sizeof(Stage) % kTileAlignment == 0);

  // The blocks that any of a tile's queries visit.
  static FLA_DEVICE int blocks_before(const Chunk& queries) {
    return (queries.index * kQueries + queries.tokens.length - 1) / kKeys;
  }
};

struct TensorParams {
  TensorMap k, v, w1, w2;
  StageParams stage;
  int stages;
};

// Starts loading one block of keys. Blocks before a query's own are whole, so only channels are ragged.
template <class T, int kRows, int kTiles>
FLA_DEVICE void load_keys(SwizzledTile<T, kRows> (&tiles)[kTiles], const GlobalTensor& tensor,
                          [[maybe_unused]] const TensorMap& map, const TokenRange& keys, int head,
                          [[maybe_unused]] uint64_t& landed) {
#ifdef FLA_WGMMA
  if (map.usable) {
    if (thread_in_group() != 0) return;
    expect_bytes(landed, sizeof(tiles));
#pragma unroll
    for (int n = 0; n < kTiles; ++n)
      load_box(shared_address(tiles + n), &map, {n * kTileWidth, head, keys.begin, keys.batch}, landed);
    return;
  }
#endif
#pragma unroll 1
  for (int n = 0; n < kTiles; ++n)
    load_swizzled<kWarpgroupSize>(tiles[n], tensor.tokens(keys, head).from(0, n * kTileWidth),
                                  thread_in_group());
}

template <class Key, class W, int kTiles, int kKeys>
FLA_DEVICE void produce(auto& pipeline, const TensorParams& launch, const Chunk& queries) {
  using Tiles = Tiling<Key, W, kTiles, kKeys>;
  const StageParams& p = launch.stage;
  const int blocks = Tiles::blocks_before(queries), head = p.query_head(), key_head = head / p.group;
  if (blocks == 0) return;
  TokenRange keys{queries.whole.batch, queries.whole.begin + (blocks - 1) * kKeys, kKeys};

  // Gates are fetched a block ahead, so that the copies never wait for them.
  const int key = thread_index() % kWarpgroupSize;
  const auto gate_of = [&](int row) { return p.g_cumsum.tokens(keys, head).load(row); };
  float gate = gate_of(key), anchor = gate_of(kKeys - 1);
#pragma unroll 1
  while (keys.begin >= queries.whole.begin) {
    auto& stage = pipeline.producer_acquire();
    load_keys(stage.k, p.k, launch.k, keys, key_head, pipeline.full_barrier());
    load_keys(stage.v, p.v, launch.v, keys, key_head, pipeline.full_barrier());
    load_keys(stage.w1, p.w1, launch.w1, keys, key_head, pipeline.full_barrier());
    load_keys(stage.w2, p.w2, launch.w2, keys, key_head, pipeline.full_barrier());
    if (key < kKeys) stage.bias[key] = (anchor - gate) * p.logit_scale;
    if (key == 0) stage.anchor = anchor;
    keys.begin -= kKeys;
    if (key < kKeys && keys.begin >= queries.whole.begin) {
      gate = gate_of(key);
      anchor = gate_of(kKeys - 1);
    }
    pipeline.producer_commit();
  }
  pipeline.producer_tail();
}

// One warpgroup's 64 queries.
template <class Key, class W, int kTiles, int kKeys>
class Consumer {
 public:
  FLA_DEVICE Consumer(const StageParams& p, const Chunk& queries) : p_(p), queries_(queries) {}

  FLA_DEVICE void run(auto& pipeline, int consumer) {
    const int first_query = queries_.index * Tiles::kQueries, blocks = Tiles::blocks_before(queries_);
    const int own_blocks =
        consumer * 64 < queries_.tokens.length ? (first_query + consumer * 64 + 63) / kKeys : 0;
    const int warp_blocks = (first_query + warp_index() * 16) / kKeys;
    resume();
    pipeline.consumer_skip(blocks - own_blocks);
    for (int block = min(blocks, own_blocks) - 1; block >= 0; --block) {
      attend(pipeline.consumer_wait(), kKeys == 64 || block < warp_blocks);
      pipeline.consumer_release();
    }
    finish();
  }

 private:
  using Tiles = Tiling<Key, W, kTiles, kKeys>;
  using Stage = typename Tiles::Stage;
  static constexpr int kBlocks = kKeys / 16;
  static constexpr uint32_t kSignBits = 0x80008000;

  FLA_DEVICE GlobalMatrix own(const GlobalTensor& tensor) const {
    return tensor.tokens(queries_.tokens, p_.query_head()).from(warp_index() * 16);
  }

  template <class T>
  static FLA_DEVICE void load_head(HeadRows<kTiles>& rows, const GlobalMatrix& source) {
#pragma unroll
    for (int n = 0; n < kTiles * kTileBlocks; ++n)
      rows[n / kTileBlocks][n % kTileBlocks] = load_rows<T>(source, 0, 16 * n);
  }

  FLA_DEVICE void resume() {
    load_head<float>(softmax_.sum, own(p_.o));
    with_type(p_.q.dtype, [&]<class T>(T) { load_head<T>(x_, own(p_.q)); });
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(half);
      const float L = row < own(p_.L).rows ? own(p_.L).load(row) : 1.0F, M = own(p_.M).load(row);
      gate_[half] = own(p_.g_cumsum).load(row);
      softmax_.maximum[half] = resumed_maximum(L, M);
      factor[half] = fast_exp2(M - softmax_.maximum[half]);
      softmax_.total[half] = lane_index() % 4 == 0 ? L * factor[half] : 0.0F;
    }
    scale_rows(softmax_.sum, factor);
    normalize_rows(x_, logit_scale_);
#pragma unroll
    for (int half = 0; half < 2; ++half) logit_scale_[half] *= p_.logit_scale;
  }

  FLA_DEVICE void finish() {
    float log_total[2];
    softmax_.finish(log_total);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      store_rows<Key>(own(p_.o_new), 0, tile * kTileWidth, softmax_.sum[tile]);
    if (lane_index() % 4 != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) own(p_.L_new).store(lane_row(half), 0, log_total[half]);
  }

  // With blocks of 32, a warpgroup's first block is the own block of two of its warps, for which it is not
  // live.
  FLA_DEVICE void attend(const Stage& stage, bool live) {
    OperandA<Key> x_for_k[kTiles][kTileBlocks], weights[kBlocks];
    Accumulator dots[kBlocks];
    round_rows(x_for_k, x_);
    start_dots(dots, x_for_k, stage.k);
    float row_bias[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      row_bias[half] = live ? (gate_[half] - stage.anchor) * p_.logit_scale : -INFINITY;
    wait_products(dots);
    find_logits(dots, dots, logit_scale_, stage.bias);
    softmax_.weigh(weights, dots, row_bias);

    OperandA<W> x_for_w[kTiles][kTileBlocks], minus_t[kBlocks];
    Accumulator t[kBlocks];
    round_rows(x_for_w, x_);
    start_dots(t, x_for_w, stage.w1);
    start_mix(softmax_.sum, weights, stage.v);
    wait_products<1>(t);
    round_rows(minus_t, t);
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) minus_t[n].r[i] = live ? minus_t[n].r[i] ^ kSignBits : 0;
    }
    start_mix(x_, minus_t, stage.w2);
    wait_products(x_, softmax_.sum);
  }

  const StageParams& p_;
  const Chunk queries_;
  HeadRows<kTiles> x_;
  Softmax<kTiles> softmax_;
  float logit_scale_[2], gate_[2];
};

template <class Key, class W, int kTiles, int kKeys>
__global__ void __launch_bounds__((Tiling<Key, W, kTiles, kKeys>::kThreads), 1)
    stage_kernel(const __grid_constant__ TensorParams launch) {
  using Tiles = Tiling<Key, W, kTiles, kKeys>;
  const StageParams& p = launch.stage;
  const Chunk queries = p.queries(Tiles::kQueries);
  if (queries.tokens.length == 0) return;
  Pipeline<typename Tiles::Stage> pipeline(tile_memory<PipelineBarriers>(),
                                           &tile_memory<char>() + kTileAlignment, launch.stages,
                                           Tiles::kConsumers);
  run_roles<Tiles::kConsumers, Tiles::kConsumerRegisters>(
      Tiles::kConsumers, [&] { produce<Key, W, kTiles, kKeys>(pipeline, launch, queries); },
      [&](int consumer) { Consumer<Key, W, kTiles, kKeys>(p, queries).run(pipeline, consumer); });
}

template <class Key, class W, int kTiles, int kKeys>
void launch_tiling(const StageParams& p, Stream stream) {
  using Tiles = Tiling<Key, W, kTiles, kKeys>;
  constexpr size_t kStageBytes = sizeof(typename Tiles::Stage);
  const auto map = [&](const GlobalTensor& tensor) { return map_tensor(tensor, p.sequences, kKeys); };
  const int stages =
      static_cast<int>(std::min<size_t>((device_limits().shared_bytes - kTileAlignment) / kStageBytes, 3));
  launch(stage_kernel<Key, W, kTiles, kKeys>,
         {p.blocks(Tiles::kQueries), Tiles::kThreads, kTileAlignment + stages * kStageBytes}, stream,
         {map(p.k), map(p.v), map(p.w1), map(p.w2), p, stages});
}

template <class Key, class W>
void launch_types(const StageParams& p, Stream stream) {
  const bool wide = p.k.columns > kTileWidth || p.v.columns > kTileWidth;
  if (p.block_size == 64) {
    (wide ? launch_tiling<Key, W, 2, 64> : launch_tiling<Key, W, 1, 64>)(p, stream);
  } else {
    (wide ? launch_tiling<Key, W, 2, 32> : launch_tiling<Key, W, 1, 32>)(p, stream);
  }
}

}  // namespace

void launch_tensor_stage(const StageParams& params, Stream stream) {
  if (params.k.dtype == DType::kFp16) {
    launch_types<Fp16, Fp16>(params, stream);
  } else if (params.w1.dtype == DType::kFp16) {
    launch_types<Bf16, Fp16>(params, stream);
  } else {
    launch_types<Bf16, Bf16>(params, stream);
  }
}

}  // namespace fla_verify::gpu::path_stage
