// Copies of a dense tensor: to and from strided host memory, and with its axes or values changed.
// Strides are in elements.
#pragma once

#include <cstddef>
#include <functional>

#include "reference/tensor/tensor.h"

namespace fla_verify {

Shape dense_strides(const Shape& shape);

// One past the offset of the last element; 0 if there is none.
int64_t strided_extent(const Shape& shape, const Shape& strides);

void scatter(const Tensor& from, std::byte* to, const Shape& strides);
void gather(const std::byte* from, const Shape& strides, Tensor& to);

// A copy in which axis `first` and the next have changed places.
Tensor exchange_axes(const Tensor& tensor, int first);

// A copy with `function` applied to each element, and rounded to the tensor's type.
Tensor map_values(const Tensor& tensor, const std::function<double(double)>& function);

}  // namespace fla_verify
