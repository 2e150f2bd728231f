// The reverse scan's step, for one warp's rows of the memory's cotangent. Everything is transposed, as [y,
// token]:
//
//   D = T^T (scale W^T B + X~ dM^T)        dM <- dM exp(G_last) + scale B^T Z - (beta D)^T X+
#include "gpu/chunked/scan.cuh"

namespace fla_verify::gpu::chunked {
namespace {

// Block j of A[y, i] L[i, j].
template <class T>
FLA_DEVICE Accumulator times_column(const OperandA<T> (&a)[kSide], const Triangle& lower, int j) {
  Accumulator sum{};
#pragma unroll
  for (int i = kSide - 1; i >= j; --i) mma(sum, a[i], lower.at(i, j).b_transposed<T>());
  return sum;
}

struct ReverseStep {
  static constexpr bool kReverse = true;

  template <class Stage, int kBlocks>
  static FLA_DEVICE void run(Accumulator (&memory)[kBlocks], Stage& stage, const Problem& p,
                             const ScanPlace& place) {
    using T = typename Stage::Element;
    Accumulator sums[kSide] = {};
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) {
      const OperandA<T> rounded = to_a<T>(memory[c]);
      place.trace.put_memory(c, rounded);
      add_recall(sums, rounded, stage.write(c / kSide), c);
    }

    OperandA<T> b[kSide], d_u[kSide];
#pragma unroll
    for (int j = kSide - 1; j >= 0; --j) {
      b[j] = load_a_transposed(stage.rows[warp_index()], 16 * j, 0);
      Accumulator sum = stage.weighted(sums[j], Span::kToEnd, j);
      add_product(sum, times_column(b, stage.weights, j), by_row(p.scale, p.scale));
      d_u[j] = to_a<T>(sum);
    }
#pragma unroll
    for (int i = 0; i < kSide; ++i) b[i] = stage.left(to_accumulator(b[i]), Span::kFromStart, i);
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) {
      Accumulator sum{};
      add_outer(sum, b, stage, stage.probes(c / kSide), Span::kFromStart, c);
      memory[c] = memory[c] * stage.decay(c);
      add_product(memory[c], sum, by_row(p.scale, p.scale));
    }

    if (!p.corrects) {
#pragma unroll
      for (int j = 0; j < kSide; ++j) place.trace.put_tokens(j, d_u[j]);
      return;
    }
    OperandA<T> erased[kSide];
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      const Accumulator d = times_column(d_u, stage.solver.inverse, j);
      place.trace.put_tokens(j, to_a<T>(d));
      erased[j] = stage.left(d * -1.0F * broadcast_columns(stage.solver.beta + 16 * j), Span::kFromStart, j);
    }
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) {
      add_outer(memory[c], erased, stage, stage.read(c / kSide), Span::kFromStart, c);
    }
  }
};

}  // namespace

void scan_reverse(const Problem& problem, Stream stream) { scan<ReverseStep>(problem, stream); }

}  // namespace fla_verify::gpu::chunked
