// What tests need of a device: the GPU in gpu_cuda_test, and the emulation in gpu_emulated_test.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "gpu/core/runtime.h"
#include "gpu/error.h"
#include "gpu/tensor.h"

namespace fla_verify::gpu::testing {

// A fixture that skips its tests where kernels cannot run.
class DeviceTest : public ::testing::Test {
 protected:
  void SetUp() override;
};

// While it lives the emulation has these limits: so few multiprocessors that a small call fills them, or
// kLeastSharedBytes. A GPU keeps its own, which FLA_VERIFY_MULTIPROCESSORS and FLA_VERIFY_SHARED_KB can
// lower.
class SmallerGpu {
 public:
  struct Limits {
    int multiprocessors = std::numeric_limits<int>::max();
    size_t shared_bytes = std::numeric_limits<size_t>::max();
  };

  explicit SmallerGpu(Limits most);
  SmallerGpu(const SmallerGpu&) = delete;
  SmallerGpu& operator=(const SmallerGpu&) = delete;
  ~SmallerGpu();

 private:
  DeviceLimits usual_;
};

// A dense tensor in device memory, between guard bands. Until it is written, every byte is 0xff: NaN or -1.
class DeviceTensor {
 public:
  DeviceTensor(DType dtype, std::initializer_list<int64_t> shape);
  // Values are truncated to the type, so give ones that it holds exactly.
  DeviceTensor(DType dtype, std::initializer_list<int64_t> shape, const std::vector<double>& values);

  void write(const std::vector<double>& values);
  std::vector<double> read() const;
  bool guards_intact() const;

  const Output& view() const { return view_; }
  Workspace workspace() const { return {view_.data, bytes_}; }

 private:
  std::shared_ptr<char> memory_;
  Output view_;
  size_t bytes_;
};

// Multiples of `step`, from -4 to 4 steps, that look random and depend only on `seed`.
std::vector<double> small_values(size_t count, unsigned seed, double step = 1);

// Captures the work in a CUDA graph, and returns a function that replays it and waits. Capture fails if the
// work allocates or synchronises. The emulation has no graphs, so there the function just does the work.
std::function<void()> capture(const std::function<void(Stream)>& work);

// The text of the Error of this kind that `call` throws, or else a line that says what happened instead.
std::string error_of(Error::Kind kind, const std::function<void()>& call);

}  // namespace fla_verify::gpu::testing
