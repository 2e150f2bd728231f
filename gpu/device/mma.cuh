// Matrix products in 16x16 blocks, one warp each:  mma(C, A, B)  does  C[m, n] += sum_k A[m, k] B[n, k].
//
// Both operands are thus indexed [outer, contracted]. The plain loads take a block stored that way; the
// transposed ones take a block stored [contracted, outer]. (row, column) is always the block's corner in the
// tile as it is stored.
#pragma once

#include "gpu/device/tile.cuh"

namespace fla_verify::gpu {

// A 16x16 fp32 block. Lane 4g + t holds pairs at (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8).
struct Accumulator {
  static constexpr int kSize = 8;
  float x[kSize];

  static FLA_DEVICE int row(int i) { return lane_index() / 4 + (i & 2) * 4; }
  static FLA_DEVICE int column(int i) { return lane_index() % 4 * 2 + (i & 1) + (i & 4) * 2; }
};

// The same pairs as an accumulator's, in the same order.
template <class T>
struct OperandA {
  uint32_t r[4];
};

// The same pairs with the middle two exchanged, as the instruction wants them.
template <class T>
struct OperandB {
  uint32_t r[4];
};

template <class T>
FLA_DEVICE void mma(Accumulator& c, const OperandA<T>& a, const OperandB<T>& b) {
  mma_16x8x16<T>(c.x, a.r, b.r[0], b.r[1]);
  mma_16x8x16<T>(c.x + 4, a.r, b.r[2], b.r[3]);
}

// This lane's row address for a 16x16 block whose four quarters are taken down first, or across first.
template <class TileType>
FLA_DEVICE auto* quarters_down(TileType& tile, int row, int column) {
  return tile.at(row, column) + (lane_index() % 16 * TileType::kPitch + lane_index() / 16 * 8);
}

template <class TileType>
FLA_DEVICE auto* quarters_across(TileType& tile, int row, int column) {
  const int lane = lane_index();
  return tile.at(row, column) + ((lane % 8 + lane / 16 * 8) * TileType::kPitch + (lane & 8));
}

template <class TileType>
FLA_DEVICE auto load_a(const TileType& tile, int row, int column) {
  OperandA<typename TileType::Element> a;
  load_matrices(a.r, quarters_down(tile, row, column));
  return a;
}

template <class TileType>
FLA_DEVICE auto load_a_transposed(const TileType& tile, int row, int column) {
  OperandA<typename TileType::Element> a;
  load_matrices<true>(a.r, quarters_across(tile, row, column));
  return a;
}

template <class TileType>
FLA_DEVICE auto load_b(const TileType& tile, int row, int column) {
  OperandB<typename TileType::Element> b;
  load_matrices(b.r, quarters_across(tile, row, column));
  return b;
}

// An accumulator rounded to T, as an operand whose contracted index is the accumulator's column.
template <class T>
FLA_DEVICE OperandA<T> to_a(const Accumulator& c) {
  return {
      {pack<T>(c.x[0], c.x[1]), pack<T>(c.x[2], c.x[3]), pack<T>(c.x[4], c.x[5]), pack<T>(c.x[6], c.x[7])}};
}

template <class T>
FLA_DEVICE OperandB<T> to_b(const OperandA<T>& a) {
  return {{a.r[0], a.r[2], a.r[1], a.r[3]}};
}

template <class T>
FLA_DEVICE OperandA<T> transposed(const OperandA<T>& a) {
  return {{transpose_matrix(a.r[0]), transpose_matrix(a.r[2]), transpose_matrix(a.r[1]),
           transpose_matrix(a.r[3])}};
}

template <class T>
FLA_DEVICE Accumulator to_accumulator(const OperandA<T>& a) {
  const float2 p = unpack<T>(a.r[0]), q = unpack<T>(a.r[1]), r = unpack<T>(a.r[2]), s = unpack<T>(a.r[3]);
  return {{p.x, p.y, q.x, q.y, r.x, r.y, s.x, s.y}};
}

// An accumulator to or from a tile of any float type.
template <class TileType>
FLA_DEVICE void store_block(TileType& tile, int row, int column, const Accumulator& c) {
  using T = typename TileType::Element;
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; i += 2) {
      as_vector<float2>(tile.at(row + Accumulator::row(i), column + Accumulator::column(i))) = {c.x[i],
                                                                                                c.x[i + 1]};
    }
  } else {
    store_matrices(quarters_down(tile, row, column), to_a<T>(c).r);
  }
}

template <class TileType>
FLA_DEVICE Accumulator load_block(const TileType& tile, int row, int column) {
  if constexpr (std::is_same_v<typename TileType::Element, float>) {
    Accumulator c;
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; i += 2) {
      const float2 pair =
          as_vector<float2>(tile.at(row + Accumulator::row(i), column + Accumulator::column(i)));
      c.x[i] = pair.x;
      c.x[i + 1] = pair.y;
    }
    return c;
  } else {
    return to_accumulator(load_a(tile, row, column));
  }
}

// An operand to a 16-bit tile, as it is or transposed.
template <class TileType>
FLA_DEVICE void store_block(TileType& tile, int row, int column,
                            const OperandA<typename TileType::Element>& a) {
  store_matrices(quarters_down(tile, row, column), a.r);
}

}  // namespace fla_verify::gpu
