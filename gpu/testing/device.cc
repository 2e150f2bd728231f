#include "gpu/testing/device.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "gpu/core/runtime.h"

#ifndef FLA_EMULATED
#include <cuda_runtime_api.h>
#endif

namespace fla_verify::gpu::testing {
namespace {

constexpr size_t kGuardBytes = 4096;
constexpr char kPoison = '\xff';

#ifdef FLA_EMULATED

void set_limits(const DeviceLimits& limits) { emulation::limits() = limits; }

std::shared_ptr<char> allocate(size_t bytes) {
  return {static_cast<char*>(std::aligned_alloc(kGuardBytes, (bytes / kGuardBytes + 1) * kGuardBytes)),
          std::free};
}

void copy(void* target, const void* source, size_t bytes) {
  if (bytes > 0) std::memcpy(target, source, bytes);
}

#else

void set_limits(const DeviceLimits& /*limits*/) {}

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::shared_ptr<char> allocate(size_t bytes) {
  void* memory = nullptr;
  require(cudaMalloc(&memory, bytes));
  return {static_cast<char*>(memory), cudaFree};
}

void copy(void* target, const void* source, size_t bytes) {
  require(cudaMemcpy(target, source, bytes, cudaMemcpyDefault));
  require(cudaDeviceSynchronize());
}

#endif

// Of a finite value.
uint16_t to_fp16(double x) {
  const int exponent = std::max(std::ilogb(x), -14);
  const auto digits = static_cast<int>(std::ldexp(std::abs(x), 10 - exponent));
  return (x < 0 ? 0x8000 : 0) + ((exponent + 14) << 10) + digits;
}

double from_fp16(uint16_t bits) {
  const int field = bits >> 10 & 31, digits = (bits & 1023) + (field > 0 ? 1024 : 0);
  const double size = field == 31 ? NAN : std::ldexp(digits, std::max(field, 1) - 25);
  return bits >= 0x8000 ? -size : size;
}

template <class Stored, class Convert>
void upload(void* target, const std::vector<double>& values, Convert convert) {
  std::vector<Stored> stored(values.size());
  std::transform(values.begin(), values.end(), stored.begin(), convert);
  copy(target, stored.data(), stored.size() * sizeof(Stored));
}

template <class Stored, class Convert>
std::vector<double> download(const void* source, size_t bytes, Convert convert) {
  std::vector<Stored> stored(bytes / sizeof(Stored));
  copy(stored.data(), source, bytes);
  std::vector<double> values(stored.size());
  std::transform(stored.begin(), stored.end(), values.begin(), convert);
  return values;
}

}  // namespace

void DeviceTest::SetUp() {
  if (!has_device()) GTEST_SKIP() << "no GPU";
}

SmallerGpu::SmallerGpu(Limits most) : usual_(device_limits()) {
  set_limits({std::min(usual_.multiprocessors, most.multiprocessors),
              std::min(usual_.shared_bytes, most.shared_bytes), usual_.hopper});
}

SmallerGpu::~SmallerGpu() { set_limits(usual_); }

DeviceTensor::DeviceTensor(DType dtype, std::initializer_list<int64_t> shape)
    : bytes_(std::accumulate(shape.begin(), shape.end(), int64_t{element_bytes(dtype)}, std::multiplies())) {
  const std::vector<char> poison(bytes_ + 2 * kGuardBytes, kPoison);
  memory_ = allocate(poison.size());
  copy(memory_.get(), poison.data(), poison.size());
  view_ = dense(static_cast<void*>(memory_.get() + kGuardBytes), dtype, shape);
}

DeviceTensor::DeviceTensor(DType dtype, std::initializer_list<int64_t> shape,
                           const std::vector<double>& values)
    : DeviceTensor(dtype, shape) {
  write(values);
}

void DeviceTensor::write(const std::vector<double>& values) {
  ASSERT_EQ(values.size() * element_bytes(view_.dtype), bytes_);
  const auto to_bf16 = [](double x) { return std::bit_cast<uint32_t>(static_cast<float>(x)) >> 16; };
  if (view_.dtype == DType::kBf16) upload<uint16_t>(view_.data, values, to_bf16);
  if (view_.dtype == DType::kFp16) upload<uint16_t>(view_.data, values, to_fp16);
  if (view_.dtype == DType::kFp32) upload<float>(view_.data, values, std::identity());
  if (view_.dtype == DType::kInt32) upload<int32_t>(view_.data, values, std::identity());
  if (view_.dtype == DType::kInt64) upload<int64_t>(view_.data, values, std::identity());
}

std::vector<double> DeviceTensor::read() const {
  const auto from_bf16 = [](uint32_t bits) { return std::bit_cast<float>(bits << 16); };
  if (view_.dtype == DType::kBf16) return download<uint16_t>(view_.data, bytes_, from_bf16);
  if (view_.dtype == DType::kFp16) return download<uint16_t>(view_.data, bytes_, from_fp16);
  if (view_.dtype == DType::kInt32) return download<int32_t>(view_.data, bytes_, std::identity());
  EXPECT_EQ(view_.dtype, DType::kFp32);
  return download<float>(view_.data, bytes_, std::identity());
}

bool DeviceTensor::guards_intact() const {
  std::vector<char> guards(2 * kGuardBytes);
  copy(guards.data(), memory_.get(), kGuardBytes);
  copy(guards.data() + kGuardBytes, memory_.get() + kGuardBytes + bytes_, kGuardBytes);
  return guards == std::vector<char>(guards.size(), kPoison);
}

std::vector<double> small_values(size_t count, unsigned seed, double step) {
  std::mt19937 generator(seed);
  std::vector<double> values(count);
  for (double& value : values) value = (static_cast<int>(generator() % 9) - 4) * step;
  return values;
}

std::function<void()> capture(const std::function<void(Stream)>& work) {
#ifdef FLA_EMULATED
  return [work] { work(nullptr); };
#else
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  require(cudaStreamCreate(&stream));
  require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  work(stream);
  require(cudaStreamEndCapture(stream, &graph));
  require(cudaGraphInstantiate(&executable, graph, 0));
  require(cudaGraphDestroy(graph));
  require(cudaStreamDestroy(stream));
  return [owned = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
    require(cudaGraphLaunch(owned.get(), nullptr));
    require(cudaDeviceSynchronize());
  };
#endif
}

std::string error_of(Error::Kind kind, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.kind() == kind ? error.what() : "an error of another kind";
  }
  return "no error";
}

}  // namespace fla_verify::gpu::testing
