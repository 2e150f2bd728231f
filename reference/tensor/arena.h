#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

namespace fla_verify {

// Memory that is handed out in order and taken back all at once. A thread's next arena inherits some of its
// last one's blocks, since faulting in fresh pages would cost more than a short sequence's arithmetic.
class MatrixArena {
 public:
  MatrixArena() : blocks_(std::exchange(spare(), {})) {}
  MatrixArena(const MatrixArena&) = delete;
  MatrixArena& operator=(const MatrixArena&) = delete;

  ~MatrixArena() {
    std::erase_if(blocks_, [](const Block& block) { return block.lines > kBlockLines; });
    blocks_.resize(std::min(blocks_.size(), kSpareBlocks));
    spare() = std::move(blocks_);
  }

  // Not initialised. Always aligned alike, since Eigen's order of summation follows alignment.
  template <class Real>
  Real* allocate(size_t count) {
    const size_t lines = count * sizeof(Real) / sizeof(Line) + 1;
    for (; current_ < blocks_.size() && used_ + lines > blocks_[current_].lines; ++current_) used_ = 0;
    if (current_ == blocks_.size()) {
      const size_t size = std::max(lines, kBlockLines);
      blocks_.push_back({std::make_unique_for_overwrite<Line[]>(size), size});
    }
    return reinterpret_cast<Real*>(&blocks_[current_].data[std::exchange(used_, used_ + lines)]);
  }

  void reset() { current_ = used_ = 0; }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  struct Block {
    std::unique_ptr<Line[]> data;
    size_t lines = 0;
  };
  static constexpr size_t kBlockLines = (2 << 20) / sizeof(Line), kSpareBlocks = 12;

  static std::vector<Block>& spare() {
    thread_local std::vector<Block> blocks;
    return blocks;
  }

  std::vector<Block> blocks_;
  size_t current_ = 0, used_ = 0;
};

}  // namespace fla_verify
