// What the warpgroups of a fused kernel share: their memory, and the two pipelines that hand it on.
//
// Shared memory: two feature buffers of 24 KB, six stages of 14 KB, for each consumer a copy of the state and
// its own side, 42 KB, and 7 KB of steps: 223 KB.
#pragma once

#include "gpu/based/steps.cuh"
#include "gpu/device/pipeline.cuh"

namespace fla_verify::gpu::based_attention {

inline constexpr int kConsumers = 2;
inline constexpr int kAhead = 2;  // chunks that the producer has in flight
inline constexpr int kStages = kAhead + 2 * kConsumers;

// The first is a pair, for even and odd steps.
enum NamedBarrier { kProducerMaxima = 1, kUpdaterAlone = 3, kStarted, kSummed };

// Of a condition that all lanes share. The vote proves that to the compiler, which then keeps the products'
// descriptors in uniform registers.
FLA_DEVICE bool uniformly(bool condition) { return ballot(condition) != 0; }

// Both pipelines have two stages. A role may take every other step, so their states follow from the step.
FLA_DEVICE PipelineState turn(int step) { return {step & 1, step >> 1}; }

template <class T>
using KeyTile = Tile<T, kChunk, kChannels>;

template <class T>
struct alignas(1024) Stage {
  Others<1, 1, T> others;
  KeyTile<T> y;
  Maxima maxima;
  ScaleFactors scale_factors;  // of its features
};

template <class T>
struct alignas(1024) OwnSide {
  SwizzledTile<T, kChunk> u, o;  // o is read by the query gradient, and written by the other passes
  KeyTile<T> x;
  float z[kChunk], dz[kChunk];
};

template <class T>
struct Shared {
  FeatureTile<T> features[2][1];
  union {
    StateCopy<T> copies[kConsumers];
    StoredState earlier;  // the sum of the earlier splits' totals
  };
  Stage<T> stages[kStages];
  OwnSide<T> own[kConsumers];
  Steps steps;
  Maxima maxima[2];  // of the state, for even and odd steps

  // The features go from the producer to the updater, and the copies on to the consumers. When the updater
  // has added step i, the consumers have finished step i - 2, so empty features free a Stage too.
  PipelineBarriers features_pipeline, copies_pipeline;

  // Every thread of the block calls it.
  FLA_DEVICE void init() {
    features_pipeline.init(kWarpgroupSize, kWarpgroupSize);
    copies_pipeline.init(kWarpgroupSize, kWarpgroupSize);
    sync_block();
  }
};

}  // namespace fla_verify::gpu::based_attention
