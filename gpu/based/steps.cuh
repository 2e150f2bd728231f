// Where a block of the fused kernels finds its chunks. The producer alone walks the sequences. For each step
// it posts the chunk's address in every tensor, which its lanes work out side by side.
#pragma once

#include "gpu/based/arguments.cuh"

namespace fla_verify::gpu::based_attention {

struct alignas(16) Progress {
  int tokens;  // 0 past the end of the split
  int passed, remaining;
};

struct Step {
  Progress progress;
  char* chunks[kArguments];
};

// Each warp of a role reads what the producer's warp of the same number wrote. It posts two steps ahead, and
// the consumers are at most six behind.
class Steps {
 public:
  FLA_DEVICE Step& operator[](int step) { return steps_[warp_index() % 4][step & (kKept - 1)]; }

 private:
  static constexpr int kKept = 16;
  Step steps_[4][kKept];
};

// A column is one head of the own side and one tile. In reverse the group is 1.
template <bool kReverse>
class StepWriter {
 public:
  FLA_DEVICE StepWriter(const Arguments& arguments, const Sweep& sweep, int column,
                        const Walk<kReverse>& walk)
      : walk_(walk) {
    const int argument = min(lane_index(), kArguments - 1), own_head = column / sweep.tiles;
    const Tiled& tiled = arguments.of[argument];
    const int64_t bytes = element_bytes(tiled.tensor.dtype);
    const int head = argument <= kW ? own_head / sweep.group : own_head;
    first_ = tiled.tensor.data +
             (head * tiled.tensor.strides[2] + column % sweep.tiles * tiled.tile_stride) * bytes;
    batch_bytes_ = tiled.tensor.strides[0] * bytes;
    token_bytes_ = tiled.tensor.strides[1] * bytes;
  }

  FLA_DEVICE void skip(int chunks) { walk_.skip(chunks); }

  FLA_DEVICE Progress post_next(Step& step) {
    const TokenRange tokens = walk_.tokens();
    const Progress progress{walk_.done() ? 0 : tokens.length, walk_.passed(), walk_.remaining()};
    latest_ = first_ + static_cast<uint32_t>(tokens.batch) * batch_bytes_ +
              static_cast<uint32_t>(tokens.begin) * token_bytes_;
    if (lane_index() < kArguments) step.chunks[lane_index()] = latest_;
    if (lane_index() == 0) step.progress = progress;
    if (!walk_.done()) walk_.advance();
    return progress;
  }

  // An address that was just posted.
  FLA_DEVICE char* latest(Argument argument) const {
    auto halves = reinterpret_cast<uintptr_t>(latest_);
    halves = shuffle(static_cast<uint32_t>(halves), argument) |
             uintptr_t{shuffle(static_cast<uint32_t>(halves >> 32), argument)} << 32;
    return reinterpret_cast<char*>(halves);  // NOLINT(performance-no-int-to-ptr)
  }

 private:
  Walk<kReverse> walk_;
  char *first_, *latest_ = nullptr;
  int64_t batch_bytes_, token_bytes_;
};

}  // namespace fla_verify::gpu::based_attention
