// Counters in global memory, by which a block follows another of the same kernel. The GPU may start blocks in
// any order, so each takes a ticket as its number, and waits only for lower numbers.
#pragma once

#include "gpu/device/ptx.cuh"

#ifdef FLA_EMULATED
#include <cstdlib>
#endif

namespace fla_verify::gpu {

#ifdef FLA_EMULATED

// One block runs at a time, so what has not happened yet never will.
inline int take_ticket(int* counter) { return (*counter)++; }
inline void report_progress(int* counter, int steps) { *counter = steps; }
inline void await_progress(const int* counter, int steps) {
  if (*counter < steps) std::abort();
}

#else

FLA_DEVICE int take_ticket(int* counter) { return atomicAdd(counter, 1); }

// Orders this thread's accesses to global memory with those of the copy engine.
FLA_DEVICE void fence_copy_engine() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

// One thread calls each. Barriers extend the order between the two to the other threads of their blocks.
FLA_DEVICE void report_progress(int* counter, int steps) {
  fence_copy_engine();
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(counter), "r"(steps) : "memory");
}

FLA_DEVICE void await_progress(const int* counter, int steps) {
  for (int seen = -1; seen < steps;)
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  fence_copy_engine();
}

#endif  // FLA_EMULATED

}  // namespace fla_verify::gpu
