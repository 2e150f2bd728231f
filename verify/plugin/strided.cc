#include "verify/plugin/strided.h"

#include <algorithm>

#include "verify/plugin/bytes.h"

namespace fla_verify {
namespace {

// Calls visit(dense offset, strided offset, length), all in bytes, for each run of adjacent elements.
template <class Visit>
void for_each_run(const Shape& shape, const Shape& strides, std::size_t element_bytes, Visit visit) {
  const int64_t count = element_count(shape);
  int outer = static_cast<int>(shape.size());
  int64_t run = 1;
  while (outer > 0 && (shape[outer - 1] == 1 || strides[outer - 1] == run)) run *= shape[--outer];

  const auto bytes = static_cast<int64_t>(element_bytes);
  Shape index(outer, 0);
  for (int64_t dense = 0, offset = 0; dense < count; dense += run) {
    visit(dense * bytes, offset * bytes, run * bytes);
    for (int axis = outer - 1; axis >= 0; --axis) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) break;
      offset -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
}

}  // namespace

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (int axis = static_cast<int>(shape.size()) - 2; axis >= 0; --axis) {
    strides[axis] = strides[axis + 1] * shape[axis + 1];
  }
  return strides;
}

int64_t strided_extent(const Shape& shape, const Shape& strides) {
  if (element_count(shape) == 0) return 0;
  int64_t last = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return last + 1;
}

void scatter(const Tensor& from, std::byte* to, const Shape& strides) {
  const std::byte* source = from.bytes().data();
  for_each_run(from.shape(), strides, size_of(from.dtype()),
               [&](int64_t dense, int64_t strided, int64_t bytes) {
                 copy_bytes(std::span(source + dense, bytes), to + strided);
               });
}

void gather(const std::byte* from, const Shape& strides, Tensor& to) {
  std::byte* target = to.bytes().data();
  for_each_run(to.shape(), strides, size_of(to.dtype()), [&](int64_t dense, int64_t strided, int64_t bytes) {
    copy_bytes(std::span(from + strided, bytes), target + dense);
  });
}

Tensor exchange_axes(const Tensor& tensor, int first) {
  Shape shape = tensor.shape(), strides = dense_strides(shape);
  std::swap(shape[first], shape[first + 1]);
  std::swap(strides[first], strides[first + 1]);
  Tensor result(tensor.dtype(), shape);
  gather(tensor.bytes().data(), strides, result);
  return result;
}

Tensor map_values(const Tensor& tensor, const std::function<double(double)>& function) {
  std::vector<double> values = tensor.values();
  std::ranges::transform(values, values.begin(), function);
  return {tensor.dtype(), tensor.shape(), values};
}

}  // namespace fla_verify
