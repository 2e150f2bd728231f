// A = strict_lower(diag(beta) K K^T * decay) for each chunk, or (I + A)^-1. Memory-bound: it reads k once and
// writes A once.
//
// Ownership
//   Block: 64 tokens of one sequence (1, 2 or 4 chunks) and one value head. A group's blocks are
//          neighbours, so its keys come from memory once.
//   Warp:  16 rows of the Gram matrix, from its chunk's first column to the diagonal, in 32 registers.
//
// Shared memory: 19 kB, so that many blocks are in flight. The result reuses the keys' tile, and leaves it in
// whole 256-byte rows.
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
    Tile<float, kSquareSize, kSquareSize, 8> result;
  };
  GateSums gates;
};

template <class T, bool kInvert>
__global__ void __launch_bounds__(kSquareThreads, kInvert ? 6 : 7)
    kkt_kernel(const __grid_constant__ KktParams p) {
  auto& shared = shared_memory<KktShared<T>>();
  const int head = block_index() % p.A.rows, warp = warp_index();
  const TokenRange tokens = p.sequences.chunk_of_warp(block_index() / p.A.rows, kSquareSize).tokens;
  if (tokens.length == 0) return;
  const ChunkSpan span(p.A.columns);

  BlockRow row;
  HeadScalars scalars{};
  find_gram(row, shared.keys, p.k.tokens(tokens, head / p.group), span.first,
            [&] { scalars = load_scalars(p, tokens, head); });
  const GateSums* gates = sum_gates(shared.gates, p, scalars);
#pragma unroll
  for (int b = 0; b < kSquareBlocks; ++b) {
    if (span.covers_lower(b)) weigh(row[b], b, scalars, gates);
  }

  if constexpr (kInvert) {
    stage_lower(shared.square, row, span);
    invert_block_row<true>(row, shared.square, span.first, SyncBlock{});
    store_chunk_rows(p.A.tokens(tokens, head), row, span);
  } else {
#pragma unroll
    for (int b = 0; b < kSquareBlocks; ++b) {
      if (span.covers(b)) store_block(shared.result, 16 * warp, 16 * (b - span.first), row[b]);
    }
    sync_warp();
    store_tile<kWarpSize>(p.A.tokens(tokens, head).from(16 * warp), tile_rows<16>(shared.result, 16 * warp),
                          lane_index());
  }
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
}

void scaled_dot_kkt(const KktArgs& args, Stream stream) {
  check(args);
  const KktParams params(args);
  with_type(args.k.dtype, [&]<class T>(T) {
    launch(args.invert ? kkt_kernel<T, true> : kkt_kernel<T, false>,
           {params.sequences.chunk_slots(kSquareSize) * params.A.rows, kSquareThreads, sizeof(KktShared<T>)},
           stream, params);
  });
  zero_unowned_tokens(params.sequences, {args.A}, stream);
}

}  // namespace fla_verify::gpu
