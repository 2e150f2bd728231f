// The 16-bit format in which the chunked kernels hand matrices to one another.
//
// Each 8x8 quarter of a 16x16 block is stored in one piece. A warp then writes a block straight from its
// registers in whole cache lines; a copy to shared memory is linear, with no edges or padding; and both
// load_matrices and wgmma read it either way round without bank conflicts.
#pragma once

#include "gpu/device/mma.cuh"

namespace fla_verify::gpu::chunked {

inline constexpr int kChunk = 64;  // tokens in a chunk, and channels in a tile
inline constexpr int kSide = 4;    // blocks along either
inline constexpr int kChunkThreads = kSide * kWarpSize;
inline constexpr int kQuarterWords = kWarpSize;

// The row of blocks that goes with this warp.
FLA_DEVICE int own_block_row() { return warp_index() % kSide; }

// A view of a 16x16 block, whose lower quarters lie kDown words after its upper ones.
template <int kDown>
struct Block {
  uint32_t* words;

  // Stores and loads by each lane of its own registers, in global or shared memory.
  template <class T>
  FLA_DEVICE void put(const OperandA<T>& a) const {
#pragma unroll
    for (int m = 0; m < 4; ++m) quarter(m % 2, m / 2)[lane_index()] = a.r[m];
  }

  template <class T>
  FLA_DEVICE OperandA<T> get() const {
    OperandA<T> a;
#pragma unroll
    for (int m = 0; m < 4; ++m) a.r[m] = quarter(m % 2, m / 2)[lane_index()];
    return a;
  }

  // In shared memory, as the stores and loads of mma.cuh.
  template <class T>
  FLA_DEVICE void put_shared(const OperandA<T>& a) const {
    store_matrices(const_cast<uint32_t*>(down()), a.r);
  }

  template <class T>
  FLA_DEVICE OperandA<T> a_transposed() const {
    OperandA<T> a;
    load_matrices<true>(a.r, across());
    return a;
  }

  template <class T>
  FLA_DEVICE OperandB<T> b() const {
    OperandB<T> b;
    load_matrices(b.r, across());
    return b;
  }

  template <class T>
  FLA_DEVICE OperandB<T> b_transposed() const {
    OperandB<T> b;
    load_matrices<true>(b.r, down());
    return b;
  }

  FLA_DEVICE uint32_t* quarter(int lower, int right) const {
    return words + (lower * kDown + right * kQuarterWords);
  }
  FLA_DEVICE const uint32_t* down() const {
    const int lane = lane_index();
    return quarter(lane >> 3 & 1, lane >> 4) + (lane & 7) * 4;
  }
  FLA_DEVICE const uint32_t* across() const {
    const int lane = lane_index();
    return quarter(lane >> 4, lane >> 3 & 1) + (lane & 7) * 4;
  }
};

// 64 x 64, with its quarters row by row.
struct alignas(128) Square {
  static constexpr int kDown = 2 * kSide * kQuarterWords;
  uint32_t words[2 * kSide * kDown];

  FLA_DEVICE Block<kDown> at(int row, int column) const {
    return {const_cast<uint32_t*>(words) + 2 * (row * kDown + column * kQuarterWords)};
  }
};

// The blocks of a 64 x 64 matrix on and below its diagonal, one after another.
struct alignas(128) Triangle {
  static constexpr int kDown = 2 * kQuarterWords;
  uint32_t words[kSide * (kSide + 1) * kDown];

  FLA_DEVICE Block<kDown> at(int row, int column) const {
    return {const_cast<uint32_t*>(words) + 2 * kDown * (row * (row + 1) / 2 + column)};
  }
};

// Starts copying an object from global to shared memory.
template <int kThreads, class Object>
FLA_DEVICE void fetch(Object& shared, const Object& global) {
  static_assert(sizeof(Object) % 16 == 0);
  char* target = reinterpret_cast<char*>(&shared) + 16 * pinned(thread_index());
  const char* source = reinterpret_cast<const char*>(&global) + 16 * pinned(thread_index());
#pragma unroll
  for (int step = 0; step < int{sizeof(Object)}; step += 16 * kThreads) {
    if (step + 16 * (thread_index() % kThreads) < int{sizeof(Object)})
      copy_async(target + step, source + step);
  }
}

// Waits for everything that the block has fetched.
FLA_DEVICE void finish_fetches() {
  commit_copies();
  wait_copies();
  sync_block();
}

FLA_DEVICE Accumulator operator*(Accumulator a, const Accumulator& b) {
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) a.x[i] *= b.x[i];
  return a;
}

FLA_DEVICE Accumulator operator*(Accumulator a, float factor) {
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) a.x[i] *= factor;
  return a;
}

FLA_DEVICE void operator+=(Accumulator& sum, const Accumulator& other) {
#pragma unroll
  for (int e = 0; e < Accumulator::kSize; ++e) sum.x[e] += other.x[e];
}

// sum += a b, elementwise.
FLA_DEVICE void add_product(Accumulator& sum, const Accumulator& a, const Accumulator& b) {
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) sum.x[i] = fmaf(a.x[i], b.x[i], sum.x[i]);
}

// A block whose two rows in this lane are constant.
FLA_DEVICE Accumulator by_row(float upper, float lower) {
  return {{upper, upper, lower, lower, upper, upper, lower, lower}};
}

}  // namespace fla_verify::gpu::chunked
