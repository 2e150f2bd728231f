// The 64 x 64 matrices that PaTH's kernels are written in, for one warpgroup.
//
//   Sheet<T>    in shared memory, or as the same bytes in the workspace
//   Strip       in fp32 registers: each warp has 16 rows
//   Operand<T>  a strip rounded to T, as the left factor of a product
//
// T is Bf16, Fp16, float or Split. A head is one or two panels of 64 channels wide, padded with zeros.
#pragma once

#include "gpu/device/product.cuh"
#include "gpu/device/rows.cuh"

namespace fla_verify::gpu::path {

inline constexpr int kBlock = kPanelWidth;

// A bf16 value plus a bf16 remainder: 16 bits of precision with the range of fp32.
struct Split {};

// The type for what many blocks' errors would add up in, when the inputs have type T.
template <class T>
using Fine = std::conditional_t<std::is_same_v<T, float>, float, Split>;

// The type in which values of type T meet Fine ones, without rounding.
template <class T>
using Exact = std::conditional_t<std::is_same_v<T, Fp16>, Split, T>;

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
  Rounded<T> blocks;
};

template <>
struct Operand<float> {
  Strip blocks;
};

template <>
struct Operand<Split> {
  Operand<Bf16> high, low;
};

FLA_DEVICE int group_thread() { return static_cast<int>(threadIdx.x % kWarpgroupSize); }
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

// This lane's address for moving block n of its warp's rows as four matrices.
template <class SheetType>
FLA_DEVICE auto* lane_address(SheetType& sheet, int n) {
  return sheet.at(first_strip_row() + lane_index() % 16, 16 * n + lane_index() / 16 * 8);
}

// Each warp writes, or reads, its own rows of a sheet in shared memory.
template <class T>
FLA_DEVICE void assign(Sheet<T>& sheet, const Operand<T>& operand) {
  if constexpr (std::is_same_v<T, Split>) {
    assign(sheet.high, operand.high);
    assign(sheet.low, operand.low);
  } else if constexpr (std::is_same_v<T, float>) {
    for_each_element<2>([&](int n, int i, int row, int column) {
      as_vector<float2>(sheet.at(row, column)) = {operand.blocks[n].x[i], operand.blocks[n].x[i + 1]};
    });
  } else {
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) store_matrices(lane_address(sheet, n), operand.blocks[n].r);
  }
}

template <class T>
FLA_DEVICE void assign(Operand<T>& operand, const Sheet<T>& sheet) {
  if constexpr (std::is_same_v<T, Split>) {
    assign(operand.high, sheet.high);
    assign(operand.low, sheet.low);
  } else if constexpr (std::is_same_v<T, float>) {
    for_each_element<2>([&](int n, int i, int row, int column) {
      const float2 pair = as_vector<float2>(sheet.at(row, column));
      operand.blocks[n].x[i] = pair.x;
      operand.blocks[n].x[i + 1] = pair.y;
    });
  } else {
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) load_matrices(operand.blocks[n].r, lane_address(sheet, n));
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

}  // namespace fla_verify::gpu::path
