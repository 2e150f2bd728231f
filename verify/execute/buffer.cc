#include "verify/execute/buffer.h"

#include <fmt/core.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "verify/plugin/strided.h"

namespace fla_verify {
namespace {

constexpr std::string_view kInGaps = "between its rows";

// How many units hold anything but `value`.
int64_t count_changed(std::span<const std::byte> bytes, std::byte value, std::size_t unit_bytes) {
  if (bytes.empty() ||
      (bytes[0] == value && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0)) {
    return 0;
  }
  int64_t changed = 0;
  for (std::size_t first = 0; first < bytes.size(); first += unit_bytes) {
    const auto unit = bytes.subspan(first, std::min(unit_bytes, bytes.size() - first));
    changed += std::ranges::any_of(unit, [value](std::byte b) { return b != value; });
  }
  return changed;
}

void report_writes(const std::string& name, int64_t changed, std::size_t unit_bytes, std::string_view where,
                   std::vector<MemoryFault>& faults) {
  if (changed == 0) return;
  faults.push_back({name, fmt::format("{} {}{} written {}", changed, unit_bytes == 1 ? "byte" : "element",
                                      changed == 1 ? " was" : "s were", where)});
}

}  // namespace

std::byte fill_byte(Fill fill) {
  if (fill == Fill::zero) return std::byte{0};
  return fill == Fill::nan ? std::byte{0xff} : std::byte{0x7b};
}

void Block::check_guards(const std::string& name, std::byte value, std::size_t unit_bytes,
                         std::vector<MemoryFault>& faults) const {
  for (const auto& [band, where] : {std::pair(before(), "before its start"), {after(), "past its end"}})
    report_writes(name, count_changed(space->view(band), value, unit_bytes), unit_bytes, where, faults);
}

Buffer::Buffer(MemorySpace& space, Field field, Placement placement)
    : field_(std::move(field)),
      placement_(std::move(placement)),
      strides_(placement_.strides),
      block_{&space} {
  const int far_axis = placement_.far_axis;
  dense_slices_ = far_axis >= 0 || strides_ == dense_strides(field_.shape);
  slice_bytes_ =
      size_of(field_.dtype) * (far_axis < 0 ? strided_extent(field_.shape, strides_) : strides_[far_axis]);
}

void Buffer::locate(Address data, int64_t pitch, std::size_t guard_before, std::size_t guard_after) {
  pitch_ = pitch;
  int64_t stride = pitch / static_cast<int64_t>(size_of(field_.dtype));
  for (int axis = placement_.far_axis; axis >= 0; --axis) {
    strides_[axis] = stride;
    stride *= field_.shape[axis];
  }
  block_ = {block_.space, data, static_cast<std::size_t>((slices() - 1) * pitch + slice_bytes_), guard_before,
            guard_after};
}

std::vector<Range> Buffer::ranges() const {
  const Range before = block_.before(), after = block_.after();
  std::vector<Range> all;
  for (int64_t i = 0; i < slices(); ++i) {
    const Address first = i == 0 ? before.first : data() + i * pitch_;
    const Address end = data() + i * pitch_ + slice_bytes_ + (i + 1 == slices() ? after.bytes : 0);
    all.push_back({first, end - first});
  }
  return all;
}

void Buffer::poison(std::byte fill) {
  fill_ = fill;
  for (const auto& [first, bytes] : ranges()) block_.space->fill(first, bytes, fill);
}

void Buffer::load(const Tensor& values) {
  if (dense_slices_) {
    const std::size_t bytes = element_bytes_in_slice();
    for (int64_t i = 0; i < slices(); ++i)
      block_.space->write(data() + i * pitch_, values.bytes().subspan(i * bytes, bytes));
    return;
  }
  std::vector<std::byte> image(slice_bytes_, fill_);
  scatter(values, image.data(), strides_);
  block_.space->write(data(), image);
}

bool Buffer::holds(const Tensor& values, std::vector<MemoryFault>& faults) const {
  if (!dense_slices_) return unload(faults).identical(values);
  check_surroundings(faults);
  const std::size_t bytes = element_bytes_in_slice();
  for (int64_t i = 0; i < slices(); ++i) {
    if (!block_.space->holds(data() + i * pitch_, values.bytes().subspan(i * bytes, bytes))) return false;
  }
  return true;
}

Tensor Buffer::unload(std::vector<MemoryFault>& faults) const {
  Tensor values(field_.dtype, field_.shape);
  if (dense_slices_) {
    check_surroundings(faults);
    const std::size_t bytes = element_bytes_in_slice();
    for (int64_t i = 0; i < slices(); ++i)
      block_.space->read(data() + i * pitch_, values.bytes().subspan(i * bytes, bytes));
    return values;
  }
  const std::size_t unit = size_of(field_.dtype);
  block_.check_guards(field_.name, fill_, unit, faults);
  std::vector<std::byte> image(slice_bytes_);
  block_.space->read(data(), image);
  gather(image.data(), strides_, values);
  Tensor blank(field_.dtype, field_.shape);
  std::ranges::fill(blank.bytes(), fill_);
  scatter(blank, image.data(), strides_);
  report_writes(field_.name, count_changed(image, fill_, unit), unit, kInGaps, faults);
  return values;
}

std::size_t Buffer::element_bytes_in_slice() const {
  return element_count(field_.shape) / slices() * size_of(field_.dtype);
}

void Buffer::check_surroundings(std::vector<MemoryFault>& faults) const {
  const std::size_t unit = size_of(field_.dtype), used = element_bytes_in_slice();
  block_.check_guards(field_.name, fill_, unit, faults);
  int64_t changed = 0;
  for (int64_t i = 0; i < slices(); ++i)
    changed +=
        count_changed(block_.space->view({data() + i * pitch_ + used, slice_bytes_ - used}), fill_, unit);
  report_writes(field_.name, changed, unit, kInGaps, faults);
}

}  // namespace fla_verify
