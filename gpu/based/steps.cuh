// Where a block of the fused kernels finds its chunks. The loader alone walks the sequences. For each step it
// posts the chunk's address in every tensor, which its lanes work out side by side.
#pragma once

#include "gpu/based/shares.cuh"
#include "gpu/based/warp_rows.cuh"

namespace fla_verify::gpu::taylor {

// The other side, the queries' weights, and the own side.
enum Argument { kY, kW, kWeights, kX, kU, kO, kZ, kDz, kDx, kArguments };

// A tensor [B, T, H, D] of which each tile of values has its own part, or all share one.
struct Tiled {
  GlobalTensor tensor;
  int64_t tile_stride = 0;  // in elements
  int tile_columns = 0;     // how many fewer columns each later tile has left
};

struct Arguments {
  Tiled of[kArguments];
};

inline Arguments list_arguments(const Sweep& sweep, const Shares& shares, const Own& own) {
  const auto whole = [](GlobalTensor tensor) {
    tensor.vectorized = moves_in_vectors(tensor);
    return Tiled{tensor};
  };
  const auto by_tile = [&](const GlobalTensor& tensor) {
    return Tiled{whole(tensor).tensor, kPanelWidth * tensor.strides[3], kPanelWidth};
  };
  const int64_t batch = sweep.batch(), tokens = sweep.sequences.tokens,
                heads = int64_t{sweep.heads} * sweep.group;
  const auto scratch = [&](void* data, int64_t columns, const std::array<int64_t, 4>& strides,
                           int64_t tile_stride) {
    const Output view{data, DType::kFp32, 4, {batch, tokens, heads, columns}, strides};
    return data == nullptr ? Tiled{} : Tiled{whole(view).tensor, tile_stride};
  };
  const int64_t head = int64_t{kChannels} * sweep.tiles;
  Arguments list;
  list.of[kY] = whole(sweep.other);
  list.of[kW] = by_tile(sweep.other_values);
  list.of[kWeights] =
      scratch(sweep.weights, 2, {2 * heads * tokens, 2, 2 * tokens, 1}, 2 * batch * heads * tokens);
  list.of[kX] = whole(own.x);
  list.of[kU] = by_tile(own.values);
  list.of[kO] = by_tile(own.o);
  // Only the first tile writes z and reads dz, but all read z.
  list.of[kZ] = own.dx.present() ? whole(own.z) : by_tile(own.z);
  list.of[kDz] = by_tile(own.dz);
  list.of[kDx] = sweep.tiles == 1 ? whole(own.dx)
                                  : scratch(shares.parts, kChannels,
                                            {tokens * heads * head, heads * head, head, 1}, kChannels);
  return list;
}

struct alignas(16) Progress {
  int tokens;  // 0 past the end of the share
  int passed, remaining;
};

struct Step {
  Progress progress;
  char* chunks[kArguments];
};

// Each warp of a role reads what the loader's warp of the same number wrote. A step stays until the readers
// have finished the step after the next.
class Steps {
 public:
  FLA_DEVICE Step& operator[](int step) { return steps_[warp_index() % 4][step & (kKept - 1)]; }

 private:
  static constexpr int kKept = 8;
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

// A pointer that was read from memory has lost its address space, and plain loads and stores need it.
FLA_DEVICE char* in_global_memory(char* pointer) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

template <class T>
FLA_DEVICE GlobalMatrix chunk_of(const Arguments& arguments, Argument argument, char* chunk, int tokens,
                                 int tile) {
  const GlobalTensor& tensor = arguments.of[argument].tensor;
  return {in_global_memory(chunk),
          tensor.strides[1],
          tensor.strides[3],
          tokens,
          tensor.columns - tile * arguments.of[argument].tile_columns,
          kDTypeOf<T>,
          tensor.vectorized};
}

}  // namespace fla_verify::gpu::taylor
