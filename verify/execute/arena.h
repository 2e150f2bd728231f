// The memory of one call after another. Each tensor keeps its address from call to call for as long as it
// fits there, as under a caching allocator, so a kernel that caches by address meets its stale entry.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "verify/execute/buffer.h"

namespace fla_verify {

class Arena {
 public:
  // With `exact`, every buffer is a fresh allocation of just its size and has no guard bands: a memory
  // checker then sees even a read whose value is discarded.
  Arena(std::unique_ptr<MemorySpace> space, bool exact) : space_(std::move(space)), exact_(exact) {}

  // Gives each of the call's tensors an address and strides, but no contents yet. An output that is a pool
  // shares its input's buffer. Earlier buffers become invalid. Throws OutOfMemory.
  void lay_out(const Call& call, Layout layout);
  Buffer& buffer(const std::string& name) { return buffers_[buffer_of_.at(name)]; }

  // Keeps the memory of the present buffers from being freed.
  std::shared_ptr<const void> lease() const;

  // Fills the arguments, and poisons the results, the guards and the gaps.
  void load(const Call& call, Fill fill);

  // Region::discard() for every buffer and block.
  void discard();

  // A poisoned block with guard bands.
  Block scratch(const std::string& name, std::size_t bytes, Fill fill);

  // MemorySpace::read_ahead() for these tensors and the guards of these blocks.
  void read_ahead(const std::vector<Field>& fields, const std::vector<Block>& blocks);

 private:
  struct FarRegion {
    std::shared_ptr<Region> region;
    int64_t slices = 0, pitch = 0, width = 0, element_bytes = 0;
  };

  Address acquire(const std::string& name, std::size_t bytes);
  void locate_near(Buffer& buffer);
  void locate_far(const std::vector<Buffer*>& group, const std::vector<FarRegion>& earlier);

  std::unique_ptr<MemorySpace> space_;
  bool exact_;
  std::map<std::string, std::shared_ptr<Region>> regions_;
  std::vector<FarRegion> far_regions_;
  std::vector<Buffer> buffers_;
  std::map<std::string, std::size_t> buffer_of_;
};

// The input that this result updates in place, or an empty name.
std::string updated_in_place(const Call& call, const Field& result);

}  // namespace fla_verify
