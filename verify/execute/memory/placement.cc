#include "verify/execute/memory/placement.h"

#include <algorithm>
#include <cstring>

#include "verify/execute/memory/space.h"
#include "verify/plugin/strided.h"

namespace fla_verify {
namespace {

// Dense strides, except that one step along `axis` is `pitch` elements.
Shape strides_with_pitch(const Shape& shape, int axis, int64_t pitch) {
  Shape strides = dense_strides(shape);
  strides[axis] = pitch;
  for (int outer = axis - 1; outer >= 0; --outer) strides[outer] = strides[outer + 1] * shape[outer + 1];
  return strides;
}

// The axis along which a wider buffer is sliced: tokens, else states or batch entries.
int row_axis(const Field& field) {
  return std::max({field.axis("T"), field.axis("N"), field.axis("B"), field.holds_states() ? 0 : -1});
}

Placement head_first(const Field& field) {
  const int tokens = field.axis("T"), heads = field.head_axis();
  if (tokens < 0 || heads < 0 || field.holds_states()) return {dense_strides(field.shape)};
  Shape shape = field.shape;
  std::swap(shape[tokens], shape[heads]);
  Shape strides = dense_strides(shape);
  std::swap(strides[tokens], strides[heads]);
  return {strides};
}

Placement fused(const Field& field, int rank_in_call) {
  const Shape dense = dense_strides(field.shape);
  const int axis = row_axis(field);
  if (axis < 0) return {dense};
  const auto vector = static_cast<int64_t>(16 / size_of(field.dtype));
  const int64_t pitch = round_up(dense[axis], vector) + vector * (1 + rank_in_call);
  return {.strides = strides_with_pitch(field.shape, axis, pitch), .lead = 16 * (1 + rank_in_call % 3)};
}

// An engine keeps a slot in a page, beside the convolution's state.
Placement paged(const Field& field) {
  return {strides_with_pitch(field.shape, 0, round_up(dense_strides(field.shape)[0], 128) + 384)};
}

Placement padded(const Field& field, int rank_in_call) {
  const int rank = static_cast<int>(field.shape.size());
  if (rank < 2) return {dense_strides(field.shape)};
  const int64_t pitch = ((field.shape.back() + 1) | 1) + 2 * (rank_in_call % 4);
  return {strides_with_pitch(field.shape, rank - 2, pitch)};
}

bool constant_along(const Tensor& values, int axis) {
  const int64_t count = values.shape()[axis];
  if (count < 2 || values.size() == 0) return false;
  const std::span<const std::byte> bytes = values.bytes();
  const std::size_t slice = dense_strides(values.shape())[axis] * size_of(values.dtype());
  for (std::size_t first = 0; first < bytes.size(); first += slice * count) {
    if (std::memcmp(&bytes[first], &bytes[first + slice], slice * (count - 1)) != 0) return false;
  }
  return true;
}

Placement broadcast(const Field& field, const Tensor* values) {
  if (field.kind != Field::Kind::cotangent) return {dense_strides(field.shape)};
  std::vector<int> constant;
  Shape stored = field.shape;
  for (const int axis : {field.axis("B"), field.axis("N"), field.axis("T"), field.head_axis()}) {
    if (axis < 0 || !constant_along(*values, axis)) continue;
    constant.push_back(axis);
    stored[axis] = 1;
  }
  Shape strides = dense_strides(stored);
  for (const int axis : constant) strides[axis] = 0;
  return {strides};
}

// The outermost axis that has several slices, up to the tokens or the states: the heads, if they come first.
// Every axis outside it has one, so the slices hold the whole tensor.
Placement far(const Field& field) {
  const Shape dense = dense_strides(field.shape);
  if (element_count(field.shape) == 0) return {dense};
  for (int axis = 0; axis <= row_axis(field); ++axis) {
    if (field.shape[axis] < 2) continue;
    const int64_t pitch = round_up(dense[axis], 128) + 128;
    return {.strides = strides_with_pitch(field.shape, axis, pitch), .far_axis = axis};
  }
  return {dense};
}

}  // namespace

Placement place(const Field& field, const Tensor* values, Layout layout, int rank_in_call) {
  if (layout == Layout::offset) {
    return {.strides = dense_strides(field.shape), .lead = static_cast<int64_t>(size_of(field.dtype))};
  }
  switch (is_floating(field.dtype) ? layout : Layout::dense) {
    case Layout::head_first:
      return head_first(field);
    case Layout::fused:
      return fused(field, rank_in_call);
    case Layout::padded:
      return padded(field, rank_in_call);
    case Layout::broadcast:
      return broadcast(field, values);
    case Layout::far:
      return far(field);
    case Layout::paged:
      return field.per_sequence() ? paged(field) : Placement{dense_strides(field.shape)};
    case Layout::paged_far:
      return field.per_sequence() ? far(field) : Placement{dense_strides(field.shape)};
    default:
      return {dense_strides(field.shape)};
  }
}

int64_t far_stride(int64_t count) {
  const int64_t first_far = std::max<int64_t>(1, count * 3 / 4);
  return round_up(kFarElement / first_far + 1, 128);
}

}  // namespace fla_verify
