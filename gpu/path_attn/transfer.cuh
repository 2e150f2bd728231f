// How a warpgroup's fragments and tiles get to and from the caller's tensors and the workspace.
#pragma once

#include "gpu/path_attn/square_tile.cuh"

namespace fla_verify::gpu::path_attention {

// A fragment parked in the workspace, for the same thread of a later block to go on with.
struct alignas(16) Sums {
  float4 vectors[2 * kTileBlocks][kWarpgroupSize];

  FLA_DEVICE void store(const Fragment& fragment) {
#pragma unroll
    for (int v = 0; v < 2 * kTileBlocks; ++v) {
      const float* x = fragment[v / 2].x + v % 2 * 4;
      vectors[v][group_thread()] = {x[0], x[1], x[2], x[3]};
    }
  }

  // Zeros if nothing has been `written` here yet.
  FLA_DEVICE void load(Fragment& fragment, bool written = true) const {
    fill(fragment, [&](int v) { return written ? vectors[v][group_thread()] : float4{}; });
  }

  template <class Vector>
  static FLA_DEVICE void fill(Fragment& fragment, Vector vector_at) {
#pragma unroll
    for (int v = 0; v < 2 * kTileBlocks; ++v) {
      const float4 vector = vector_at(v);
      float* x = fragment[v / 2].x + v % 2 * 4;
      x[0] = vector.x;
      x[1] = vector.y;
      x[2] = vector.z;
      x[3] = vector.w;
    }
  }
};

// The same for only the blocks on and below the diagonal. The others load as zeros.
struct alignas(16) LowerSums {
  float4 vectors[kTileBlocks * (kTileBlocks + 1)][kWarpSize];

  FLA_DEVICE void store(const Fragment& fragment) {
    const int warp = group_thread() / kWarpSize;
#pragma unroll
    for (int v = 0; v < 2 * kTileBlocks; ++v) {
      const float* x = fragment[v / 2].x + v % 2 * 4;
      if (v / 2 <= warp) vectors[warp * (warp + 1) + v][lane_index()] = {x[0], x[1], x[2], x[3]};
    }
  }

  FLA_DEVICE void load(Fragment& fragment, bool written = true) const {
    const int warp = group_thread() / kWarpSize;
    Sums::fill(fragment, [&](int v) {
      return written && v / 2 <= warp ? vectors[warp * (warp + 1) + v][lane_index()] : float4{};
    });
  }
};

// A fragment in local memory, for loops that are not unrolled. It has a type of its own because the compiler
// lets variables of one type share a slot, which would drag the fragments of the hot loops into local memory
// too.
struct IndexedFragment {
  static constexpr int kSize = kTileBlocks * Accumulator::kSize;
  float x[kSize];

