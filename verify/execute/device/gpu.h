// A GPU, and the part of the CUDA driver API that the verifier uses. The driver is loaded at run time and its
// declarations are repeated here, so that everything builds and starts on a machine without CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace fla_verify {

// The driver is missing or refused a call.
class DeviceError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Driver {
  using Address = uint64_t;
  using Handle = void*;  // a context, a stream or an event

  struct Location {  // CUmemLocation
    int type = 1;    // a device
    int id = 0;
  };
  struct AllocationProperties {  // CUmemAllocationProp
    int type = 1;                // pinned
    int handle_types = 0;
    Location location;
    void* windows_metadata = nullptr;
    uint64_t flags = 0;
  };
  struct Access {  // CUmemAccessDesc
    Location location;
    int flags = 3;  // read and write
  };

  static constexpr int kL2Bytes = 38, kMajorVersion = 75, kMinorVersion = 76;  // CUdevice_attribute

  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };
  static Symbol find(const char* name);  // throws DeviceError

  int (*init)(unsigned) = find("cuInit");
  int (*version)(int*) = find("cuDriverGetVersion");
  int (*error_name)(int, const char**) = find("cuGetErrorName");
  int (*error_text)(int, const char**) = find("cuGetErrorString");

  int (*device_count)(int*) = find("cuDeviceGetCount");
  int (*device)(int*, int) = find("cuDeviceGet");
  int (*device_name)(char*, int, int) = find("cuDeviceGetName");
  int (*device_attribute)(int*, int, int) = find("cuDeviceGetAttribute");
  int (*retain_primary_context)(Handle*, int) = find("cuDevicePrimaryCtxRetain");
  int (*set_context)(Handle) = find("cuCtxSetCurrent");
  int (*synchronize)() = find("cuCtxSynchronize");

  int (*allocate)(Address*, size_t) = find("cuMemAlloc_v2");
  int (*memory)(size_t*, size_t*) = find("cuMemGetInfo_v2");
  int (*free)(Address) = find("cuMemFree_v2");
  int (*download)(void*, Address, size_t) = find("cuMemcpyDtoH_v2");
  int (*allocate_pinned)(void**, size_t, unsigned) = find("cuMemHostAlloc");
  int (*free_pinned)(void*) = find("cuMemFreeHost");
  int (*queue_upload)(Address, const void*, size_t, Handle) = find("cuMemcpyHtoDAsync_v2");
  int (*queue_download)(void*, Address, size_t, Handle) = find("cuMemcpyDtoHAsync_v2");
  int (*fill)(Address, unsigned char, size_t, Handle) = find("cuMemsetD8Async");
  int (*copy)(Address, Address, size_t, Handle) = find("cuMemcpyDtoDAsync_v2");

  int (*granularity)(size_t*, const AllocationProperties*, int) = find("cuMemGetAllocationGranularity");
  int (*reserve)(Address*, size_t, size_t, Address, uint64_t) = find("cuMemAddressReserve");
  int (*unreserve)(Address, size_t) = find("cuMemAddressFree");
  int (*create_pages)(uint64_t*, size_t, const AllocationProperties*, uint64_t) = find("cuMemCreate");
  int (*release_pages)(uint64_t) = find("cuMemRelease");
  int (*map)(Address, size_t, size_t, uint64_t, uint64_t) = find("cuMemMap");
  int (*unmap)(Address, size_t) = find("cuMemUnmap");
  int (*set_access)(Address, size_t, const Access*, size_t) = find("cuMemSetAccess");

  int (*create_stream)(Handle*, unsigned) = find("cuStreamCreate");
  int (*destroy_stream)(Handle) = find("cuStreamDestroy_v2");
  int (*create_event)(Handle*, unsigned) = find("cuEventCreate");
  int (*destroy_event)(Handle) = find("cuEventDestroy_v2");
  int (*record_event)(Handle, Handle) = find("cuEventRecord");
  int (*elapsed_milliseconds)(float*, Handle, Handle) = find("cuEventElapsedTime");
};

// Loads and initialises the driver on first use. Throws DeviceError.
const Driver& driver();

// Throws DeviceError("<doing>: <the driver's description>") unless `status` is success.
void check_driver(int status, std::string_view doing);

// 0 where there is no driver.
int gpu_count();

// One GPU's primary context, which the CUDA runtime and the frameworks share, and a stream in it.
class Gpu {
 public:
  explicit Gpu(int index);  // wraps around the visible GPUs. Throws DeviceError.
  ~Gpu();
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  int ordinal() const { return ordinal_; }
  void* stream() const { return stream_; }
  std::string name() const;
  std::string driver_version() const;  // "CUDA driver 13.0"
  int compute_capability() const;      // 90 for Hopper
  std::size_t cache_bytes() const;     // of L2
  std::size_t free_bytes() const;

  // For the calling thread.
  void make_current() const;

  // Waits for every stream. Throws DeviceError if a kernel faulted; the process cannot use the GPU again.
  void synchronize() const;

 private:
  int attribute(int which) const;

  int ordinal_ = 0, device_ = 0;
  void* context_ = nullptr;
  void* stream_ = nullptr;
};

}  // namespace fla_verify
