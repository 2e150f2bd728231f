#include <fmt/core.h>

#include <set>

#include "verify/device/gpu.h"
#include "verify/memory/space.h"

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

// Everything is ordered on the default stream.
class DeviceSpace : public Space {
 public:
  explicit DeviceSpace(int ordinal) : ordinal_(ordinal) {}

  std::unique_ptr<Region> allocate(std::size_t bytes) override {
    return std::make_unique<DeviceRegion>(bytes);
  }

  std::unique_ptr<Region> reserve(std::size_t bytes, std::size_t forbidden) override {
    return std::make_unique<SparseDeviceRegion>(ordinal_, bytes, forbidden);
  }

  void fill(Address to, std::size_t bytes, std::byte value) override {
    if (bytes == 0) return;
    check_driver(driver().fill(to, static_cast<unsigned char>(value), bytes, nullptr), "filling GPU memory");
  }

  void write(Address to, std::span<const std::byte> from) override {
    if (!from.empty()) check_driver(driver().upload(to, from.data(), from.size()), "copying to the GPU");
  }

  void read(Address from, std::span<std::byte> to) override {
    if (!to.empty()) check_driver(driver().download(to.data(), from, to.size()), "copying from the GPU");
  }

 private:
  int ordinal_;
};

}  // namespace

std::unique_ptr<Space> device_space(const Gpu& gpu) { return std::make_unique<DeviceSpace>(gpu.ordinal()); }

}  // namespace fla_verify
