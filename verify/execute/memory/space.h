// Where buffers live: in host memory or on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>

namespace fla_verify {

class Gpu;

using Address = uint64_t;

// The verifier could not get the memory for a call. This is no fault of the kernel's.
class OutOfMemory : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A range of addresses, aligned to 256 bytes and freed with this object.
class Region {
 public:
  Region() = default;
  virtual ~Region() = default;
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  Address begin() const { return begin_; }
  std::size_t size() const { return size_; }

  // Backs part of a sparse region with memory.
  virtual void commit(Address /*first*/, std::size_t /*bytes*/) {}

  // Keeps the addresses, but need not keep the contents or the memory behind them.
  virtual void discard() {}

 protected:
  Address begin_ = 0;
  std::size_t size_ = 0;
};

struct Range {
  Address first = 0;
  std::size_t bytes = 0;
};

// Fills and writes take effect in order, but on a GPU only by its next synchronisation.
class MemorySpace {
 public:
  virtual ~MemorySpace() = default;

  virtual std::unique_ptr<Region> allocate(std::size_t bytes) = 0;

  // A sparse region. Any access to the `forbidden` bytes before it faults.
  virtual std::unique_ptr<Region> reserve(std::size_t bytes, std::size_t forbidden) = 0;

  virtual void fill(Address to, std::size_t bytes, std::byte value) = 0;

  // `produce` sets every byte of the host memory that it is given, and the range then gets those.
  virtual void overwrite(Range range, const std::function<void(std::span<std::byte>)>& produce) = 0;

  // What the range holds, in host memory that lasts until the next call.
  virtual std::span<const std::byte> view(Range range) = 0;

  // Those two may need host memory for the whole range, so a longer one is taken in pieces, as here.
  static constexpr std::size_t kPieceBytes = 16 << 20;
  void write(Address to, std::span<const std::byte> from);
  void read(Address from, std::span<std::byte> to);
  bool holds(Address first, std::span<const std::byte> expected);

  // Announces reads, so that a GPU is waited for once and not for each. Until the next fill, write or
  // announcement, a read within one of these ranges may give what it holds now.
  virtual void read_ahead(std::span<const Range> /*ranges*/) {}
};

std::unique_ptr<MemorySpace> host_space();
std::unique_ptr<MemorySpace> device_space(const Gpu& gpu);

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace fla_verify
