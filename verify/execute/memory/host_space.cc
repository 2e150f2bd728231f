#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>

#include "verify/execute/memory/space.h"

namespace fla_verify {
namespace {

// A multiple of every page size. An access that runs past the guard bands meets this much unmapped memory,
// and crashes instead of damaging the worker.
constexpr std::size_t kFence = 1 << 20;

class HostRegion : public Region {
 public:
  HostRegion(std::size_t bytes, std::size_t forbidden) {
    const std::size_t before = round_up(forbidden, kFence), usable = round_up(bytes, kFence);
    mapped_bytes_ = before + usable + kFence;
    mapping_ = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping_ != MAP_FAILED) {
      std::byte* first = static_cast<std::byte*>(mapping_) + before;
      begin_ = reinterpret_cast<Address>(first);
      size_ = usable;
      if (mprotect(first, usable, PROT_READ | PROT_WRITE) == 0) return;
      munmap(mapping_, mapped_bytes_);
    }
    throw OutOfMemory(fmt::format("this process may not map {} MiB more", mapped_bytes_ >> 20));
  }
  ~HostRegion() override { munmap(mapping_, mapped_bytes_); }

  void discard() override { madvise(mapping_, mapped_bytes_, MADV_DONTNEED); }

 private:
  void* mapping_ = nullptr;
  std::size_t mapped_bytes_ = 0;
};

std::byte* pointer(Address address) { return reinterpret_cast<std::byte*>(address); }

class HostSpace : public MemorySpace {
 public:
  std::unique_ptr<Region> allocate(std::size_t bytes) override {
    return std::make_unique<HostRegion>(bytes, kFence);
  }

  // The kernel backs a page when it is first touched.
  std::unique_ptr<Region> reserve(std::size_t bytes, std::size_t forbidden) override {
    auto region = std::make_unique<HostRegion>(bytes, forbidden);
    madvise(pointer(region->begin()), region->size(), MADV_NOHUGEPAGE);
    return region;
  }

  void fill(Address to, std::size_t bytes, std::byte value) override {
    std::fill_n(pointer(to), bytes, value);
  }
  void overwrite(Range range, const std::function<void(std::span<std::byte>)>& produce) override {
    produce({pointer(range.first), range.bytes});
  }
  std::span<const std::byte> view(Range range) override { return {pointer(range.first), range.bytes}; }
};

}  // namespace

std::unique_ptr<MemorySpace> host_space() { return std::make_unique<HostSpace>(); }

}  // namespace fla_verify
