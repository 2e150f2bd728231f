// The order of kernels in a stream, for those that are launched `early`.
#pragma once

#include "gpu/device/ptx.cuh"

namespace fla_verify::gpu {

// Waits until the kernels before this one have finished, and lets the next one's launch begin. Every thread
// calls it before it touches global memory or returns.
FLA_DEVICE void await_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace fla_verify::gpu
