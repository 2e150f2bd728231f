#include "verify/execute/device/driver.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <string>

namespace fla_verify {
namespace {

std::string describe(const Driver& d, int status) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (d.error_name(status, &name) != 0 || d.error_text(status, &text) != 0) {
    return fmt::format("CUDA error {}", status);
  }
  return fmt::format("{} ({})", text, name);
}

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw DeviceError("no NVIDIA driver is installed (libcuda.so.1 was not found)");
  const auto bind = [library]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr)
      throw DeviceError(fmt::format("the NVIDIA driver is too old: it lacks {}", name));
  };

  Driver d{};
  bind(d.init, "cuInit");
  bind(d.version, "cuDriverGetVersion");
  bind(d.error_name, "cuGetErrorName");
  bind(d.error_text, "cuGetErrorString");
  bind(d.device_count, "cuDeviceGetCount");
  bind(d.device, "cuDeviceGet");
  bind(d.device_name, "cuDeviceGetName");
  bind(d.device_attribute, "cuDeviceGetAttribute");
  bind(d.retain_primary_context, "cuDevicePrimaryCtxRetain");
  bind(d.set_context, "cuCtxSetCurrent");
  bind(d.synchronize, "cuCtxSynchronize");
  bind(d.allocate, "cuMemAlloc_v2");
  bind(d.free, "cuMemFree_v2");
  bind(d.upload, "cuMemcpyHtoD_v2");
  bind(d.download, "cuMemcpyDtoH_v2");
  bind(d.allocate_pinned, "cuMemHostAlloc");
  bind(d.free_pinned, "cuMemFreeHost");
  bind(d.queue_upload, "cuMemcpyHtoDAsync_v2");
  bind(d.queue_download, "cuMemcpyDtoHAsync_v2");
  bind(d.fill, "cuMemsetD8Async");
  bind(d.copy, "cuMemcpyDtoDAsync_v2");
  bind(d.granularity, "cuMemGetAllocationGranularity");
  bind(d.reserve, "cuMemAddressReserve");
  bind(d.unreserve, "cuMemAddressFree");
  bind(d.create_pages, "cuMemCreate");
  bind(d.release_pages, "cuMemRelease");
  bind(d.map, "cuMemMap");
  bind(d.unmap, "cuMemUnmap");
  bind(d.set_access, "cuMemSetAccess");
  bind(d.create_stream, "cuStreamCreate");
  bind(d.destroy_stream, "cuStreamDestroy_v2");
  bind(d.create_event, "cuEventCreate");
  bind(d.destroy_event, "cuEventDestroy_v2");
  bind(d.record_event, "cuEventRecord");
  bind(d.elapsed_milliseconds, "cuEventElapsedTime");

  if (const int status = d.init(0); status != 0) {
    throw DeviceError("the NVIDIA driver did not start: " + describe(d, status));
  }
  return d;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load();
  return loaded;
}

void check_driver(int status, std::string_view doing) {
  if (status != 0) throw DeviceError(fmt::format("{}: {}", doing, describe(driver(), status)));
}

}  // namespace fla_verify
