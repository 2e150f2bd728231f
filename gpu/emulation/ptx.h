// device/ptx.cuh and the CUDA built-ins, for the host compiler. See that file for what each function does.
//
// The emulation is stricter than a GPU where that shows a fault: shared memory starts as NaN, a copy's target
// is NaN until its wait, lanes and warps run as far apart as the barriers allow, and misalignment aborts.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#define FLA_DEVICE inline
#define FLA_OUTLINED inline __attribute__((noinline))
#define FLA_HOST_DEVICE inline

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

namespace fla_verify::gpu {

struct float2 {
  float x, y;
};
struct float4 {
  float x, y, z, w;
};
struct uint2 {
  uint32_t x, y;
};
struct uint4 {
  uint32_t x, y, z, w;
};

struct GridIndex {
  unsigned x;
};
extern GridIndex threadIdx, blockIdx, blockDim, gridDim;

inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline float __uint_as_float(uint32_t x) { return std::bit_cast<float>(x); }
// NOLINTEND(bugprone-reserved-identifier)

template <class T>
  requires std::is_integral_v<T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
  requires std::is_integral_v<T>
T max(T a, T b) {
  return a < b ? b : a;
}
inline float rsqrtf(float x) { return 1.0F / std::sqrt(x); }

namespace emulation {

enum class Format { kBf16, kFp16, kTf32 };

template <class T>
inline constexpr Format kFormatOf = std::is_same_v<T, Bf16> ? Format::kBf16 : Format::kFp16;

void* shared_memory();
void require_aligned(const void* pointer, size_t bytes);
bool barrier(int id, int threads, bool wait, bool predicate);
uint32_t shuffle(uint32_t value, int source_lane);
void copy_async(void* shared, const void* global, int size, int bytes);
void wait_copies(int pending);
void load_matrices(uint32_t* r, const void* row, bool transpose);
void store_matrices(void* row, const uint32_t* r, bool transpose);
void mma(Format format, float* d, const void* a, uint32_t b0, uint32_t b1);
uint32_t pack(Format format, float low, float high);
float2 unpack(Format format, uint32_t pair);

inline int lane() { return static_cast<int>(threadIdx.x % 32); }

}  // namespace emulation

template <class Shared>
Shared& shared_memory() {
  return *static_cast<Shared*>(emulation::shared_memory());
}

template <class T>
T pinned(T x) {
  return x;
}

inline bool sync_block_any(bool predicate) { return emulation::barrier(0, 0, true, predicate); }
inline void sync_block() { sync_block_any(false); }
inline void sync_named(int id, int threads) { emulation::barrier(id, threads, true, false); }
inline void arrive_named(int id, int threads) { emulation::barrier(id, threads, false, false); }
void sync_warp();

template <class T>
T shuffle(T value, int source_lane) {
  return std::bit_cast<T>(emulation::shuffle(std::bit_cast<uint32_t>(value), source_lane & 31));
}
template <class T>
T shuffle_xor(T value, int mask) {
  return shuffle(value, emulation::lane() ^ mask);
}
template <class T>
T shuffle_up(T value, int distance) {
  return shuffle(value, emulation::lane() - (emulation::lane() >= distance ? distance : 0));
}
uint32_t ballot(bool predicate);
inline int highest_bit(uint32_t mask) { return 31 - std::countl_zero(mask); }

inline void copy_async(void* shared, const void* global, int bytes = 16) {
  emulation::copy_async(shared, global, 16, bytes);
}
inline void copy_async_word(void* shared, const void* global, int bytes = 4) {
  emulation::copy_async(shared, global, 4, bytes);
}
void commit_copies();
template <int kPending = 0>
void wait_copies() {
  emulation::wait_copies(kPending);
}
void init_mbarrier(uint64_t& barrier, int arrivals);
void arrive_mbarrier(uint64_t& barrier);
void tie_copies_to(uint64_t& barrier);
void wait_mbarrier(uint64_t& barrier, int parity);
inline void prefetch(const void* /*global*/) {}

template <bool kTranspose = false>
void load_matrices(uint32_t (&r)[4], const void* row) {
  emulation::load_matrices(r, row, kTranspose);
}
template <bool kTranspose = false>
void store_matrices(void* row, const uint32_t (&r)[4]) {
  emulation::store_matrices(row, r, kTranspose);
}
uint32_t transpose_matrix(uint32_t r);

template <class T>
void mma_16x8x16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulation::mma(emulation::kFormatOf<T>, d, a, b0, b1);
}
inline void mma_16x8x8_tf32(float* d, const float (&a)[4], float b0, float b1) {
  emulation::mma(emulation::Format::kTf32, d, a, __float_as_uint(b0), __float_as_uint(b1));
}

float round_tf32(float x);

template <class T>
uint32_t pack(float low, float high) {
  return emulation::pack(emulation::kFormatOf<T>, low, high);
}
template <class T>
float2 unpack(uint32_t pair) {
  return emulation::unpack(emulation::kFormatOf<T>, pair);
}

float fast_exp2(float x);
float fast_log2(float x);
float fast_reciprocal(float x);

}  // namespace fla_verify::gpu
