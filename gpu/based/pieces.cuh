// Operands as sums of bf16 pieces: fp32's range, with 8, 16 or 24 bits.
//
// bf16 inputs take one piece, fp16 two and fp32 three, so an input is always held exactly, and no
// intermediate meets fp16's narrow range. A product of P pieces costs P (P + 1) / 2 tensor-core products.
// The fused kernels give fp16 inputs one fp16 piece instead, which feature_scaling.cuh keeps in range.
#pragma once

#include "gpu/device/rows.cuh"
#include "gpu/device/warpgroup.cuh"

namespace fla_verify::gpu::based_attention {

template <class T>
inline constexpr int kPiecesOf = std::is_same_v<T, Bf16>   ? 1
                                 : std::is_same_v<T, Fp16> ? 2
                                                           : 3;

template <int kPieces, class Piece = Bf16>
struct Pieces {
  OperandA<Piece> piece[kPieces];
};

template <int kPieces, class Piece>
FLA_DEVICE void pin(Pieces<kPieces, Piece>& a) {
  gpu::pin(a.piece);
}

template <int kPieces, class Piece = Bf16>
FLA_DEVICE Pieces<kPieces, Piece> split(Accumulator block) {
  Pieces<kPieces, Piece> a;
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
    a.piece[p] = to_a<Piece>(block);
    const Accumulator taken = to_accumulator(a.piece[p]);
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) block.x[i] -= taken.x[i];
  }
  return a;
}

template <int kPieces, class Piece>
FLA_DEVICE Accumulator join(const Pieces<kPieces, Piece>& a) {
  Accumulator block = to_accumulator(a.piece[0]);
#pragma unroll
  for (int p = 1; p < kPieces; ++p) {
    const Accumulator part = to_accumulator(a.piece[p]);
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) block.x[i] += part.x[i];
  }
  return block;
}

template <int kPieces, class Piece>
FLA_DEVICE Pieces<kPieces, Piece> multiply_elements(const Pieces<kPieces, Piece>& a,
                                                    const Pieces<kPieces, Piece>& b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if constexpr (kPieces == 1) {
    Pieces<1, Piece> product;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t left = a.piece[0].r[i], right = b.piece[0].r[i];
      if constexpr (std::is_same_v<Piece, Bf16>) {
        asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product.piece[0].r[i]) : "r"(left), "r"(right));
      } else {
        asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product.piece[0].r[i]) : "r"(left), "r"(right));
      }
    }
    return product;
  }
#endif
  Accumulator product = join(a);
  const Accumulator factor = join(b);
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) product.x[i] *= factor.x[i];
  return split<kPieces, Piece>(product);
}

// A row of blocks. Where it lies inside the matrix's width, a lane needs only two addresses.
template <class T, int kBlocks>
FLA_DEVICE void load_operands(OperandA<T> (&a)[kBlocks], const GlobalMatrix& source, int row, int column) {
  if (!source.vectorized || source.columns < column + 16 * kBlocks) {
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) a[n] = load_operand<T>(source, row, column + 16 * n);
    return;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int r = row + lane_row(half);
    const T* data =
        reinterpret_cast<const T*>(source.data) + (r * source.row_stride + column + Accumulator::column(0));
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i)
      a[i / 2].r[half + i % 2 * 2] = r < source.rows ? as_vector<uint32_t>(data + 8 * i) : 0;
  }
}

// A row of blocks, from (row, column) on.
template <class T, int kBlocks>
FLA_DEVICE void load_pieces(Pieces<kPiecesOf<T>> (&a)[kBlocks], const GlobalMatrix& source, int row,
                            int column) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) a[n] = split<3>(load_rows<T>(source, row, column + 16 * n));
  } else {
    OperandA<T> stored[kBlocks];
    load_operands(stored, source, row, column);
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      if constexpr (std::is_same_v<T, Bf16>) {
        a[n] = {{stored[n]}};
      } else {
        a[n] = split<2>(to_accumulator(stored[n]));
      }
    }
  }
}

