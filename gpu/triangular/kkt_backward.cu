// The backward of scaled_dot_kkt. With the Gram matrix G, and W = dA * decay on the strictly lower part:
//
//   dbeta_i = sum_j W_ij G_ij          dg_t = sum_{j < t <= i} beta_i W_ij G_ij
//   dK      = (M + M^T) K,   M = the sum over the group's heads of diag(beta) W
//
// dg adds just the pairs that span t. It is no difference of running sums, so a steep gate's tiny gradient
// keeps its digits. With `invert`, the inverse is found again and dA is pulled back through it first.
//
// Ownership
//   Block: 64 tokens of one sequence and one key head; it visits the group's value heads in order.
//   Warp:  16 rows of G, M and dK.
//
// Shared memory: two squares of 17 KB. The first holds the keys, or the inverse; the second, products.
//
// Rounding: products keep about 22 bits.
#include "gpu/core/runtime.h"
#include "gpu/triangular/kkt.cuh"

namespace fla_verify::gpu {
namespace {

struct BackwardParams {
  KktParams forward;
  GlobalTensor dA, dk, dbeta, dg;
  bool invert;
};

template <class T>
struct BackwardShared {
  union {
    KeyTile<T> keys;
    Square inverse;
  };
  Square scratch;
  HeadWeights weights;
};

// `pairs` holds each pair's share of the gate gradients, in the blocks on and below each chunk's diagonal.
FLA_DEVICE void store_gate_gradients(const GlobalMatrix& dg, Square& pairs, int chunk_size) {
  const int token = thread_index(), begin = token & -chunk_size;
  sync_block();
  if (token < kSquareSize) {
    for (int j = begin + 1; j < token; ++j) pairs(token, j) += pairs(token, j - 1);
  }
  sync_block();
  if (token >= kSquareSize) return;
  float sum = 0.0F;
  for (int i = token; i < begin + chunk_size && token > begin; ++i) sum += pairs(i, token - 1);
  dg.store(token, 0, sum);
}

// Writes one value head's dbeta and dg, and adds its share to M.
template <class T>
FLA_DEVICE void add_head(BlockRow& m, BackwardShared<T>& shared, const BackwardParams& p,
                         const BlockRow& gram, const TokenRange& tokens, int head) {
  const ChunkSpan span(p.forward.A.columns);
  const int own = warp_index();
  const bool gated = p.forward.g.present();
  const HeadInputs inputs(p.forward, tokens, head);
  BlockRow row;
  load_lower(row, p.dA.tokens(tokens, head), span);
  if (own == 0) shared.weights.fill(p.forward, inputs);
  sync_block();
  if (p.invert) {
#pragma unroll
    for (int b = 0; b < kSquareBlocks; ++b) {
      if (!span.covers_lower(b)) continue;
      Accumulator block = gram[b];
      if (gated) shared.weights.decay(block, own, b);
      shared.weights.weigh(block, own, b);
      store_block(shared.inverse, 16 * own, 16 * b, block);
    }
    sync_warp();
    invert_in_place<true>(shared.inverse, SyncBlock{}, span.first);
    pull_through_inverse(row, shared.inverse, shared.scratch, span.first, span.end, SyncBlock{});
    sync_block();
  }

  float dbeta[2] = {};
#pragma unroll
  for (int b = 0; b < kSquareBlocks; ++b) {
    if (!span.covers_lower(b)) continue;
    if (gated) shared.weights.decay(row[b], own, b);
    if (b == own) keep_strictly_lower(row[b]);
    Accumulator pairs;
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      const float weighted = shared.weights.beta[16 * own + Accumulator::row(i)] * row[b].x[i];
      dbeta[row_half(i)] += row[b].x[i] * gram[b].x[i];
      pairs.x[i] = weighted * gram[b].x[i];
      m[b].x[i] += weighted;
    }
    if (gated) store_block(shared.scratch, 16 * own, 16 * b, pairs);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = warp_sum<4>(dbeta[half]);
    if (lane_index() % 4 == 0) p.dbeta.tokens(tokens, head).store(16 * own + lane_row(half), 0, sum);
  }
  if (gated) store_gate_gradients(p.dg.tokens(tokens, head), shared.scratch, p.forward.A.columns);
  sync_block();
}

// m <- the warp's rows of M + M^T
FLA_DEVICE void symmetrize(BlockRow& m, Square& scratch, const ChunkSpan& span) {
  stage_lower(scratch, m, span);
  sync_block();
#pragma unroll
  for (int b = 0; b < kSquareBlocks; ++b) {
    if (b < warp_index() || b >= span.end) continue;
    const Accumulator mirrored = load_block_transposed(scratch, 16 * b, 16 * warp_index());
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) m[b].x[i] += mirrored.x[i];
  }
}

