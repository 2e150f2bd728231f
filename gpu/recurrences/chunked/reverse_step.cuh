// The reverse scan's step, for one consumer's rows of the memory's cotangent. Everything is transposed, as
// [y, token]:
//
//   D = T^T (scale W^T B + X~ dM^T)        dM <- dM exp(G_last) + scale B^T Z - (beta D)^T X+
#pragma once

#include "gpu/recurrences/chunked/scan.cuh"

namespace fla_verify::gpu::chunked {

template <bool kCorrects>
struct ReverseCase {
  template <class Stage, class T>
  static FLA_DEVICE void run(Memory<Stage>& memory, const Stage& stage, const TokenTile<T>& rows,
                             const auto& trace, const StepFactors& factors) {
    const float scale = factors.scale, probed_factor = scale * factors.weight_scale_factor;
    Fragment d, probed;
    TraceScaling scale_factors;
    scale_factors.memory = memory.recall(trace, [&](const OperandFragment<T>& m, int tile) {
      start_product<Stage::kOverChannels>(d, m, stage.write(tile), tile > 0);
    });
    OperandFragment<T> b, rounded, left;
#pragma unroll
    for (int i = 0; i < kSide; ++i) b[i] = get_block<true>(rows, i, warp_in_group());
    begin_products(b);
    start_triangle_product<Over::kRows>(probed, b, stage.weights, false);
    commit_products();
    wait_products(d, probed);
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      d[i] = stage.weighted(d[i] * scale_factors.memory, TokenFactors::kWrite, i);
      add_product(d[i], probed[i], by_row(probed_factor, probed_factor));
    }
    scale_factors.tokens = round_scaled(rounded, d);
    // D's products run beside those of B^T Z, if there are registers for both.
    constexpr bool kWide = Memory<Stage>::kWide;
    const auto start_solving = [&] {
      begin_products(rounded);
      start_triangle_product<Over::kRows>(d, rounded, stage.solver.inverse, false);
      commit_products();
    };
    if constexpr (kCorrects && !kWide) start_solving();

    memory.decay(stage);
    Fragment weighted;
#pragma unroll
    for (int i = 0; i < kSide; ++i)
      weighted[i] = to_accumulator(b[i]) * stage.weighted(by_row(scale, scale), TokenFactors::kProbe, i);
    memory.add_small_outer(weighted, left, [&](int tile) -> auto& { return stage.probes(tile); });

    if constexpr (kCorrects) {
      if constexpr (kWide) {
        wait_products(memory.tiles, left);
        start_solving();
      }
      wait_products<kWide ? 0 : 1>(d, rounded);
      convert<T>(d, scale_factors.tokens);
      scale_factors.tokens = round_scaled(rounded, d);
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        weighted[i] = d[i] * stage.weighted(broadcast_columns(stage.solver.beta + 16 * i) * -1.0F,
                                            TokenFactors::kRead, i);
      }
      wait_products(memory.tiles, left);
      memory.add_small_outer(weighted, left, [&](int tile) -> auto& { return stage.read(tile); });
    }
    trace.put_tokens(rounded, scale_factors);
    wait_products(memory.tiles, left);
  }
};

}  // namespace fla_verify::gpu::chunked
