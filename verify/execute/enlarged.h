// A call that the kernel gets at a larger size than the verifier ever holds: its further batch entries and
// head groups are copies, in the order of original_of(). They are written and read back a block at a time.
#pragma once

#include <string>
#include <vector>

#include "verify/execute/arena.h"

namespace fla_verify {

class Enlarged {
 public:
  Enlarged(Call originals, Enlargement size);

  // It has the large shapes, but not their values, and takes no memory for them.
  const Call& call() const { return call_; }

  // The arena must have laid out call(), densely.
  void load(Arena& arena, Fill fill) const;

  // Returns the originals of a result, and keeps the copies that are furthest from them.
  Tensor unload(Arena& arena, const Field& result, Fill fill, std::vector<MemoryFault>& faults);

  void check_unchanged(Arena& arena, const Field& argument, Fill fill,
                       std::vector<MemoryFault>& faults) const;

  // Enters those copies, for the results that the run has.
  void enter_furthest(Run& run) const;

 private:
  Call originals_;
  Enlargement size_;
  Call call_;
  Tensors furthest_;
  CopyPlaces places_;
};

}  // namespace fla_verify
