// path_fwd_stage in fp32 multiply-adds, for fp32 inputs and unusual mixes of types. Nothing is rounded.
//
// Ownership
//   Block: 32 queries of one head, which lie in one block of either size.
//   Eight lanes share a query: each takes every eighth key for a dot product, and every eighth group of four
//   channels for a sum over keys.
//
// Shared memory: the queries, one block of K, V, W1 or W2 at a time, and each query's weights; 58 KB.
#include "gpu/core/runtime.h"
#include "gpu/device/tile.cuh"
#include "gpu/path/stage.cuh"

namespace fla_verify::gpu::path_stage {
namespace {

constexpr int kQueries = 32;
constexpr int kLanes = 8;
constexpr int kThreads = kQueries * kLanes;
constexpr int kMaxKeys = 64;
constexpr int kOwnChannels = kMaxHeadSize / kLanes;

struct Shared {
  Tile<float, kQueries, kMaxHeadSize> x;
  Tile<float, kMaxKeys, kMaxHeadSize> block;
  Tile<float, kQueries, kMaxKeys> weights;
};

FLA_DEVICE int own_query() { return thread_index() / kLanes; }
FLA_DEVICE int own_key(int n) { return thread_index() % kLanes + n * kLanes; }
FLA_DEVICE int own_channel(int n) { return 4 * own_key(n / 4) + n % 4; }

FLA_DEVICE void load_block(Shared& shared, const GlobalMatrix& source) {
  sync_block();
  load_tile<kThreads>(shared.block, source);
  commit_copies();
  wait_copies();
  sync_block();
}

FLA_DEVICE float dot(const Shared& shared, int key, int channels) {
  float4 sum{};
  for (int c = 0; c < channels; c += 4) {
    const float4 x = as_vector<float4>(shared.x.at(own_query(), c)),
                 y = as_vector<float4>(shared.block.at(key, c));
    sum = {fmaf(x.x, y.x, sum.x), fmaf(x.y, y.y, sum.y), fmaf(x.z, y.z, sum.z), fmaf(x.w, y.w, sum.w)};
  }
  return (sum.x + sum.y) + (sum.z + sum.w);
}

// sum = the query's weights times the block.
FLA_DEVICE void mix(float (&sum)[kOwnChannels], const Shared& shared, int keys) {
#pragma unroll
  for (int n = 0; n < kOwnChannels; ++n) sum[n] = 0.0F;
  for (int key = 0; key < keys; ++key) {
    const float weight = shared.weights(own_query(), key);
#pragma unroll
    for (int n = 0; n < kOwnChannels; n += 4) {
      const float4 y = as_vector<float4>(shared.block.at(key, own_channel(n)));
      sum[n] += weight * y.x;
      sum[n + 1] += weight * y.y;
      sum[n + 2] += weight * y.z;
      sum[n + 3] += weight * y.w;
    }
  }
}

__global__ void __launch_bounds__(kThreads) plain_stage_kernel(const __grid_constant__ StageParams p) {
  auto& shared = shared_memory<Shared>();
  const Chunk queries = p.queries(kQueries);
  if (queries.tokens.length == 0) return;
  const int head = p.query_head(), query = own_query(), own_keys = p.block_size / kLanes;
  const auto own = [&](const GlobalTensor& tensor) { return tensor.tokens(queries.tokens, head); };

  load_tile<kThreads>(shared.x, own(p.q));
  const float L = query < queries.tokens.length ? own(p.L).load(query) : 1.0F, M = own(p.M).load(query);
  const float gate = own(p.g_cumsum).load(query);
  float maximum = resumed_maximum(L, M), total = L * exp2f(M - maximum);
  float sum[kOwnChannels], part[kOwnChannels];
#pragma unroll
  for (int n = 0; n < kOwnChannels; ++n) sum[n] = own(p.o).load(query, own_channel(n)) * exp2f(M - maximum);
  commit_copies();
  wait_copies();

  for (int block = queries.index * kQueries / p.block_size - 1; block >= 0; --block) {
    const TokenRange keys = queries.whole.part(block * p.block_size, p.block_size);

    // The softmax step.
    load_block(shared, p.k.tokens(keys, head / p.group));
    float top = maximum, added = 0.0F;
    for (int n = 0; n < own_keys; ++n) {
      const float decay = gate - p.g_cumsum.tokens(keys, head).load(own_key(n));
      const float logit = (dot(shared, own_key(n), p.k.columns) + decay) * p.logit_scale;
      shared.weights(query, own_key(n)) = logit;
      top = fmaxf(top, logit);
    }
    top = warp_max<kLanes>(top);
    for (int n = 0; n < own_keys; ++n) {
      float& weight = shared.weights(query, own_key(n));
      weight = exp2f(weight - top);
      added += weight;
    }
    const float keep = exp2f(maximum - top);
    maximum = top;
    total = total * keep + warp_sum<kLanes>(added);
    load_block(shared, p.v.tokens(keys, head / p.group));
    mix(part, shared, p.block_size);
#pragma unroll
    for (int n = 0; n < kOwnChannels; ++n) sum[n] = sum[n] * keep + part[n];

    // The block's transform.
    load_block(shared, p.w1.tokens(keys, head / p.group));
    for (int n = 0; n < own_keys; ++n)
      shared.weights(query, own_key(n)) = dot(shared, own_key(n), p.k.columns);
    load_block(shared, p.w2.tokens(keys, head / p.group));
    mix(part, shared, p.block_size);
#pragma unroll
    for (int n = 0; n < kOwnChannels; ++n) shared.x(query, own_channel(n)) -= part[n];
  }

#pragma unroll
  for (int n = 0; n < kOwnChannels; ++n) own(p.o_new).store(query, own_channel(n), sum[n] / total);
  if (own_key(0) == 0) own(p.L_new).store(query, 0, log2f(total) + maximum);
}

}  // namespace

void launch_plain_stage(const StageParams& params, Stream stream) {
  launch(plain_stage_kernel, {params.blocks(kQueries), kThreads, sizeof(Shared)}, stream, params);
}

}  // namespace fla_verify::gpu::path_stage
