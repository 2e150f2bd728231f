// A = strict_lower(diag(beta) K K^T * decay) for each chunk, or (I + A)^-1. Memory-bound: it reads k once and
// writes A once. This kernel takes every call; kkt_direct.cu takes the usual ones without the inverse.
//
// Ownership
//   Block: one warp, with 64 tokens of one sequence (1, 2 or 4 chunks) and one value head. A group's blocks
//          are neighbours, so its keys come from memory once. The ten blocks of the Gram matrix on and below
//          the diagonal take 80 registers; four warps would share them unevenly.
//
// Shared memory: 18 kB, for twelve blocks on a multiprocessor. The result reuses the keys' tile, and leaves
// it in whole 256-byte rows.
//
// Rounding: none but the result's own. 16-bit keys multiply exactly on the tensor cores, with fp32 sums; fp32
// keys use fp32 multiply-adds. The inverse (inverse.cuh) keeps about 22 bits, and A never leaves the block.
#include "gpu/triangular/kkt.h"

#include "gpu/core/runtime.h"
#include "gpu/triangular/kkt.cuh"

namespace fla_verify::gpu {
namespace {

constexpr int kMaxKeySize = 256;

template <class T>
struct KktShared {
  union {
    KeyTile<T> keys;
    Square square;
  };
  HeadWeights weights;
};

// Calls visit(block, row, column) for those on and below the diagonal.
template <class Visit>
FLA_DEVICE void for_each_lower(BlockRow (&rows)[kSquareBlocks], Visit visit) {
#pragma unroll
  for (int row = 0; row < kSquareBlocks; ++row) {
#pragma unroll
    for (int column = 0; column <= row; ++column) visit(rows[row][column], row, column);
  }
}

// Moves each chunk from the square's diagonal to its left edge, as the target has it.
FLA_DEVICE void store_chunks(const GlobalMatrix& target, const BlockRow (&rows)[kSquareBlocks],
                             Square& square) {
#pragma unroll
  for (int i = 0; i < kSquareBlocks * kSquareBlocks; ++i) {
    const int row = i / kSquareBlocks, column = i % kSquareBlocks;
    if (16 * (row ^ column) < target.columns)
      store_block(square, 16 * row, 16 * column & (target.columns - 1), rows[row][column]);
  }
  sync_warp();
  store_tile<kWarpSize>(target, square);
}

template <class T, bool kInvert>
__global__ void __launch_bounds__(kWarpSize, 12) kkt_kernel(const __grid_constant__ KktParams p) {
  auto& shared = shared_memory<KktShared<T>>();
  const int head = block_index() % p.A.rows;
  const TokenRange tokens = p.sequences.chunk_of_warp(block_index() / p.A.rows, kSquareSize).tokens;
  if (tokens.length == 0) return;

  const HeadInputs inputs(p, tokens, head);
  BlockRow rows[kSquareBlocks];
  find_gram(rows, shared.keys, p.k.tokens(tokens, head / p.group));
  shared.weights.fill(p, inputs);
  sync_warp();
  if (p.g.present())
    for_each_lower(
        rows, [&](Accumulator& block, int row, int column) { shared.weights.decay(block, row, column); });
  for_each_lower(rows, [&](Accumulator& block, int row, int column) {
    shared.weights.weigh(block, row, column);
    if constexpr (kInvert) store_block(shared.square, 16 * row, 16 * column, block);
  });

  if constexpr (kInvert) {
    sync_warp();
    invert_alone<true>(rows, shared.square);
    sync_warp();
  }
  store_chunks(p.A.tokens(tokens, head), rows, shared.square);
}

}  // namespace

void check(const KktArgs& args) {
  const Checker check("scaled_dot_kkt");
  check.input("k", args.k, {{"B"}, {"T"}, {"H"}, {"K"}}, kFloatTypes);
  const Axis batch{"B", args.k.shape[0]}, tokens{"T", args.k.shape[1]};
  check.input("beta", args.beta, {batch, tokens, {"HV"}}, kFloatTypes);
  const Axis heads{"HV", args.beta.shape[2]};
  check.head_groups(heads, {"H", args.k.shape[2]});
  check.optional_input("g", args.g, {batch, tokens, heads}, kFloatTypes);
  check.output("A", args.A, {batch, tokens, heads, {"C"}}, kFloatTypes);
  check.sequences(args.cu_seqlens, batch.size, tokens.size);
  check.head_size({"K", args.k.shape[3]}, kMaxKeySize);
  check_chunk_size(check, args.A.shape[3]);
  check.fits_device();
}

void scaled_dot_kkt(const KktArgs& args, Stream stream) {
  check(args);
  const KktParams params(args);
  if (!args.invert && suits_direct_kkt(params)) {
    launch_direct_kkt(params, stream);
  } else {
    with_type(args.k.dtype, [&]<class T>(T) {
      launch(args.invert ? kkt_kernel<T, true> : kkt_kernel<T, false>,
             {params.sequences.chunk_slots(kSquareSize) * params.A.rows, kWarpSize, sizeof(KktShared<T>)},
             stream, params);
    });
  }
  zero_unowned_tokens(params.sequences, {args.A}, stream);
}

}  // namespace fla_verify::gpu
