// The part of the CUDA driver API that the verifier uses. The driver is loaded at run time and its
// declarations are repeated here, so that everything builds and starts on a machine without CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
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

  int (*init)(unsigned);
  int (*version)(int*);
  int (*error_name)(int, const char**);
  int (*error_text)(int, const char**);

  int (*device_count)(int*);
  int (*device)(int*, int);
  int (*device_name)(char*, int, int);
  int (*device_attribute)(int*, int, int);
  int (*retain_primary_context)(Handle*, int);
  int (*set_context)(Handle);
  int (*synchronize)();

  int (*allocate)(Address*, size_t);
  int (*free)(Address);
  int (*upload)(Address, const void*, size_t);
  int (*download)(void*, Address, size_t);
  int (*allocate_pinned)(void**, size_t, unsigned);
  int (*free_pinned)(void*);
  int (*queue_upload)(Address, const void*, size_t, Handle);
  int (*queue_download)(void*, Address, size_t, Handle);
  int (*fill)(Address, unsigned char, size_t, Handle);
  int (*copy)(Address, Address, size_t, Handle);

  int (*granularity)(size_t*, const AllocationProperties*, int);
  int (*reserve)(Address*, size_t, size_t, Address, uint64_t);
  int (*unreserve)(Address, size_t);
  int (*create_pages)(uint64_t*, size_t, const AllocationProperties*, uint64_t);
  int (*release_pages)(uint64_t);
  int (*map)(Address, size_t, size_t, uint64_t, uint64_t);
  int (*unmap)(Address, size_t);
  int (*set_access)(Address, size_t, const Access*, size_t);

  int (*create_stream)(Handle*, unsigned);
  int (*destroy_stream)(Handle);
  int (*create_event)(Handle*, unsigned);
  int (*destroy_event)(Handle);
  int (*record_event)(Handle, Handle);
  int (*elapsed_milliseconds)(float*, Handle, Handle);
};

// Loads and initialises the driver on first use. Throws DeviceError.
const Driver& driver();

// Throws DeviceError("<doing>: <the driver's description>") unless `status` is success.
void check_driver(int status, std::string_view doing);

}  // namespace fla_verify
