// What the backward's two attention kernels share. A warpgroup keeps one block of queries, or of keys, and
// goes down the tree with it; the other side's blocks stream past.
#pragma once

#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path_attention {

// The producer sends one item with a block's head for each of `consumers`. The blocks are neighbours.
template <class T, int kTiles>
FLA_DEVICE void send_heads(ItemPipeline<T, kTiles>& pipeline, const SquareTile<T>* heads, int consumers) {
  pipeline.copy(pipeline.producer_acquire().heads[0], heads, consumers * kTiles);
  pipeline.producer_commit();
}

// The loop over the next `count` items. For each, `step` starts two groups of products, into its `weights`
// and its `d_weights`. It turns the first into p and the second into dS, rounds, and mixes the item's rows
// into its sums. With kSpareRegisters that mix runs under the next item's arithmetic.
template <bool kSpareRegisters, class T, int kTiles, class Step>
FLA_DEVICE void visit_pairs(ItemPipeline<T, kTiles>& pipeline, int count, bool together, Step& step) {
  const auto find_gradients = [&](const Item<T, kTiles>& item, auto running_mixes) {
    Products<T>::template wait<running_mixes + 1>(step.weights);
    step.weigh(item);
    pin(step.weights);
    Products<T>::template wait<running_mixes>(step.d_weights);
    step.differentiate(item);
    pin(step.d_weights);
  };
  const Item<T, kTiles>* item = &pipeline.consumer_wait();
  pipeline.take_turn(together);
  step.start_scores(*item);
  pipeline.pass_turn(together);
  find_gradients(*item, std::integral_constant<int, 0>{});
  step.round();
#pragma unroll 1
  while (--count > 0) {
    const Item<T, kTiles>* next = &pipeline.consumer_wait();
    pipeline.take_turn(together);
    if constexpr (kSpareRegisters) {
      step.start_scores(*next);
      step.start_mix(*item);
    } else {
      step.start_mix(*item);
      step.wait_for_mix();
      step.start_scores(*next);
    }
    pipeline.pass_turn(together);
    find_gradients(*next, std::integral_constant<int, kSpareRegisters ? 1 : 0>{});
    if constexpr (kSpareRegisters) step.wait_for_mix();
    pipeline.consumer_release();
    step.round();
    item = next;
  }
  pipeline.take_turn(together);
  step.start_mix(*item);
  pipeline.pass_turn(together);
  step.wait_for_mix();
  pipeline.consumer_release();
}

}  // namespace fla_verify::gpu::path_attention
