#include "gpu/core/runtime.h"

#ifndef FLA_EMULATED

#include <cuda_runtime_api.h>

#include <limits>
#include <string>

#include "gpu/error.h"

namespace fla_verify::gpu {
namespace {

constexpr size_t kDefaultSharedBytes = size_t{48} << 10;

void require(cudaError_t status, const char* step) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // the exception reports it; do not leave it for the caller's next check
  const std::string problem = std::string(step) + " failed with " + cudaGetErrorName(status) + ".";
  if (status == cudaErrorNoKernelImageForDevice) {
    throw Error(Error::Kind::kUnsupported, problem, "the kernels were not built for this GPU.",
                "add its architecture to FLA_VERIFY_CUDA_ARCHITECTURES and build again.");
  }
  throw Error(Error::Kind::kDevice, problem, std::string(cudaGetErrorString(status)) + ".",
              "check the driver, and that the stream and every pointer belong to the current device.");
}

int attribute(cudaDeviceAttr which) {
  int device = 0, value = 0;
  require(cudaGetDevice(&device), "Finding the GPU");
  require(cudaDeviceGetAttribute(&value, which, device), "Querying the GPU");
  return value;
}

void allow_shared_memory(const void* kernel, size_t bytes) {
  const size_t limit = device_limits().shared_bytes;
  if (bytes > limit) {
    throw Error(Error::Kind::kUnsupported,
                "A kernel needs " + std::to_string(bytes) + " bytes of shared memory.",
                "this GPU gives a block at most " + std::to_string(limit) + ".",
                "use a smaller head size, or a Hopper GPU.");
  }
  // Always the limit: another host thread may be launching the same kernel with another size.
  require(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(limit)),
          "Reserving shared memory");
}

}  // namespace

DeviceLimits device_limits() {
  return {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = static_cast<size_t>(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin))};
}

void copy_to_host(void* host, const void* device, size_t element_bytes, int64_t pitch, int64_t count,
                  Stream stream) {
  const bool contiguous = pitch == static_cast<int64_t>(element_bytes);
  for (int64_t i = 0; i < (contiguous ? 1 : count); ++i) {
    require(cudaMemcpyAsync(static_cast<char*>(host) + i * element_bytes,
                            static_cast<const char*>(device) + i * pitch,
                            element_bytes * (contiguous ? count : 1), cudaMemcpyDefault, stream),
            "Copying to the host");
  }
  require(cudaStreamSynchronize(stream), "Waiting for the stream");
}

void launch_kernel(const void* kernel, const Grid& grid, Stream stream, const void* params) {
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw Error(Error::Kind::kUnsupported,
                "The call needs " + std::to_string(grid.blocks) + " thread blocks.",
                "a launch holds fewer than 2^31.", "split the batch.");
  }
  if (grid.shared_bytes > kDefaultSharedBytes) allow_shared_memory(kernel, grid.shared_bytes);
  void* arguments[] = {const_cast<void*>(params)};
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  // Graphs can capture such a launch from CUDA 12.3 on.
  const bool overlaps =
      grid.starts_early && CUDART_VERSION >= 12030 && attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
  const cudaLaunchConfig_t configuration{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                         .blockDim = dim3(grid.threads),
                                         .dynamicSmemBytes = grid.shared_bytes,
                                         .stream = stream,
                                         .attrs = &overlap,
                                         .numAttrs = overlaps ? 1U : 0U};
  require(cudaLaunchKernelExC(&configuration, kernel, arguments), "Launching a kernel");
}

}  // namespace fla_verify::gpu

#endif  // FLA_EMULATED
