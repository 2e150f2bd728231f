#include "reference/tensor/tensor.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "reference/tensor/nearest.h"

namespace fla_verify {
namespace {

// Both fp8 types are an fp16 cut short. They are made from values that they hold exactly, or infinities.
struct E5M2 {
  E5M2() = default;
  explicit E5M2(float x) : bits(Eigen::numext::bit_cast<uint16_t>(Eigen::half(x)) >> 8) {}
  explicit operator double() const {
    return static_cast<double>(Eigen::numext::bit_cast<Eigen::half>(static_cast<uint16_t>(bits << 8)));
  }

  uint8_t bits = 0;
};

// Its exponent has one bit less than fp16's, and a bias of 8 less. It has a NaN but no infinity.
struct E4M3 {
  static constexpr uint8_t kNaN = 0x7f, kSign = 0x80;

  E4M3() = default;
  explicit E4M3(float x) {
    const auto half = Eigen::numext::bit_cast<uint16_t>(Eigen::half(std::abs(x) * 0x1p-8F));
    bits = (std::isfinite(x) ? half >> 7 : kNaN) | (std::signbit(x) ? kSign : 0);
  }
  explicit operator double() const {
    if ((bits & kNaN) == kNaN) return NAN;
    const auto half = Eigen::numext::bit_cast<Eigen::half>(static_cast<uint16_t>((bits & kNaN) << 7));
    return static_cast<double>(half) * ((bits & kSign) != 0 ? -0x1p8 : 0x1p8);
  }