  static FLA_DEVICE int row(int e) { return fragment_row(row_half(e)); }
  static FLA_DEVICE int column(int e) {
    return e / Accumulator::kSize * 16 + Accumulator::column(e % Accumulator::kSize);
  }
};

// One tile of a block's tokens, from a tensor of type T.
template <class T>
FLA_DEVICE void read_tile(Operand<T>& operand, const GlobalMatrix& tokens, int tile) {
  const GlobalMatrix source = tokens.from(0, tile * kTileWidth);
  if (source.vectorized && source.columns % 2 == 0) {
    operand = {};
    for_each_element<2>([&](int n, int i, int row, int column) {
      if (!source.contains(row, column)) return;
      const T* pair = reinterpret_cast<const T*>(source.data) + row * source.row_stride + column;
      if constexpr (std::is_same_v<T, float>) {
        const float2 values = as_vector<float2>(pair);
        operand.blocks[n].x[i] = values.x;
        operand.blocks[n].x[i + 1] = values.y;
      } else {
        operand.blocks[n].r[i / 2] = as_vector<uint32_t>(pair);
      }
    });
    return;
  }
  IndexedFragment values;
#pragma unroll 1
  for (int e = 0; e < IndexedFragment::kSize; ++e)
    values.x[e] = source.load(IndexedFragment::row(e), IndexedFragment::column(e));
  Fragment fragment;
  for_each_element([&](int n, int i, int, int) { fragment[n].x[i] = values.x[n * Accumulator::kSize + i]; });
  assign(operand, fragment);
}

template <class T>
FLA_DEVICE void read_tile(Fragment& fragment, const GlobalMatrix& tokens, int tile) {
  Operand<T> operand;
  read_tile(operand, tokens, tile);
  assign(fragment, operand);
}

// The same into shared memory, ordered as start_copy is.
template <class T>
FLA_DEVICE void start_read(SquareTile<T>& square, const GlobalMatrix& tokens, int tile) {
  if constexpr (std::is_same_v<T, float>) {
    Operand<T> operand;
    read_tile(operand, tokens, tile);
    assign(square, operand);
  } else {
    const GlobalMatrix source = tokens.from(0, tile * kTileWidth);
    if (source.vectorized && is_64(source.rows) && source.columns >= kTileWidth) {
      TileStream<T>(source).load(reinterpret_cast<SwizzledTile<T, kBlock>(&)[1]>(square), 1);
    } else {
      load_swizzled<kWarpgroupSize>(square, source, group_thread());
    }
  }
}

// The same from a tensor of type T into a tile that may be finer. The values are there after a barrier.
template <class T, class To>
FLA_DEVICE void start_read_as(SquareTile<To>& square, const GlobalMatrix& tokens, int tile) {
  if constexpr (std::is_same_v<T, To>) {
    start_read(square, tokens, tile);
  } else if (std::is_same_v<T, float> && tokens.vectorized && tokens.columns % 4 == 0) {
    constexpr int kRowStep = kWarpgroupSize / 16;
    const int first = group_thread() / 16, column = group_thread() % 16 * 4;
    const GlobalMatrix source = tokens.from(first, tile * kTileWidth);
    const float* data = reinterpret_cast<const float*>(source.data) + column;
    float4 vectors[kBlock / kRowStep] = {};
#pragma unroll
    for (int row = 0; row < kBlock; row += kRowStep, data += kRowStep * source.row_stride) {
      if (source.contains(row, column)) vectors[row / kRowStep] = as_vector<float4>(data);
    }
#pragma unroll
    for (int row = 0; row < kBlock; row += kRowStep) {
      const float4 x = vectors[row / kRowStep];
      const uint2 high{pack<Bf16>(x.x, x.y), pack<Bf16>(x.z, x.w)};
      const float2 left = unpack<Bf16>(high.x), right = unpack<Bf16>(high.y);
      as_vector<uint2>(square.high.at(first, column) + row * kTileWidth) = high;
      as_vector<uint2>(square.low.at(first, column) + row * kTileWidth) = {
          pack<Bf16>(x.x - left.x, x.y - left.y), pack<Bf16>(x.z - right.x, x.w - right.y)};
    }
  } else {
    Fragment rows;
    read_tile<T>(rows, tokens, tile);
    assign(square, rows);
  }
}

template <class T>
FLA_DEVICE void write_tile(const GlobalMatrix& tokens, int tile, const Fragment& fragment) {
  const GlobalMatrix target = tokens.from(0, tile * kTileWidth);
  if (target.vectorized && target.columns % 8 == 0) {
    if constexpr (std::is_same_v<T, float>) {
      for_each_element<2>([&](int n, int i, int row, int column) {
        if (!target.contains(row, column)) return;
        float* pair = reinterpret_cast<float*>(target.data) + row * target.row_stride + column;
        as_vector<float2>(pair) = {fragment[n].x[i], fragment[n].x[i + 1]};
      });
    } else {
#pragma unroll
      for (int n = 0; n < kTileBlocks; n += 2) {
        store_operands(target, first_fragment_row(), 16 * n, to_a<T>(fragment[n]), to_a<T>(fragment[n + 1]));
      }
    }
    return;
  }
  IndexedFragment values;
  for_each_element([&](int n, int i, int, int) { values.x[n * Accumulator::kSize + i] = fragment[n].x[i]; });
#pragma unroll 1
  for (int e = 0; e < IndexedFragment::kSize; ++e)
    target.store(IndexedFragment::row(e), IndexedFragment::column(e), values.x[e]);
}

// The same in whole rows, by way of the warp's own rows of a free tile in shared memory.
template <class T>
FLA_DEVICE void write_tile(const GlobalMatrix& tokens, int tile, const Fragment& fragment,
                           SquareTile<T>& free) {
  const GlobalMatrix target = tokens.from(0, tile * kTileWidth);
  assign(free, fragment);
  sync_warp();
  if (sizeof(T) == 2 && target.vectorized && target.columns % 8 == 0) {
    const int first = first_fragment_row() + lane_index() / 8, column = lane_index() % 8 * 8;
    T* data = reinterpret_cast<T*>(target.data) + (first * target.row_stride + column);
#pragma unroll
    for (int row = 0; row < 16; row += 4, data += 4 * target.row_stride) {
      if (target.contains(first + row, column))
        store_vector(data, as_vector<uint4>(free.at(first + row, column)));
    }
    return;
  }
#pragma unroll 1
  for (int e = lane_index(); e < 16 * kTileWidth; e += kWarpSize) {
    const int row = first_fragment_row() + e / kTileWidth, column = e % kTileWidth;
    if (target.contains(row, column))
      reinterpret_cast<T*>(target.data)[target.offset(row, column)] = *free.at(row, column);
  }
}

// As `assign`, but in stores that fill whole sectors, for a tile in the workspace.
template <class T>
FLA_DEVICE void write_square(SquareTile<T>& square, const Operand<T>& operand) {
  if constexpr (std::is_same_v<T, float>) {
    assign(square, operand);
  } else if constexpr (std::is_same_v<T, Split>) {
    write_square(square.high, operand.high);
    write_square(square.low, operand.low);
  } else {
#pragma unroll
    for (int vector = 0; vector < kTileBlocks; ++vector) {
      const int half = vector % 2, n = vector - half;
      const uint32_t *left = operand.blocks[n].r + half, *right = operand.blocks[n + 1].r + half;
      as_vector<uint4>(square.at(fragment_row(half), 16 * n + lane_index() % 4 * 8)) =
          transpose_quad(left[0], left[2], right[0], right[2]);
    }
  }
}

template <class T>
FLA_DEVICE void write_square(SquareTile<T>& square, const Fragment& fragment) {
  Operand<T> operand;
  assign(operand, fragment);
  write_square(square, operand);
}

template <class T>
FLA_DEVICE void read_square(Fragment& fragment, const SquareTile<T>& square) {
  Operand<T> operand;
  if constexpr (std::is_same_v<T, float>) {
    assign(operand, square);
  } else {
#pragma unroll
    for (int vector = 0; vector < kTileBlocks; ++vector) {
      const int half = vector % 2, n = vector - half;
      const uint4 stored = as_vector<uint4>(square.at(fragment_row(half), 16 * n + lane_index() % 4 * 8));
      const uint4 own = transpose_quad(stored.x, stored.y, stored.z, stored.w);
      uint32_t *left = operand.blocks[n].r + half, *right = operand.blocks[n + 1].r + half;
      left[0] = own.x;
      left[2] = own.y;
      right[0] = own.z;
      right[2] = own.w;
    }
  }
  assign(fragment, operand);
}

FLA_DEVICE uint32_t to_fp16(uint32_t high_pair, uint32_t low_pair) {
  const float2 high = unpack<Bf16>(high_pair), low = unpack<Bf16>(low_pair);
  return pack<Fp16>(high.x + low.x, high.y + low.y);
}

// Each warp copies its rows of a tile in shared memory to the workspace, rounded to T.
template <class T, class From>
FLA_DEVICE void copy_rows(SquareTile<T>& square, const SquareTile<From>& source) {
  constexpr int kVectors = sizeof(SquareTile<T>) / sizeof(uint4) / kTileBlocks;  // of a warp
#pragma unroll
  for (int first = 0; first < kVectors; first += kWarpSize) {
    const int index = group_thread() / kWarpSize * kVectors + first + lane_index();
    uint4 vector = reinterpret_cast<const uint4*>(&source)[index];  // of a Split tile's high part
    if constexpr (std::is_same_v<T, Fp16> && std::is_same_v<From, Split>) {
      const uint4 low = reinterpret_cast<const uint4*>(&source.low)[index];
      vector = {to_fp16(vector.x, low.x), to_fp16(vector.y, low.y), to_fp16(vector.z, low.z),
                to_fp16(vector.w, low.w)};
    }
    reinterpret_cast<uint4*>(&square)[index] = vector;
  }
}

// write_square in fewer instructions, by way of the warp's own rows of a free tile in shared memory.
template <class T, class Rows>
FLA_DEVICE void write_square(SquareTile<T>& square, const Rows& rows, SquareTile<T>& free) {
  sync_warp();
  assign(free, rows);
  sync_warp();
  copy_rows(square, free);
}

// Hopper adds in the cache, which spares the wait for a load. Each sum has one writer, and so a fixed order.
FLA_DEVICE void add_in_cache(float& sum, float x) {
#ifdef FLA_WGMMA
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(&sum), "f"(x) : "memory");
#else
  sum += x;
#endif
}

