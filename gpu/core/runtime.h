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

// The least shared memory that any supported GPU gives a block.
inline constexpr size_t kLeastSharedBytes = size_t{99} << 10;

struct DeviceLimits {
  int multiprocessors;
  size_t shared_bytes;  // the most that one block can have
  bool hopper;          // whether it runs the code for sm_90a, with FLA_WGMMA, and not the portable code
};

// Of the current GPU. Throws kUnsupported if the library has no code for it, or its driver is too old.
DeviceLimits device_limits();

// False on a machine with no GPU or no driver, where calls can still be planned.
bool has_device();

// Lowered by FLA_VERIFY_MULTIPROCESSORS and FLA_VERIFY_SHARED_KB, so that a GPU can stand in for a smaller
// one.
DeviceLimits capped(DeviceLimits limits);

// Copies `count` elements that lie `pitch` bytes apart on the device to dense host memory, and waits.
void copy_to_host(void* host, const void* device, size_t element_bytes, int64_t pitch, int64_t count,
                  Stream stream);

#ifdef FLA_EMULATED
namespace emulation {
DeviceLimits& limits();  // an H100's at first; a test may lower them
}

void launch_kernel(void (*thread)(const void*), const Grid& grid, const void* closure);
#else
const void* probe_kernel();  // an empty one, compiled as all the others are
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
