#pragma once

#include <cstddef>
#include <string>

#include "verify/execute/device/driver.h"

namespace fla_verify {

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