  uint8_t bits = 0;
};

// Calls f with a value of the C++ type that stores `dtype`.
template <class F>
void with_storage(DType dtype, const F& f) {
  switch (dtype) {
    case DType::fp64:
      return f(double{});
    case DType::fp32:
      return f(float{});
    case DType::fp16:
      return f(Eigen::half{});
    case DType::bf16:
      return f(Eigen::bfloat16{});
    case DType::int32:
      return f(int32_t{});
    case DType::int64:
      return f(int64_t{});
    case DType::fp8_e4m3:
      return f(E4M3{});
    case DType::fp8_e5m2:
      return f(E5M2{});
  }
}

// One head's rows lie a page or more apart, so with small pages a long sequence misses the TLB on every row.
void prefer_huge_pages(void* memory, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, memory, bytes) != nullptr) {
    madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

// The bytes in one index of `axis`, and how often that axis repeats.
std::pair<int64_t, int64_t> blocks_along(const Tensor& tensor, int axis) {
  const Shape& shape = tensor.shape();
  return {element_count({shape.begin() + axis + 1, shape.end()}) * size_of(tensor.dtype()),
          element_count({shape.begin(), shape.begin() + axis})};
}

}  // namespace

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Tensor::Tensor(DType dtype, Shape shape)
    : dtype_(dtype), shape_(std::move(shape)), size_(element_count(shape_)) {
  // calloc leaves a large tensor's pages untouched until they are written.
  void* memory = std::calloc(std::max<int64_t>(size_, 1), size_of(dtype));
  if (memory == nullptr) throw std::bad_alloc();
  prefer_huge_pages(memory, size_ * size_of(dtype));
  data_.reset(static_cast<std::byte*>(memory), std::free);
}

Tensor::Tensor(DType dtype, Shape shape, std::span<const double> values) : Tensor(dtype, std::move(shape)) {
  if (std::ssize(values) != size_) {
    throw std::invalid_argument(fmt::format("{} values for shape {}", values.size(), to_string(shape_)));
  }
  write(0, values);
}

double Tensor::get(int64_t index) const {
  double value = 0;
  read(index, {&value, 1});
  return value;
}

void Tensor::set(int64_t index, double value) { write(index, {&value, 1}); }

void Tensor::read(int64_t first, std::span<double> values) const {
  with_storage(dtype_, [&]<class Stored>(Stored) {
    const Stored* from = reinterpret_cast<const Stored*>(data_.get()) + first;
#pragma omp simd
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(from[i]);
  });
}

void Tensor::write(int64_t first, std::span<const double> values) {
  with_storage(dtype_, [&]<class Stored>(Stored) {
    Stored* to = reinterpret_cast<Stored*>(data_.get()) + first;
    if constexpr (std::is_arithmetic_v<Stored>) {
      for (size_t i = 0; i < values.size(); ++i) to[i] = static_cast<Stored>(values[i]);
    } else {  // round once, from the double: the way through float is then exact
      const Format format = format_of(precision_of(dtype_));
      for (size_t i = 0; i < values.size(); ++i)
        to[i] = Stored(static_cast<float>(nearest_in(format, values[i])));
    }
  });
}

std::vector<double> Tensor::values() const {
  std::vector<double> all(size_);
  read(0, all);
  return all;
}

Tensor Tensor::clone() const {
  Tensor copy(dtype_, shape_);
  std::copy_n(data_.get(), bytes().size(), copy.data_.get());
  return copy;
}

Tensor Tensor::cast(DType dtype) const {
  if (dtype == dtype_) return clone();
  Tensor result(dtype, shape_);
  std::array<double, 1024> buffer;
  for (int64_t first = 0; first < size_; first += std::ssize(buffer)) {
    const std::span<double> part(buffer.data(), std::min<int64_t>(buffer.size(), size_ - first));
    read(first, part);
    result.write(first, part);
  }
  return result;
}

Tensor Tensor::reshaped(Shape shape) const {
  if (element_count(shape) != size_) {
    throw std::invalid_argument(fmt::format("cannot reshape {} to {}", to_string(shape_), to_string(shape)));
  }
  Tensor view = *this;
  view.shape_ = std::move(shape);
  return view;
}

Tensor Tensor::take(int axis, std::span<const int64_t> indices) const {
  Shape shape = shape_;
  shape.at(axis) = std::ssize(indices);
  if (std::ranges::any_of(indices, [&](int64_t i) { return i < 0 || i >= shape_[axis]; })) {
    throw std::out_of_range(fmt::format("an index is outside axis {} of {}", axis, to_string(shape_)));
  }
  Tensor result(dtype_, shape);
  const auto [block, repeats] = blocks_along(*this, axis);
  std::byte* to = result.data_.get();
  for (int64_t outer = 0; outer < repeats; ++outer) {
    for (const int64_t index : indices) {
      to = std::copy_n(data_.get() + (outer * shape_[axis] + index) * block, block, to);
    }
  }
  return result;
}

Tensor Tensor::slice(int axis, int64_t begin, int64_t end) const {
  std::vector<int64_t> indices(end - begin);
  std::iota(indices.begin(), indices.end(), begin);
  return take(axis, indices);
}

bool Tensor::identical(const Tensor& other) const {
  return dtype_ == other.dtype_ && shape_ == other.shape_ &&
         (size_ == 0 || data_ == other.data_ ||
          std::memcmp(data_.get(), other.data_.get(), bytes().size()) == 0);
}

Tensor concatenate(std::span<const Tensor> parts, int axis) {
  Shape shape = parts.front().shape();
  int64_t length = 0;
  for (const Tensor& part : parts) {
    shape.at(axis) = part.shape().at(axis);
    if (part.shape() != shape || part.dtype() != parts.front().dtype()) {
      throw std::invalid_argument("tensors to concatenate differ in type or on another axis");
    }
    length += shape[axis];
  }
  shape[axis] = length;
  Tensor result(parts.front().dtype(), shape);
  const auto [block, repeats] = blocks_along(result, axis);
  std::byte* to = result.bytes().data();
  for (int64_t outer = 0; outer < repeats; ++outer) {
    for (const Tensor& part : parts) {
      const int64_t count = part.shape()[axis] * block;
      to = std::copy_n(part.bytes().data() + outer * count, count, to);
    }
  }
  return result;
}

}  // namespace fla_verify
