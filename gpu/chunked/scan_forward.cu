// The forward scan's step, for one warp's rows of the memory. Everything is transposed, as [y, token]:
//
//   U = T beta (Y - X+ M^T)        along x = scale (Z M^T + W U)        M <- M exp(G_last) + U^T X~
#include "gpu/chunked/scan.cuh"

namespace fla_verify::gpu::chunked {
namespace {

// Block i of A[y, j] L[i, j].
template <class T>
FLA_DEVICE void add_times_row(Accumulator& sum, const OperandA<T> (&a)[kSide], const Triangle& lower, int i) {
#pragma unroll
  for (int j = 0; j <= i; ++j) mma(sum, a[j], lower.at(i, j).b<T>());
}

template <class Stage>
FLA_DEVICE Accumulator load_contents(const Stage& stage, int i) {
  return to_accumulator(load_a_transposed(stage.rows[warp_index()], 16 * i, 0));
}

// Finds U.
template <class Stage, int kBlocks>
FLA_DEVICE void correct(Accumulator (&u)[kSide], const Accumulator (&memory)[kBlocks], const Stage& stage) {
  using T = typename Stage::Element;
  Accumulator recalled[kSide] = {};
#pragma unroll
  for (int c = 0; c < kBlocks; ++c) add_recall(recalled, to_a<T>(memory[c]), stage.read(c / kSide), c);
  OperandA<T> errors[kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    Accumulator error = load_contents(stage, i);
    add_product(error, stage.weighted(recalled[i], Span::kFromStart, i), by_row(-1.0F, -1.0F));
    errors[i] = to_a<T>(error * broadcast_columns(stage.solver.beta + 16 * i));
    u[i] = {};
    add_times_row(u[i], errors, stage.solver.inverse, i);
  }
}

// The reading leaves through the warp's tile of Y, which is spent.
template <class T, class Stage, int kBlocks>
FLA_DEVICE void read(const GlobalMatrix& target, float scale, const OperandA<T> (&u)[kSide],
                     const Accumulator (&memory)[kBlocks], Stage& stage) {
  Accumulator sums[kSide] = {};
#pragma unroll
  for (int c = 0; c < kBlocks; ++c) add_recall(sums, to_a<T>(memory[c]), stage.probes(c / kSide), c);
  auto& tile = stage.rows[warp_index()];
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    Accumulator sum = stage.weighted(sums[i], Span::kFromStart, i);
    add_times_row(sum, u, stage.weights, i);
    store_block_transposed(tile, 16 * i, 0, to_a<T>(sum * scale));
  }
  sync_warp();
  store_tile<kWarpSize>(target, tile, lane_index());
}

struct ForwardStep {
  static constexpr bool kReverse = false;

  template <class Stage, int kBlocks>
  static FLA_DEVICE void run(Accumulator (&memory)[kBlocks], Stage& stage, const Problem& p,
                             const ScanPlace& place) {
    using T = typename Stage::Element;
    Accumulator u[kSide];
    if (p.corrects) {
      correct(u, memory, stage);
    } else {
#pragma unroll
      for (int i = 0; i < kSide; ++i) u[i] = load_contents(stage, i);
    }
    OperandA<T> rounded[kSide], written[kSide];
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      rounded[i] = to_a<T>(u[i]);
      written[i] = stage.left(u[i], Span::kToEnd, i);
      place.trace.put_tokens(i, rounded[i]);
    }
    if (p.x_weights != nullptr) {
      read(p.along_x.tokens(place.tokens, place.head).from(0, place.first_row),
           place.padding ? 0.0F : p.scale, rounded, memory, stage);
    }
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) {
      place.trace.put_memory(c, to_a<T>(memory[c]));
      memory[c] = memory[c] * stage.decay(c);
      add_outer(memory[c], written, stage, stage.write(c / kSide), Span::kToEnd, c);
    }
  }
};

}  // namespace

void scan_forward(const Problem& problem, Stream stream) { scan<ForwardStep>(problem, stream); }

}  // namespace fla_verify::gpu::chunked
