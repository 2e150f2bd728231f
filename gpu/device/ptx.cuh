// Every PTX instruction that the kernels use, behind a name. emulation/ptx.h gives the same names on the CPU.
// All of it needs only sm_80. Warp-wide instructions must be reached by all 32 lanes.
#pragma once

#include <cstdint>
#include <type_traits>

namespace fla_verify::gpu {

// The 16-bit types are only stored, and given to the tensor cores; arithmetic is in fp32.
struct Bf16 {
  uint16_t bits;
};
struct Fp16 {
  uint16_t bits;
};

}  // namespace fla_verify::gpu

#ifdef FLA_EMULATED
#include "gpu/emulation/ptx.h"
#else

#define FLA_DEVICE __device__ __forceinline__
#define FLA_OUTLINED inline __device__ __noinline__  // for rare paths: compiled once, not at every call
#define FLA_HOST_DEVICE __host__ __device__ __forceinline__

namespace fla_verify::gpu {

// The block's dynamic shared memory, seen as a struct.
template <class Shared>
FLA_DEVICE Shared& shared_memory() {
  extern __shared__ __align__(128) unsigned char block_memory[];
  return *reinterpret_cast<Shared*>(block_memory);
}

FLA_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same value, but what is computed from it stays here: hoisted out of a loop, addresses crowd the
// registers.
FLA_DEVICE int pinned(int x) {
  asm volatile("" : "+r"(x));
  return x;
}
template <class T>
FLA_DEVICE T* pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// Barriers. A named one (`id` from 1 to 15) opens when `threads` have synced on it or arrived at it.
FLA_DEVICE void sync_block() { __syncthreads(); }
FLA_DEVICE bool sync_block_any(bool predicate) { return __syncthreads_or(predicate) != 0; }
FLA_DEVICE void sync_warp() { __syncwarp(); }
FLA_DEVICE void sync_named(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
FLA_DEVICE void arrive_named(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Exchanges of a 32-bit value within a warp. A lane with no source keeps its own value.
template <class T>
FLA_DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(~0U, value, source_lane);
}
template <class T>
FLA_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}
template <class T>
FLA_DEVICE T shuffle_up(T value, int distance) {
  return __shfl_up_sync(~0U, value, distance);
}
FLA_DEVICE uint32_t ballot(bool predicate) { return __ballot_sync(~0U, predicate); }
FLA_DEVICE int highest_bit(uint32_t mask) { return 31 - __clz(static_cast<int>(mask)); }

// Copies 16 aligned bytes from global to shared memory: the first `bytes` are read and the rest are zeros.
// The data is there once this thread has waited for its group, and for other threads after a barrier too.
FLA_DEVICE void copy_async(void* shared, const void* global, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(bytes)
               : "memory");
}
// The same for 4 aligned bytes; `bytes` is 0 or 4.
FLA_DEVICE void copy_async_word(void* shared, const void* global, int bytes = 4) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(bytes)
               : "memory");
}
FLA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most kPending of this thread's committed groups are in flight.
template <int kPending = 0>
FLA_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// An mbarrier, in shared memory, completes a phase once it has had `arrivals` arrivals and all the copies
// tied to it have landed. A barrier must separate this from its first use.
FLA_DEVICE void init_mbarrier(uint64_t& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals)
               : "memory");
}
FLA_DEVICE void arrive_mbarrier(uint64_t& barrier) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
#else
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(&barrier))
               : "memory");
#endif
}
// Ties all the copies that this thread has started to the present phase.
FLA_DEVICE void tie_copies_to(uint64_t& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}
// Waits for the phase of this parity. A fresh barrier has just completed one of parity 1.
FLA_DEVICE void wait_mbarrier(uint64_t& barrier, int parity) {
  asm volatile(
      "{\n.reg .pred done;\nWAIT:\n"
#if __CUDA_ARCH__ >= 900
      "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n@done bra DONE;\n"
#else
      "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n@done bra DONE;\nnanosleep.u32 32;\n"
#endif
      "bra WAIT;\nDONE:\n}" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

FLA_DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Four 8x8 matrices of 16-bit elements. Lane 8m + i gives the address of row i of matrix m; r[m] of lane
// 4g + t is elements (g, 2t) and (g, 2t + 1) of that matrix, or of its transpose.
template <bool kTranspose = false>
FLA_DEVICE void load_matrices(uint32_t (&r)[4], const void* row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// The transpose of one such 8x8 matrix, in registers.
FLA_DEVICE uint32_t transpose_matrix(uint32_t r) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(r));
  return r;
}

// The inverse of load_matrices. Other lanes may read the result after sync_warp.
template <bool kTranspose = false>
FLA_DEVICE void store_matrices(void* row, const uint32_t (&r)[4]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kTranspose) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
        "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
        : "memory");
  } else {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
        "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
        : "memory");
  }
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int m = 0; m < 4; ++m) {
    const uint32_t address = shuffle(shared_address(row), 8 * m + lane / 4) + 4 * (lane % 4);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(kTranspose ? transpose_matrix(r[m]) : r[m])
                 : "memory");
  }
#endif
}

// d[16x8] += a[16x16] b[16x8], with fp32 sums. For lane 4g + t:
//   a[0..3]  pairs at (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)
//   b0, b1   pairs down column g from rows 2t and 2t + 8
//   d[0..3]  (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
template <class T>
FLA_DEVICE void mma_16x8x16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    static_assert(std::is_same_v<T, Fp16>);
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// d[16x8] += a[16x8] b[8x8] on tf32 operands, whose low 13 bits are ignored. d is as above.
//   a[0..3]  (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)        b0, b1  (t, g), (t + 4, g)
FLA_DEVICE void mma_16x8x8_tf32(float* d, const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// Rounds to the nearest tf32. Ties go to even, but before Hopper away from zero.
FLA_DEVICE float round_tf32(float x) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));  // one instruction, where .rna takes four
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return __uint_as_float(bits);
}

// Two values rounded to T, nearest even, the first in the low half; and back.
template <class T>
FLA_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
FLA_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  } else {
    float2 values;
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }
}

// One special-function instruction each, good to about 2^-22. Subnormals become zero.
FLA_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FLA_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FLA_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace fla_verify::gpu

#endif  // FLA_EMULATED
