// One tensor, or one block of scratch, between two guard bands.
//
//   | guard | element gap element gap ... element | guard |
//
// Guards and gaps hold one repeated byte, so any write to them shows.
#pragma once

#include <string>
#include <vector>

#include "reference/core/call.h"
#include "verify/execute/implementation.h"
#include "verify/execute/memory/placement.h"
#include "verify/execute/memory/space.h"

namespace fla_verify {

// 0xff is a NaN in every floating type; 0x7b gives 61,280 in fp16 and 1.3e36 in bf16 and fp32.
std::byte fill_byte(Fill fill);

// The bytes of a tensor or of scratch memory, with a band on each side.
struct Block {
  MemorySpace* space = nullptr;
  Address data = 0;
  std::size_t bytes = 0, guard_before = 0, guard_after = 0;

  Range before() const { return {data - guard_before, guard_before}; }
  Range after() const { return {data + bytes, guard_after}; }

  // Adds a fault for each band that no longer holds `value`, counted in units of `unit_bytes`.
  void check_guards(const std::string& name, std::byte value, std::size_t unit_bytes,
                    std::vector<MemoryFault>& faults) const;
};

class Buffer {
 public:
  Buffer(MemorySpace& space, Field field, Placement placement);

  const Field& field() const { return field_; }
  const Block& block() const { return block_; }
  Address data() const { return block_.data; }
  const Shape& strides() const { return strides_; }
  int64_t lead() const { return placement_.lead; }

  // In the far layout the elements lie in several slices; else in one.
  int64_t slices() const { return placement_.far_axis < 0 ? 1 : field_.shape[placement_.far_axis]; }
  int64_t slice_bytes() const { return slice_bytes_; }

  // Puts the first element at `data`, and further slices `pitch` bytes apart.
  void locate(Address data, int64_t pitch, std::size_t guard_before, std::size_t guard_after);

  // Where the guards, the gaps and the elements lie.
  std::vector<Range> ranges() const;

  // Sets all of those to `fill`; load() then sets the elements.
  void poison(std::byte fill);
  void load(const Tensor& values);

  // Returns the elements, and adds a fault for each kind of write outside them.
  Tensor unload(std::vector<MemoryFault>& faults) const;

  // Whether unload() would return these values. It needs no memory for them if each slice is dense.
  bool holds(const Tensor& values, std::vector<MemoryFault>& faults) const;

 private:
  // These two are for dense slices, in which the elements come first and then one gap.
  std::size_t element_bytes_in_slice() const;
  void check_surroundings(std::vector<MemoryFault>& faults) const;

  Field field_;
  Placement placement_;
  Shape strides_;
  bool dense_slices_ = false;
  int64_t slice_bytes_ = 0, pitch_ = 0;
  Block block_;
  std::byte fill_{};
};

}  // namespace fla_verify
