// solve_tril and its backward. Memory-bound: they read only the 16 x 16 blocks on and below the diagonal, and
// write the result once. inverse.cuh has the method.
//
// Ownership
//   Block: 64 tokens of one sequence and head.       Warp: 16 rows.
//   Rows past the sequence's end load as zero.
//
// Shared memory: 17 KB, and twice that in the backward.
//
// Rounding: products keep about 22 bits. The backward inverts A again, so the type in which A_inv was stored
// costs it nothing.
#include "gpu/triangular/solve.h"

#include "gpu/core/runtime.h"
#include "gpu/triangular/chunks.cuh"

namespace fla_verify::gpu {
namespace {

struct SolveParams {
  GlobalTensor A, cotangent, result;
  Sequences sequences;

  FLA_DEVICE TokenRange tokens() const {
    return sequences.chunk_of_warp(block_index() / A.rows, kSquareSize).tokens;
  }
  FLA_DEVICE int head() const { return block_index() % A.rows; }
};

FLA_DEVICE void load_square(Square& square, const GlobalMatrix& chunks, const ChunkSpan& span) {
  if (chunks.dtype != DType::kFp32 || !chunks.vectorized) {
    BlockRow row;
    load_lower(row, chunks, span);
    stage_lower(square, row, span);
    return;
  }
  const int row = 16 * warp_index() + lane_index() / 4, column = lane_index() % 4 * 4;
  const float* data = reinterpret_cast<const float*>(chunks.data) + (row * chunks.row_stride + column);
#pragma unroll
  for (int half = 0; half < 16; half += 8) {
#pragma unroll
    for (int b = 0; b < kSquareBlocks; ++b) {
      if (span.covers_lower(span.first + b))
        copy_async(square.at(row + half, 16 * (span.first + b) + column),
                   data + half * chunks.row_stride + 16 * b, row + half < chunks.rows ? 16 : 0);
    }
  }
  commit_copies();
  wait_copies();
  sync_warp();
}

__global__ void __launch_bounds__(kSquareThreads, 7) solve_kernel(const __grid_constant__ SolveParams p) {
  auto& square = shared_memory<Square>();
  const TokenRange tokens = p.tokens();
  if (tokens.length == 0) return;
  const ChunkSpan span(p.A.columns);
  load_square(square, p.A.tokens(tokens, p.head()), span);
  BlockRow row;
  invert_block_row<true>(row, square, span.first, SyncBlock{});
  store_chunk_rows(p.result.tokens(tokens, p.head()), row, span);
}

__global__ void __launch_bounds__(kSquareThreads, 4)
    solve_backward_kernel(const __grid_constant__ SolveParams p) {
  auto& squares = shared_memory<Square[2]>();
  const TokenRange tokens = p.tokens();
  if (tokens.length == 0) return;
  const ChunkSpan span(p.A.columns);
  BlockRow row;
  load_lower(row, p.cotangent.tokens(tokens, p.head()), span);
  load_square(squares[0], p.A.tokens(tokens, p.head()), span);
  invert_in_place<true>(squares[0], SyncBlock{}, span.first);
  pull_through_inverse(row, squares[0], squares[1], span.first, span.end, SyncBlock{});
  store_chunk_rows(p.result.tokens(tokens, p.head()), row, span);
}

// Checks A, and one tensor of its shape that is read and one that is written.
void check_tensors(const SolveArgs& args, const Input& cotangent, const char* result_name,
                   const Output& result) {
  const Checker check("solve_tril");
  check.input("A", args.A, {{"B"}, {"T"}, {"H"}, {"C"}}, kFloatTypes);
  const auto [batch, tokens, heads, chunk_size] = args.A.shape;
  const Axes axes = {{"B", batch}, {"T", tokens}, {"H", heads}, {"C", chunk_size}};
  check.optional_input("dA_inv", cotangent, axes, kFloatTypes);
  check.output(result_name, result, axes, kFloatTypes);
  check.sequences(args.cu_seqlens, batch, tokens);
  check_chunk_size(check, chunk_size);
  check.fits_device();
}

void launch_solve(void (*kernel)(SolveParams), int squares, const SolveArgs& args, const Input& cotangent,
                  const Output& result, Stream stream) {
  const SolveParams params{args.A, cotangent, result, {args.cu_seqlens, args.A.shape[0], args.A.shape[1]}};
  launch(
      kernel,
      {params.sequences.chunk_slots(kSquareSize) * params.A.rows, kSquareThreads, squares * sizeof(Square)},
      stream, params);
  zero_unowned_tokens(params.sequences, {result}, stream);
}

}  // namespace

void check(const SolveArgs& args) { check_tensors(args, {}, "A_inv", args.A_inv); }

void check(const SolveArgs& args, const SolveGradients& gradients) {
  check_tensors(args, gradients.dA_inv, "dA", gradients.dA);
}

void solve_tril(const SolveArgs& args, Stream stream) {
  check(args);
  launch_solve(solve_kernel, 1, args, {}, args.A_inv, stream);
}

void solve_tril_backward(const SolveArgs& args, const SolveGradients& gradients, Stream stream) {
  check(args, gradients);
  launch_solve(solve_backward_kernel, 2, args, gradients.dA_inv, gradients.dA, stream);
}

}  // namespace fla_verify::gpu
