// The little of the CUDA runtime that the library uses. core/runtime.cc implements it on CUDA, and
// emulation/runtime.cc on the CPU.
#pragma once

#include "gpu/tensor.h"

namespace fla_verify::gpu {

// A one-dimensional launch, so that no axis limits sequences x heads. Shared memory is always dynamic.
struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  bool starts_early = false;
};

// Lets the launch overlap the end of the kernel before it. The kernel must begin with
// await_earlier_kernels().
inline Grid early(Grid grid) {
  grid.starts_early = true;
  return grid;
}

struct DeviceLimits {
  int multiprocessors;
  size_t shared_bytes;  // the most that one block can have
};

DeviceLimits device_limits();

// Copies `count` elements that lie `pitch` bytes apart on the device to dense host memory, and waits.
void copy_to_host(void* host, const void* device, size_t element_bytes, int64_t pitch, int64_t count,
                  Stream stream);

#ifdef FLA_EMULATED
namespace emulation {
inline int multiprocessors = 132;  // a test may lower it, to fill them all with a small call
}

void launch_kernel(void (*thread)(const void*), const Grid& grid, const void* closure);
#else
void launch_kernel(const void* kernel, const Grid& grid, Stream stream, const void* params);
#endif

// Starts a kernel whose only argument is a struct. An empty grid does nothing.
template <class Params>
void launch(void (*kernel)(Params), const Grid& grid, [[maybe_unused]] Stream stream, const Params& params) {
  if (grid.blocks == 0) return;
#ifdef FLA_EMULATED
  const auto thread = [&] { kernel(params); };
  launch_kernel([](const void* closure) { (*static_cast<decltype(&thread)>(closure))(); }, grid, &thread);
#else
  launch_kernel(reinterpret_cast<const void*>(kernel), grid, stream, &params);
#endif
}

}  // namespace fla_verify::gpu
