#include <fmt/core.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "verify/execute/device/gpu.h"
#include "verify/execute/memory/space.h"

namespace fla_verify {
namespace {

void check_allocation(int status, std::size_t bytes) {
  constexpr int kOutOfMemory = 2;
  if (status == kOutOfMemory)
    throw OutOfMemory(fmt::format("the GPU has no room for {} MiB more", bytes >> 20));
  check_driver(status, "allocating GPU memory");
}

class DeviceRegion : public Region {
 public:
  explicit DeviceRegion(std::size_t bytes) {
    size_ = bytes;
    check_allocation(driver().allocate(&begin_, bytes), bytes);
  }
  ~DeviceRegion() override { driver().free(begin_); }
};

// Reserved addresses, of which only the committed pages are mapped. Touching any other is an illegal access.
class SparseDeviceRegion : public Region {
 public:
  SparseDeviceRegion(int ordinal, std::size_t bytes, std::size_t forbidden) {
    properties_.location.id = ordinal;
    check_driver(driver().granularity(&page_, &properties_, 0), "querying the GPU's page size");
    before_ = round_up(forbidden, page_);
    size_ = round_up(bytes, page_);
    check_allocation(driver().reserve(&begin_, before_ + size_, 0, 0, 0), before_ + size_);
    begin_ += before_;
  }

  ~SparseDeviceRegion() override {
    driver().synchronize();  // unmapping does not wait for queued copies
    for (const Address page : mapped_) driver().unmap(page, page_);
    driver().unreserve(begin_ - before_, before_ + size_);
  }

  void commit(Address first, std::size_t bytes) override {
    for (Address page = first - (first - begin_) % page_; page < first + bytes; page += page_) {
      if (!mapped_.contains(page)) map(page);
    }
  }

 private:
  void map(Address page) {
    uint64_t memory = 0;
    check_allocation(driver().create_pages(&memory, page_, &properties_, 0), page_);
    const int status = driver().map(page, page_, 0, memory, 0);
    driver().release_pages(memory);  // the mapping keeps it alive
    check_allocation(status, page_);
    mapped_.insert(page);
    const Driver::Access access{.location = properties_.location};
    check_allocation(driver().set_access(page, page_, &access, 1), page_);
  }

  Driver::AllocationProperties properties_;
  std::size_t page_ = 0, before_ = 0;
  std::set<Address> mapped_;
};

// Host memory that the GPU copies to and from at full speed; ordinary memory if the system will pin no more.
class PinnedMemory {
 public:
  explicit PinnedMemory(std::size_t bytes) : size_(bytes) {
    if (driver().allocate_pinned(&pinned_, bytes, 0) != 0) unpinned_.resize(bytes);
  }
  ~PinnedMemory() {
    if (unpinned_.empty()) driver().free_pinned(pinned_);
  }
  PinnedMemory(const PinnedMemory&) = delete;
  PinnedMemory& operator=(const PinnedMemory&) = delete;

  std::byte* data() { return unpinned_.empty() ? static_cast<std::byte*>(pinned_) : unpinned_.data(); }
  std::size_t size() const { return size_; }

 private:
  std::size_t size_;
  void* pinned_ = nullptr;
  std::vector<std::byte> unpinned_;
};

// Everything is ordered on the default stream. Workers that share a GPU take turns on it, so a wait costs far
// more than a small copy. Copies are therefore queued, for as long as the staging memory has room.
class DeviceSpace : public MemorySpace {
 public:
  explicit DeviceSpace(int ordinal) : ordinal_(ordinal) {}

  std::unique_ptr<Region> allocate(std::size_t bytes) override {
    return std::make_unique<DeviceRegion>(bytes);
  }

  std::unique_ptr<Region> reserve(std::size_t bytes, std::size_t forbidden) override {
    return std::make_unique<SparseDeviceRegion>(ordinal_, bytes, forbidden);
  }

  void fill(Address to, std::size_t bytes, std::byte value) override {
    fetched_.clear();
    if (bytes == 0) return;
    check_driver(driver().fill(to, static_cast<unsigned char>(value), bytes, nullptr), "filling GPU memory");
  }

  void overwrite(Range range, const std::function<void(std::span<std::byte>)>& produce) override {
    fetched_.clear();
    if (range.bytes == 0) return;
    if (!has_room(range.bytes)) {
      check_driver(driver().synchronize(), "copying to the GPU");
      staged_ = 0;
      if (!has_room(range.bytes)) staging_ = std::make_unique<PinnedMemory>(range.bytes);
    }
    std::byte* copy = stage(range.bytes);
    produce({copy, range.bytes});
    check_driver(driver().queue_upload(range.first, copy, range.bytes, nullptr), "copying to the GPU");
  }

  std::span<const std::byte> view(Range range) override {
    const auto [from, bytes] = range;
    if (bytes == 0) return {};
    if (const auto later = fetched_.upper_bound(from); later != fetched_.begin()) {
      const auto& [first, copy] = *std::prev(later);
      if (from - first + bytes <= copy.size()) return copy.subspan(from - first, bytes);
    }
    if (window_ == nullptr || window_->size() < bytes)
      window_ = std::make_unique<PinnedMemory>(std::max(bytes, kPieceBytes));
    check_driver(driver().download(window_->data(), from, bytes), "copying from the GPU");
    return {window_->data(), bytes};
  }

  // The downloads may reuse the uploads' pinned memory, since they follow them on the stream.
  void read_ahead(std::span<const Range> ranges) override {
    fetched_.clear();
    staged_ = 0;
    for (const auto& [first, bytes] : ranges) {
      if (bytes == 0 || !has_room(bytes)) continue;
      std::byte* copy = stage(bytes);
      check_driver(driver().queue_download(copy, first, bytes, nullptr), "copying from the GPU");
      fetched_[first] = {copy, bytes};
    }
    check_driver(driver().synchronize(), "copying from the GPU");
    staged_ = 0;
  }

 private:
  bool has_room(std::size_t bytes) const { return staged_ + bytes <= staging_->size(); }

  // Memory that no queued copy uses.
  std::byte* stage(std::size_t bytes) {
    constexpr int64_t kAlignment = 256;
    return staging_->data() + std::exchange(staged_, round_up(staged_ + bytes, kAlignment));
  }

  int ordinal_;
  std::unique_ptr<PinnedMemory> staging_ = std::make_unique<PinnedMemory>(2 * kPieceBytes);
  std::unique_ptr<PinnedMemory> window_;  // for a view of what was not read ahead
  std::size_t staged_ = 0;
  std::map<Address, std::span<const std::byte>> fetched_;
};

}  // namespace

std::unique_ptr<MemorySpace> device_space(const Gpu& gpu) {
  return std::make_unique<DeviceSpace>(gpu.ordinal());
}

}  // namespace fla_verify
