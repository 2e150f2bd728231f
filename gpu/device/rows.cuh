// A warp's 16 rows, moved between global memory and the register layouts of mma.cuh with no tile in between.
// T is the matrix's element type. Any strides work, and the matrix's edges are respected.
#pragma once

#include "gpu/device/mma.cuh"

namespace fla_verify::gpu {

// Of an accumulator's element i: whether it is in the lane's upper row (0) or its lower one (1).
FLA_HOST_DEVICE constexpr int row_half(int i) { return i / 2 % 2; }

FLA_DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }

// The 16x16 block at (row, column), in its stored 16-bit type.
template <class T>
FLA_DEVICE OperandA<T> load_operand(const GlobalMatrix& source, int row, int column) {
  const T* data = reinterpret_cast<const T*>(source.data);
  OperandA<T> a{};
  if (source.vectorized && source.columns % 2 == 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = row + Accumulator::row(2 * i), c = column + Accumulator::column(2 * i);
      if (source.contains(r, c)) a.r[i] = as_vector<uint32_t>(data + r * source.row_stride + c);
    }
  } else {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      const int r = row + Accumulator::row(i), c = column + Accumulator::column(i);
      if (source.contains(r, c)) a.r[i / 2] |= uint32_t{data[source.offset(r, c)].bits} << (i % 2 * 16);
    }
  }
  return a;
}

template <class T>
FLA_DEVICE Accumulator load_rows(const GlobalMatrix& source, int row, int column) {
  if constexpr (std::is_same_v<T, float>) {
    Accumulator block{};
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      const int r = row + Accumulator::row(i), c = column + Accumulator::column(i);
      if (source.contains(r, c))
        block.x[i] = reinterpret_cast<const float*>(source.data)[source.offset(r, c)];
    }
    return block;
  } else {
    return to_accumulator(load_operand<T>(source, row, column));
  }
}

template <class T>
FLA_DEVICE void store_rows(const GlobalMatrix& target, int row, int column, const Accumulator& block) {
  T* data = reinterpret_cast<T*>(target.data);
  if (target.vectorized && target.columns % 2 == 0) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; i += 2) {
      const int r = row + Accumulator::row(i), c = column + Accumulator::column(i);
      if (!target.contains(r, c)) continue;
      if constexpr (std::is_same_v<T, float>) {
        as_vector<float2>(data + r * target.row_stride + c) = float2{block.x[i], block.x[i + 1]};
      } else {
        as_vector<uint32_t>(data + r * target.row_stride + c) = pack<T>(block.x[i], block.x[i + 1]);
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      const int r = row + Accumulator::row(i), c = column + Accumulator::column(i);
      if (target.contains(r, c)) data[target.offset(r, c)] = from_float<T>(block.x[i]);
    }
  }
}

// Transposes the 4x4 words that four neighbouring lanes hold.
FLA_DEVICE uint4 transpose_quad(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int mask) {
    const bool upper = (lane_index() & mask) != 0;
    const uint32_t received = shuffle_xor(upper ? low : high, mask);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(a, b, 1);
  exchange(c, d, 1);
  exchange(a, c, 2);
  exchange(b, d, 2);
  return {a, b, c, d};
}

// One 16-byte store to global memory. The compiler may split an assignment, to share code with a narrower
// one.
template <class T>
FLA_DEVICE void store_vector(T* global, const uint4& vector) {
#ifdef FLA_EMULATED
  as_vector<uint4>(global) = vector;
#else
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(vector.x), "r"(vector.y),
               "r"(vector.z), "r"(vector.w)
               : "memory");
#endif
}

// Two neighbouring blocks, in stores of 16 bytes. The target is vectorized and its width a multiple of 8.
template <class T>
FLA_DEVICE void store_operands(const GlobalMatrix& target, int row, int column, const OperandA<T>& left,
                               const OperandA<T>& right) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 vector = transpose_quad(left.r[half], left.r[half + 2], right.r[half], right.r[half + 2]);
    const int r = row + lane_row(half), c = column + lane_index() % 4 * 8;
    if (target.contains(r, c))
      store_vector(reinterpret_cast<T*>(target.data) + r * target.row_stride + c, vector);
  }
}

// A row of blocks.
template <class T, int kBlocks>
FLA_DEVICE void store_rows(const GlobalMatrix& target, int row, int column,
                           const Accumulator (&blocks)[kBlocks]) {
  if constexpr (sizeof(T) == 2 && kBlocks % 2 == 0) {
    if (target.vectorized && target.columns % 8 == 0) {
#pragma unroll
      for (int n = 0; n < kBlocks; n += 2) {
        store_operands(target, row, column + 16 * n, to_a<T>(blocks[n]), to_a<T>(blocks[n + 1]));
      }
      return;
    }
  }
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) store_rows<T>(target, row, column + 16 * n, blocks[n]);
}

// Multiplies each of the lane's two rows by its factor.
FLA_DEVICE void scale_rows(Accumulator& block, const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) block.x[i] *= factor[row_half(i)];
}

template <class Blocks, int kCount>
FLA_DEVICE void scale_rows(Blocks (&blocks)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) scale_rows(blocks[n], factor);
}

// A vector in shared memory, one value for each column of a block, in an accumulator's layout.
FLA_DEVICE Accumulator broadcast_columns(const float* values) {
  const float2 left = as_vector<float2>(values + Accumulator::column(0));
  const float2 right = as_vector<float2>(values + Accumulator::column(4));
  return {{left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y}};
}

}  // namespace fla_verify::gpu
