// Products of fp32 blocks on the tensor cores, with operands in the accumulator layout of mma.cuh.
//
// An operand is rounded to tf32. With kExact the remainder is kept too, and three products give about 22
// bits.
#pragma once

#include "gpu/device/mma.cuh"

namespace fla_verify::gpu {

template <bool kExact>
struct Tf32Operand {
  Accumulator high, low;

  FLA_DEVICE explicit Tf32Operand(const Accumulator& block) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      high.x[i] = round_tf32(block.x[i]);
      low.x[i] = block.x[i] - high.x[i];
    }
  }
};

// The instruction's contracted index runs over the columns in another order, the same for both operands.
FLA_DEVICE void mma_tf32(Accumulator& c, const Accumulator& a, const Accumulator& b) {
#pragma unroll
  for (int k = 0; k < Accumulator::kSize; k += 4) {
    const float left[4] = {a.x[k], a.x[k + 2], a.x[k + 1], a.x[k + 3]};
    mma_16x8x8_tf32(c.x, left, b.x[k], b.x[k + 1]);
    mma_16x8x8_tf32(c.x + 4, left, b.x[k + 2], b.x[k + 3]);
  }
}

// c[m, n] += sum_k a[m, k] b[n, k]. Tensor cores truncate their sums, so an exact product starts from zero,
// takes the small terms first, and is added with rounding.
template <bool kExact>
FLA_DEVICE void mma(Accumulator& c, const Tf32Operand<kExact>& a, const Tf32Operand<kExact>& b) {
  if constexpr (kExact) {
    Accumulator product{};
    mma_tf32(product, a.low, b.high);
    mma_tf32(product, a.high, b.low);
    mma_tf32(product, a.high, b.high);
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) c.x[i] += product.x[i];
  } else {
    mma_tf32(c, a.high, b.high);
  }
}

// The transpose of the block at (row, column) of a tile of any float type.
template <class TileType>
FLA_DEVICE Accumulator load_block_transposed(const TileType& tile, int row, int column) {
  if constexpr (std::is_same_v<typename TileType::Element, float>) {
    Accumulator block;
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i)
      block.x[i] = tile(row + Accumulator::column(i), column + Accumulator::row(i));
    return block;
  } else {
    return to_accumulator(load_a_transposed(tile, row, column));
  }
}

}  // namespace fla_verify::gpu