// Writes a block to (row, column) of the tiles, one for each piece; with kTranspose, its transpose.
template <bool kTranspose, int kPieces, class Piece, int kRows>
FLA_DEVICE void store_pieces(SwizzledTile<Piece, kRows> (&tiles)[kPieces], int row, int column,
                             const Pieces<kPieces, Piece>& a) {
  const int lane = lane_index();
  const int r = row + (kTranspose ? lane % 8 + lane / 16 * 8 : lane % 16);
  const int c = column + (kTranspose ? lane & 8 : lane / 16 * 8);
#pragma unroll
  for (int p = 0; p < kPieces; ++p) store_matrices<kTranspose>(tiles[p].at(r, c), a.piece[p].r);
}

// As load_swizzled, by one warpgroup, for a source of any type T. The rows come in multiples of 64.
template <class T, int kRows>
FLA_DEVICE void load_tiles(SwizzledTile<Bf16, kRows> (&tiles)[kPiecesOf<T>], const GlobalMatrix& source,
                           int first_row, int rows) {
  if constexpr (std::is_same_v<T, Bf16>) {
    load_swizzled<kWarpgroupSize>(tiles[0], source, thread_index() % kWarpgroupSize, first_row, rows);
  } else {
#pragma unroll 1
    for (int row = first_row + warp_index() % 4 * 16; row < first_row + rows; row += 64) {
      Pieces<kPiecesOf<T>> blocks[kTileBlocks];
      load_pieces<T>(blocks, source, row, 0);
#pragma unroll
      for (int n = 0; n < kTileBlocks; ++n) store_pieces<false>(tiles, row, 16 * n, blocks[n]);
    }
  }
}

// Calls multiply(i, j) for the pairs of pieces that matter, the smallest first.
template <int kPieces, class Multiply>
FLA_DEVICE void for_each_pair(Multiply multiply) {
#pragma unroll
  for (int order = kPieces - 1; order >= 0; --order) {
#pragma unroll
    for (int i = 0; i <= order; ++i) multiply(i, order - i);
  }
}

struct Nothing {
  FLA_DEVICE void operator()() const {}
};

// c = a B or, with kAdd, c += a B, where B's corner is (row, column) of the tiles. Returns with the result.
// `meanwhile` runs while the tensor cores work, and must leave a and c alone.
template <Over kOver, bool kAdd, int kBlocks, int kPieces, class Piece, int kSteps, int kRows,
          class Meanwhile = Nothing>
FLA_DEVICE void multiply(Accumulator (&c)[kBlocks], Pieces<kPieces, Piece> (&a)[kSteps],
                         const SwizzledTile<Piece, kRows> (&b)[kPieces], int row, int column,
                         Meanwhile meanwhile = {}) {
  if constexpr (kAdd) gpu::pin(c);
  begin_products(a);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    bool add = kAdd || step > 0;
    for_each_pair<kPieces>([&](int i, int j) {
      warpgroup_mma<kOver>(c, a[step].piece[i], b[j], row + (kOver == Over::kRows ? 16 * step : 0),
                           column + (kOver == Over::kRows ? 0 : 16 * step), add);
      add = true;
    });
  }
  commit_products();
  meanwhile();
  wait_products(c);
}

// Tensor cores truncate their sums. That bias would show at fp32 accuracy, so with three pieces each step of
// 16 starts from zero and is added by an ordinary, rounded addition. Each warp goes block by block, since the
// registers do not hold a warpgroup's product beside its sum.
template <Over kOver, bool kAdd, int kBlocks, int kSteps, int kRows, class Meanwhile = Nothing>
FLA_DEVICE void multiply(Accumulator (&c)[kBlocks], Pieces<3> (&a)[kSteps],
                         const SwizzledTile<Bf16, kRows> (&b)[3], int row, int column,
                         Meanwhile meanwhile = {}) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      OperandB<Bf16> block[3];
#pragma unroll
      for (int p = 0; p < 3; ++p) {
        block[p] = kOver == Over::kRows ? load_tile_block<kOver>(b[p], row + 16 * step, column + 16 * n)
                                        : load_tile_block<kOver>(b[p], row + 16 * n, column + 16 * step);
      }
      Accumulator part = {};
      for_each_pair<3>([&](int i, int j) { mma(part, a[step].piece[i], block[j]); });
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i)
        c[n].x[i] = kAdd || step > 0 ? c[n].x[i] + part.x[i] : part.x[i];
    }
  }
  meanwhile();
}

}  // namespace fla_verify::gpu::based_attention