// Adds to one number for each row of a fragment the shares that its lanes hold.
FLA_DEVICE void add_row_sums(float* rows, const float (&shares)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = warp_sum<4>(shares[half]);
    if (lane_index() % 4 == 0) add_in_cache(rows[fragment_row(half)], sum);
  }
}

// A warpgroup asks the L2 cache for `count` items that it reads later.
template <class Item>
FLA_DEVICE void prefetch_items(const Item* items, int count = 1) {
  constexpr int kLine = 128;
  for (int first = 0; first < count * int{sizeof(Item)}; first += kLine * kWarpgroupSize) {
    const int byte = first + kLine * group_thread();
    if (byte < count * int{sizeof(Item)}) prefetch(reinterpret_cast<const char*>(items) + byte);
  }
}

// The same for a block's tokens, in a tensor of type T.
template <class T>
FLA_DEVICE void prefetch_tokens(const GlobalMatrix& tokens) {
  const int row = group_thread() % kBlock, column = group_thread() / kBlock * kTileWidth;
  if (tokens.contains(row, column)) prefetch(tokens.data + tokens.offset(row, column) * int{sizeof(T)});
}

// A warpgroup starts copying `count` items from the workspace to shared memory.
template <class Item>
FLA_DEVICE void start_copy(Item* target, const Item* source, int count = 1) {
  static_assert(sizeof(Item) % 16 == 0);
  char* to = reinterpret_cast<char*>(target) + 16 * group_thread();
  const char* from = reinterpret_cast<const char*>(source) + 16 * group_thread();
  constexpr int kStep = 16 * kWarpgroupSize;
#pragma unroll 8
  for (int first = 0; first < count * int{sizeof(Item)}; first += kStep) {
    if (sizeof(Item) % kStep == 0 || first + 16 * group_thread() < count * int{sizeof(Item)})
      copy_async(to + first, from + first);
  }
}

// Makes every copy and write to shared memory so far visible to all products.
FLA_DEVICE void share_tiles() {
  commit_copies();
  wait_copies();
  publish_tiles();
  sync_block();
}

// Replaces a tile that other warps may still be reading.
template <class T>
FLA_DEVICE void replace(SquareTile<T>& square, const Fragment& fragment) {
  sync_block();
  assign(square, fragment);
  share_tiles();
}

template <class T>
FLA_DEVICE void replace(SquareTile<T>& square, const SquareTile<T>& in_workspace) {
  sync_block();
  start_copy(&square, &in_workspace);
  share_tiles();
}

}  // namespace fla_verify::gpu::path_attention