template <class T>
FLA_DEVICE void store_key_gradients(const GlobalMatrix& dk, const BlockRow& m, KeyTile<T>& tile,
                                    const GlobalMatrix& keys, const ChunkSpan& span) {
  using Operand = Tf32Operand<true>;
  const Operand weights[kSquareBlocks] = {Operand(m[0]), Operand(m[1]), Operand(m[2]), Operand(m[3])};
  for (int channel = 0; channel < keys.columns; channel += KeyTile<T>::kColumns) {
    load_tile<kSquareThreads>(tile, keys.from(0, channel));
    commit_copies();
    wait_copies();
    sync_block();
#pragma unroll 1
    for (int c = 0; c < min(keys.columns - channel, int{KeyTile<T>::kColumns}); c += 16) {
      Accumulator sum{};
#pragma unroll
      for (int b = 0; b < kSquareBlocks; ++b) {
        if (span.covers(b)) mma(sum, weights[b], Operand(load_block_transposed(tile, 16 * b, c)));
      }
      store_rows<T>(dk, 16 * warp_index(), channel + c, sum);
    }
    sync_block();
  }
}

template <class T>
__global__ void __launch_bounds__(kSquareThreads, 3)
    kkt_backward_kernel(const __grid_constant__ BackwardParams p) {
  auto& shared = shared_memory<BackwardShared<T>>();
  const KktParams& in = p.forward;
  const int key_head = block_index() % in.k.rows;
  const TokenRange tokens = in.sequences.chunk_of_warp(block_index() / in.k.rows, kSquareSize).tokens;
  if (tokens.length == 0) return;
  const ChunkSpan span(in.A.columns);
  const GlobalMatrix keys = in.k.tokens(tokens, key_head);

  BlockRow gram[1], m = {};
  find_gram(gram, shared.keys, keys, span.first);
  for (int member = 0; member < in.group; ++member)
    add_head(m, shared, p, gram[0], tokens, key_head * in.group + member);
  symmetrize(m, shared.scratch, span);
  store_key_gradients<T>(p.dk.tokens(tokens, key_head), m, shared.keys, keys, span);
}

}  // namespace

void check(const KktArgs& args, const KktGradients& gradients) {
  check(args);
  const Checker check("scaled_dot_kkt");
  const Axis batch{"B", args.k.shape[0]}, tokens{"T", args.k.shape[1]}, heads{"HV", args.beta.shape[2]};
  check.optional_input(args.invert ? "dA_inv" : "dA", gradients.dA,
                       {batch, tokens, heads, {"C", args.A.shape[3]}}, kFloatTypes);
  check.output("dk", gradients.dk, {batch, tokens, {"H", args.k.shape[2]}, {"K", args.k.shape[3]}},
               {args.k.dtype});
  check.output("dbeta", gradients.dbeta, {batch, tokens, heads}, kFloatTypes);
  if (args.g) check.output("dg", gradients.dg, {batch, tokens, heads}, kFloatTypes);
}

void scaled_dot_kkt_backward(const KktArgs& args, const KktGradients& gradients, Stream stream) {
  check(args, gradients);
  const Output dg = args.g ? gradients.dg : Output{};
  const BackwardParams params{KktParams(args), gradients.dA, gradients.dk, gradients.dbeta, dg, args.invert};
  const Sequences& sequences = params.forward.sequences;
  with_type(args.k.dtype, [&]<class T>(T) {
    launch(kkt_backward_kernel<T>,
           {sequences.chunk_slots(kSquareSize) * params.forward.k.rows, kSquareThreads,
            sizeof(BackwardShared<T>)},
           stream, params);
  });
  zero_unowned_tokens(sequences, {gradients.dk, gradients.dbeta, dg}, stream);
}

}  // namespace fla_verify::gpu
