// The 64 x 64 matrices that PaTH's kernels are written in, for one warpgroup.
//
//   Sheet<T>    in shared memory, or as the same bytes in the workspace
//   Strip       in fp32 registers: each warp has 16 rows
//   Operand<T>  a strip rounded to T, as the left factor of a product
//   Sums        a strip parked in the workspace, for the same thread of a later block to go on with
//
// T is Bf16, Fp16, float or Split. A head is one or two panels of 64 channels wide, padded with zeros.
#pragma once

#include "gpu/device/rows.cuh"
#include "gpu/device/warpgroup.cuh"

namespace fla_verify::gpu::path {

inline constexpr int kBlock = kPanelWidth;

// A bf16 value plus a bf16 remainder: 16 bits of precision with the range of fp32.
struct Split {};

// The type for what many blocks' errors would add up in, when the inputs have type T.
template <class T>
using Fine = std::conditional_t<std::is_same_v<T, float>, float, Split>;

using Strip = Accumulator[kPanelBlocks];

template <class T>
struct Sheet : Panel<T, kBlock> {};

template <>
struct alignas(16) Sheet<float> {
  float elements[kBlock * kBlock];

  FLA_DEVICE float* at(int row, int column) { return elements + row * kBlock + (column ^ (row & 6) * 4); }
  FLA_DEVICE const float* at(int row, int column) const { return const_cast<Sheet*>(this)->at(row, column); }
};

template <>
struct Sheet<Split> {
  Sheet<Bf16> high, low;
};

template <class T>
struct Operand {
  OperandA<T> blocks[kPanelBlocks];
};

template <>
struct Operand<float> {
  Strip blocks;
};

template <>
struct Operand<Split> {
  Operand<Bf16> high, low;
};

FLA_DEVICE int group_thread() { return thread_index() % kWarpgroupSize; }
FLA_DEVICE int first_strip_row() { return group_thread() / kWarpSize * 16; }
FLA_DEVICE int strip_row(int half) { return first_strip_row() + lane_row(half); }

// Calls visit(n, i, row, column) for element i of block n of a strip, or with kStep = 2 for every pair.
template <int kStep = 1, class Visit>
FLA_DEVICE void for_each_element(Visit visit) {
#pragma unroll
  for (int n = 0; n < kPanelBlocks; ++n) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; i += kStep) {
      visit(n, i, strip_row(row_half(i)), 16 * n + Accumulator::column(i));
    }
  }
}

FLA_DEVICE void clear(Strip& strip) {
  for_each_element([&](int n, int i, int, int) { strip[n].x[i] = 0.0F; });
}

// Keeps the elements whose column is at most their row plus `diagonal`.
FLA_DEVICE void keep_lower(Strip& strip, int diagonal, float fill = 0.0F) {
  for_each_element([&](int n, int i, int row, int column) {
    if (column > row + diagonal) strip[n].x[i] = fill;
  });
}

// Adds the lane's share of the row sums of a * b.
FLA_DEVICE void add_row_dots(float (&sum)[2], const Strip& a, const Strip& b) {
  for_each_element([&](int n, int i, int, int) { sum[row_half(i)] += a[n].x[i] * b[n].x[i]; });
}

// Rounds a strip, or widens an operand.
template <class T>
FLA_DEVICE void assign(Operand<T>& operand, const Strip& strip) {
  if constexpr (std::is_same_v<T, Split>) {
    Strip rest;
    assign(operand.high, strip);
    for_each_element<2>([&](int n, int i, int, int) {
      const float2 high = unpack<Bf16>(operand.high.blocks[n].r[i / 2]);
      rest[n].x[i] = strip[n].x[i] - high.x;
      rest[n].x[i + 1] = strip[n].x[i + 1] - high.y;
    });
    assign(operand.low, rest);
  } else {
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) {
      if constexpr (std::is_same_v<T, float>) {
        operand.blocks[n] = strip[n];
      } else {
        operand.blocks[n] = to_a<T>(strip[n]);
      }
    }
  }
}

template <class T>
FLA_DEVICE void assign(Strip& strip, const Operand<T>& operand) {
  if constexpr (std::is_same_v<T, Split>) {
    Strip low;
    assign(strip, operand.high);
    assign(low, operand.low);
    for_each_element([&](int n, int i, int, int) { strip[n].x[i] += low[n].x[i]; });
  } else {
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) {
      if constexpr (std::is_same_v<T, float>) {
        strip[n] = operand.blocks[n];
      } else {
        strip[n] = to_accumulator(operand.blocks[n]);
      }
    }
  }
}

// Each thread writes, or reads, its own elements of a sheet in shared or global memory.
template <class T>
FLA_DEVICE void assign(Sheet<T>& sheet, const Operand<T>& operand) {
  if constexpr (std::is_same_v<T, Split>) {
    assign(sheet.high, operand.high);
    assign(sheet.low, operand.low);
  } else {
    for_each_element<2>([&](int n, int i, int row, int column) {
      if constexpr (std::is_same_v<T, float>) {
        as_vector<float2>(sheet.at(row, column)) = {operand.blocks[n].x[i], operand.blocks[n].x[i + 1]};
      } else {
        as_vector<uint32_t>(sheet.at(row, column)) = operand.blocks[n].r[i / 2];
      }
    });
  }
}

template <class T>
FLA_DEVICE void assign(Operand<T>& operand, const Sheet<T>& sheet) {
  if constexpr (std::is_same_v<T, Split>) {
    assign(operand.high, sheet.high);
    assign(operand.low, sheet.low);
  } else {
    for_each_element<2>([&](int n, int i, int row, int column) {
      if constexpr (std::is_same_v<T, float>) {
        const float2 pair = as_vector<float2>(sheet.at(row, column));
        operand.blocks[n].x[i] = pair.x;
        operand.blocks[n].x[i + 1] = pair.y;
      } else {
        operand.blocks[n].r[i / 2] = as_vector<uint32_t>(sheet.at(row, column));
      }
    });
  }
}

template <class T>
FLA_DEVICE void assign(Sheet<T>& sheet, const Strip& strip) {
  Operand<T> operand;
  assign(operand, strip);
  assign(sheet, operand);
}

template <class T>
FLA_DEVICE void assign(Strip& strip, const Sheet<T>& sheet) {
  Operand<T> operand;
  assign(operand, sheet);
  assign(strip, operand);
}

// The same for each panel of a head. `from` is an array or a pointer.
template <class To, int kPanels, class From>
FLA_DEVICE void assign_panels(To (&to)[kPanels], const From& from) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) assign(to[panel], from[panel]);
}

struct alignas(16) Sums {
  float4 vectors[2 * kPanelBlocks][kWarpgroupSize];

  FLA_DEVICE void store(const Strip& strip) {
#pragma unroll
    for (int v = 0; v < 2 * kPanelBlocks; ++v) {
      const float* x = strip[v / 2].x + v % 2 * 4;
      vectors[v][group_thread()] = {x[0], x[1], x[2], x[3]};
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
  Strip strip;
#pragma unroll 1
  for (int e = 0; e < kPanelBlocks * Accumulator::kSize; ++e) {
    strip[e / 8].x[e % 8] = source.load(strip_row(row_half(e)), e / 8 * 16 + Accumulator::column(e % 8));
  }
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
  Operand<float> copy;  // indexed at run time, so it lives in local memory
  assign(copy, strip);
#pragma unroll 1
  for (int e = 0; e < kPanelBlocks * Accumulator::kSize; ++e) {
    target.store(strip_row(row_half(e)), e / 8 * 16 + Accumulator::column(e % 8),
                 copy.blocks[e / 8].x[e % 8]);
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
