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
                "build again on this machine, or with FLA_VERIFY_CUDA_ARCHITECTURES=all.");
  }
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    const std::string version =
        std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
    throw Error(Error::Kind::kUnsupported, problem,
                "the NVIDIA driver is missing, or older than CUDA " + version + ", which built the kernels.",
                "update the driver, or build with an older CUDA toolkit.");
  }
  throw Error(Error::Kind::kDevice, problem, std::string(cudaGetErrorString(status)) + ".",
              "check the driver, and that the stream and every pointer belong to the current device.");
}

DeviceLimits query_limits(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    require(cudaDeviceGetAttribute(&value, which, device), "Querying the GPU");
    return value;
  };
  cudaFuncAttributes code{};
  require(cudaFuncGetAttributes(&code, probe_kernel()), "Loading the kernels");
  return capped({.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                 .shared_bytes = static_cast<size_t>(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)),
                 .hopper = code.ptxVersion == 90});
}

// Always the limit: another host thread may be launching the same kernel with another size.
void allow_shared_memory(const void* kernel) {
  require(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(device_limits().shared_bytes)),
          "Reserving shared memory");
}

}  // namespace

DeviceLimits device_limits() {
  thread_local int known = -1;
  thread_local DeviceLimits limits;
  int device = 0;
  require(cudaGetDevice(&device), "Finding the GPU");
  if (device != known) limits = query_limits(device);
  known = device;
  return limits;
}

bool has_device() {
  static const bool found = [] {
    int driver = 0, count = 0;
    cudaDriverGetVersion(&driver);
    const bool none = driver == 0 || cudaGetDeviceCount(&count) == cudaErrorNoDevice;
    cudaGetLastError();
    return !none;
  }();
  return found;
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
  if (grid.shared_bytes > kDefaultSharedBytes) allow_shared_memory(kernel);
  void* arguments[] = {const_cast<void*>(params)};
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  // Graphs can capture such a launch from CUDA 12.3 on.
  const bool overlaps = grid.starts_early && CUDART_VERSION >= 12030 && device_limits().hopper;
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
