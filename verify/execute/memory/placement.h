// The strides and the alignment that a layout gives one tensor.
#pragma once

#include "reference/core/call.h"
#include "verify/cases/layout.h"

namespace fla_verify {

// The first element that a signed 32-bit offset cannot reach.
constexpr int64_t kFarElement = int64_t{1} << 31;

struct Placement {
  Shape strides;     // in elements
  int64_t lead = 0;  // bytes from an aligned address to the first element

  // In the far layout: the axis whose slices are to be moved apart, or -1. `strides` are then those of the
  // slices laid side by side.
  int far_axis = -1;
};

// `values` is the tensor itself, or null for a result. Tensors of different `rank_in_call` get different
// pitches where a layout leaves gaps, so a kernel cannot borrow one tensor's strides for another. A last axis
// of features always has unit stride, and index tensors are always contiguous.
Placement place(const Field& field, const Tensor* values, Layout layout, int rank_in_call);

// The stride, in elements, that carries the last quarter of `count` slices past kFarElement.
int64_t far_stride(int64_t count);

}  // namespace fla_verify
