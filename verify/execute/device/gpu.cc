#include "verify/execute/device/gpu.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <fmt/format.h>

#include <array>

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

}  // namespace

Driver::Symbol Driver::find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw DeviceError("no NVIDIA driver is installed (libcuda.so.1 was not found)");
  if (void* address = dlsym(library, name)) return {address};
  throw DeviceError(fmt::format("the NVIDIA driver is too old: it lacks {}", name));
}

const Driver& driver() {
  static const Driver loaded;
  static const int status = loaded.init(0);
  if (status != 0) throw DeviceError("the NVIDIA driver did not start: " + describe(loaded, status));
  return loaded;
}

void check_driver(int status, std::string_view doing) {
  if (status != 0) throw DeviceError(fmt::format("{}: {}", doing, describe(driver(), status)));
}

int gpu_count() try {
  int count = 0;
  return driver().device_count(&count) == 0 ? count : 0;
} catch (const DeviceError&) {
  return 0;
}

Gpu::Gpu(int index) {
  int count = 0;
  check_driver(driver().device_count(&count), "counting GPUs");
  if (count == 0) throw DeviceError("the NVIDIA driver sees no GPU");
  ordinal_ = index % count;
  check_driver(driver().device(&device_, ordinal_), "opening the GPU");
  check_driver(driver().retain_primary_context(&context_, device_), "opening the GPU");
  make_current();
  check_driver(driver().create_stream(&stream_, 0), "creating a stream");
}

// The context stays retained: a plugin's runtime may use it until the process ends.
Gpu::~Gpu() { driver().destroy_stream(stream_); }

std::size_t Gpu::free_bytes() const {
  std::size_t available = 0, total = 0;
  make_current();
  check_driver(driver().memory(&available, &total), "reading the GPU's free memory");
  return available;
}

std::string Gpu::name() const {
  std::array<char, 256> name{};
  check_driver(driver().device_name(name.data(), name.size() - 1, device_), "reading the GPU's name");
  return name.data();
}

std::string Gpu::driver_version() const {
  int version = 0;
  check_driver(driver().version(&version), "reading the driver's version");
  return fmt::format("CUDA driver {}.{}", version / 1000, version % 1000 / 10);
}

int Gpu::compute_capability() const {
  return 10 * attribute(Driver::kMajorVersion) + attribute(Driver::kMinorVersion);
}

std::size_t Gpu::cache_bytes() const { return attribute(Driver::kL2Bytes); }

void Gpu::make_current() const { check_driver(driver().set_context(context_), "selecting the GPU"); }

void Gpu::synchronize() const { check_driver(driver().synchronize(), "the GPU faulted"); }

int Gpu::attribute(int which) const {
  int value = 0;
  check_driver(driver().device_attribute(&value, which, device_), "querying the GPU");
  return value;
}

}  // namespace fla_verify
