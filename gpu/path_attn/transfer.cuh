// How a warpgroup's strips and sheets get to and from the caller's tensors and the workspace.
#pragma once

#include "gpu/path_attn/sheet.cuh"

namespace fla_verify::gpu::path {

// A strip parked in the workspace, for the same thread of a later block to go on with.
struct alignas(16) Sums {
  float4 vectors[2 * kPanelBlocks][kWarpgroupSize];

  FLA_DEVICE void store(const Strip& strip) {
#pragma unroll
    for (int v = 0; v < 2 * kPanelBlocks; ++v) {
      const float* x = strip[v / 2].x + v % 2 * 4;
      vectors[v][group_thread()] = {x[0], x[1], x[2], x[3]};
    }
  }

  // Stores if nothing has been `written` here yet. Hopper adds in the cache, which spares the wait for a
  // load; each sum still has one writer, and so a fixed order.
  FLA_DEVICE void add(const Strip& strip, bool written) {
    if (!written) return store(strip);
#pragma unroll
    for (int v = 0; v < 2 * kPanelBlocks; ++v) {
      const float* x = strip[v / 2].x + v % 2 * 4;
      float4& sum = vectors[v][group_thread()];
#if defined(FLA_WGMMA) && CUDART_VERSION >= 12010
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&sum), "f"(x[0]), "f"(x[1]),
                   "f"(x[2]), "f"(x[3])
                   : "memory");
#else
      sum = {sum.x + x[0], sum.y + x[1], sum.z + x[2], sum.w + x[3]};
#endif
    }
  }

  // Zeros if nothing has been `written` here yet.
  FLA_DEVICE void load(Strip& strip, bool written = true) const {
#pragma unroll
    for (int v = 0; v < 2 * kPanelBlocks; ++v) {
      float4 vector = {};
      if (written) vector = vectors[v][group_thread()];
      float* x = strip[v / 2].x + v % 2 * 4;
      x[0] = vector.x;
      x[1] = vector.y;
      x[2] = vector.z;
      x[3] = vector.w;
    }
  }
};

// A strip in local memory, for loops that are not unrolled. It has a type of its own because the compiler
// lets variables of one type share a slot, which would drag the strips of the hot loops into local memory
// too.
struct IndexedStrip {
  static constexpr int kSize = kPanelBlocks * Accumulator::kSize;
  float x[kSize];

  static FLA_DEVICE int row(int e) { return strip_row(row_half(e)); }
  static FLA_DEVICE int column(int e) {
    return e / Accumulator::kSize * 16 + Accumulator::column(e % Accumulator::kSize);
  }
};

// One panel of a block's tokens, from a tensor of type T.
template <class T>
FLA_DEVICE void read_panel(Operand<T>& operand, const GlobalMatrix& tokens, int panel) {
  const GlobalMatrix source = tokens.from(0, panel * kPanelWidth);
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
  IndexedStrip values;
#pragma unroll 1
  for (int e = 0; e < IndexedStrip::kSize; ++e)
    values.x[e] = source.load(IndexedStrip::row(e), IndexedStrip::column(e));
  Strip strip;
  for_each_element([&](int n, int i, int, int) { strip[n].x[i] = values.x[n * Accumulator::kSize + i]; });
  assign(operand, strip);
}

template <class T>
FLA_DEVICE void read_panel(Strip& strip, const GlobalMatrix& tokens, int panel) {
  Operand<T> operand;
  read_panel(operand, tokens, panel);
  assign(strip, operand);
}

