#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "reference/tensor/dtype.h"

namespace fla_verify {

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);
std::string to_string(const Shape& shape);  // "[2, 19, 4]"

// A dense row-major array in host memory, in its stored type. Copies share their elements; see clone().
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, Shape shape);  // zeros
  Tensor(DType dtype, Shape shape, std::span<const double> values);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t size() const { return size_; }

  std::span<const std::byte> bytes() const { return {data_.get(), size_ * size_of(dtype_)}; }
  std::span<std::byte> bytes() { return {data_.get(), size_ * size_of(dtype_)}; }

  // Elements by flat index. Writing rounds to the stored type. The span forms are much faster.
  double get(int64_t index) const;
  void set(int64_t index, double value);
  void read(int64_t first, std::span<double> values) const;
  void write(int64_t first, std::span<const double> values);
  std::vector<double> values() const;

  Tensor clone() const;
  Tensor cast(DType dtype) const;
  Tensor reshaped(Shape shape) const;  // shares the elements

  // A copy whose index i along `axis` is this tensor's indices[i].
  Tensor take(int axis, std::span<const int64_t> indices) const;
  Tensor slice(int axis, int64_t begin, int64_t end) const;

  // Whether type, shape and every bit agree.
  bool identical(const Tensor& other) const;

 private:
  DType dtype_ = DType::fp64;
  Shape shape_;
  int64_t size_ = 0;
  std::shared_ptr<std::byte[]> data_;
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

// Joins tensors that agree on every other axis.
Tensor concatenate(std::span<const Tensor> parts, int axis);

}  // namespace fla_verify
