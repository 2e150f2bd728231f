// What the warpgroups of a fused kernel share: their memory, and the barriers that hand it on.
//
// Shared memory: two feature buffers of 24 KB, six stages of 14 KB, for each reader a copy of the state and
// its own side, 42 KB, and 7 KB of steps: 223 KB.
#pragma once

#include "gpu/based/steps.cuh"

namespace fla_verify::gpu::taylor {

inline constexpr int kReaders = 2;
inline constexpr int kAhead = 2;  // chunks that the loader has in flight
inline constexpr int kStages = kAhead + 2 * kReaders;

// Named barriers. The first five are pairs, for even and odd steps. When the keeper has added step i,
// the readers have finished step i - 2, so kAdded frees the loader's stages as well as its features.
enum Barrier {
  kLoaded = 1,
  kAdded = 3,
  kCopied = 5,
  kRead = 7,
  kLoaderMaxima = 9,
  kKeeperAlone = 11,
  kStarted = 12,
  kSummed = 13
};

// Of a condition that all lanes share. The vote proves that to the compiler, which then keeps the products'
// descriptors in uniform registers.
FLA_DEVICE bool uniformly(bool condition) { return ballot(condition) != 0; }

FLA_DEVICE void signal(Barrier barrier, int step) { arrive_named(barrier + (step & 1), 2 * kWarpgroupSize); }
FLA_DEVICE void await(Barrier barrier, int step) { sync_named(barrier + (step & 1), 2 * kWarpgroupSize); }

// Takes the signals of the last two steps, or with a stride of 2 of one, so that none is left over.
FLA_DEVICE void drain(Barrier barrier, int steps, int stride = 1) {
  for (int step = steps - 2; step < steps; step += stride) {
    if (step >= 0) await(barrier, step);
  }
}

template <class T>
using KeyTile = Tile<T, kChunk, kChannels>;

template <class T>
struct alignas(1024) Stage {
  Others<1, 1, T> others;
  KeyTile<T> y;
  Maxima maxima;
  Units units;  // of its features
};

template <class T>
struct alignas(1024) OwnSide {
  Panel<T, kChunk> u, o;  // o is read by the query gradient, and written by the other passes
  KeyTile<T> x;
  float z[kChunk], dz[kChunk];
};

template <class T>
struct Shared {
  FeaturePanel<T> features[2][1];
  union {
    StateCopy<T> copies[kReaders];
    StoredState earlier;  // the sum of the earlier shares' totals
  };
  Stage<T> stages[kStages];
  OwnSide<T> own[kReaders];
  Steps steps;
  Maxima maxima;  // of the state
};

}  // namespace fla_verify::gpu::taylor