template <class T>
FLA_DEVICE void write_panel(const GlobalMatrix& tokens, int panel, const Strip& strip) {
  const GlobalMatrix target = tokens.from(0, panel * kPanelWidth);
  if (target.vectorized && target.columns % 8 == 0) {
    if constexpr (std::is_same_v<T, float>) {
      for_each_element<2>([&](int n, int i, int row, int column) {
        if (!target.contains(row, column)) return;
        float* pair = reinterpret_cast<float*>(target.data) + row * target.row_stride + column;
        as_vector<float2>(pair) = {strip[n].x[i], strip[n].x[i + 1]};
      });
    } else {
#pragma unroll
      for (int n = 0; n < kPanelBlocks; n += 2) {
        store_operands(target, first_strip_row(), 16 * n, to_a<T>(strip[n]), to_a<T>(strip[n + 1]));
      }
    }
    return;
  }
  IndexedStrip values;
  for_each_element([&](int n, int i, int, int) { values.x[n * Accumulator::kSize + i] = strip[n].x[i]; });
#pragma unroll 1
  for (int e = 0; e < IndexedStrip::kSize; ++e)
    target.store(IndexedStrip::row(e), IndexedStrip::column(e), values.x[e]);
}

// As `assign`, but in stores that fill whole sectors, for a sheet in the workspace.
template <class T>
FLA_DEVICE void write_sheet(Sheet<T>& sheet, const Operand<T>& operand) {
  if constexpr (std::is_same_v<T, float>) {
    assign(sheet, operand);
  } else if constexpr (std::is_same_v<T, Split>) {
    write_sheet(sheet.high, operand.high);
    write_sheet(sheet.low, operand.low);
  } else {
#pragma unroll
    for (int vector = 0; vector < kPanelBlocks; ++vector) {
      const int half = vector % 2, n = vector - half;
      const uint32_t *left = operand.blocks[n].r + half, *right = operand.blocks[n + 1].r + half;
      as_vector<uint4>(sheet.at(strip_row(half), 16 * n + lane_index() % 4 * 8)) =
          transpose_quad(left[0], left[2], right[0], right[2]);
    }
  }
}

template <class T>
FLA_DEVICE void write_sheet(Sheet<T>& sheet, const Strip& strip) {
  Operand<T> operand;
  assign(operand, strip);
  write_sheet(sheet, operand);
}

// Writes one number for each row of a strip, from the shares that its lanes hold.
FLA_DEVICE void store_row_sums(float* rows, const float (&shares)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = warp_sum<4>(shares[half]);
    if (lane_index() % 4 == 0) rows[strip_row(half)] = sum;
  }
}

// A warpgroup asks the L2 cache for `count` items that it reads later.
template <class Item>
FLA_DEVICE void prefetch_items(const Item* items, int count = 1) {
  constexpr int kLine = 128;
  for (int byte = kLine * group_thread(); byte < count * int{sizeof(Item)}; byte += kLine * kWarpgroupSize) {
    prefetch(reinterpret_cast<const char*>(items) + byte);
  }
}

// A warpgroup starts copying `count` items from the workspace to shared memory.
template <class Item>
FLA_DEVICE void start_copy(Item* target, const Item* source, int count = 1) {
  static_assert(sizeof(Item) % 16 == 0);
#pragma unroll 4
  for (int byte = 16 * group_thread(); byte < count * int{sizeof(Item)}; byte += 16 * kWarpgroupSize) {
    copy_async(reinterpret_cast<char*>(target) + byte, reinterpret_cast<const char*>(source) + byte);
  }
}

// In a block of one warpgroup: makes every copy and write to shared memory so far visible to all products.
FLA_DEVICE void share_sheets() {
  commit_copies();
  wait_copies();
  publish_panels();
  sync_block();
}

// Replaces a sheet that other warps may still be reading.
template <class T>
FLA_DEVICE void replace(Sheet<T>& sheet, const Strip& strip) {
  sync_block();
  assign(sheet, strip);
  share_sheets();
}

template <class T>
FLA_DEVICE void replace(Sheet<T>& sheet, const Sheet<T>& in_workspace) {
  sync_block();
  start_copy(&sheet, &in_workspace);
  share_sheets();
}

}  // namespace fla_verify::gpu::path
