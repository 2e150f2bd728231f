// Copies between a dense tensor and strided host memory. Strides are in elements.
#pragma once

#include <cstddef>

#include "reference/tensor/tensor.h"

namespace fla_verify {

Shape dense_strides(const Shape& shape);

// One past the offset of the last element; 0 if there is none.
int64_t strided_extent(const Shape& shape, const Shape& strides);

void scatter(const Tensor& from, std::byte* to, const Shape& strides);
void gather(const std::byte* from, const Shape& strides, Tensor& to);

// Sets every byte of the elements, and none between them.
void fill_strided(std::byte* to, const Shape& shape, const Shape& strides, std::size_t element_bytes,
                  std::byte value);

}  // namespace fla_verify
