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
// into its sums. With kSpareRegisters that mix runs under the next item's arithmetic. Without them, consumers
// that have the same items, `together`, take turns.
template <bool kSpareRegisters, class T, int kTiles, class Step>
FLA_DEVICE void visit_pairs(ItemPipeline<T, kTiles>& pipeline, int count, bool together, Step& step) {
  const bool in_turns = together && !kSpareRegisters;
  HeldItem<T, kTiles> item = pipeline.consumer_wait(), next = item;
  bool next_is_full = false;
  const auto find_gradients = [&](auto running_mixes) {
    Products<T>::template wait<running_mixes + 1>(step.weights);
    next = pipeline.current();
    step.weigh(*item.terms);
    pin(step.weights);
    Products<T>::template wait<running_mixes>(step.d_weights);
    next_is_full = pipeline.consumer_peek();
    step.differentiate(*item.terms);
    pin(step.d_weights);
  };
  pipeline.take_turn(in_turns);
  step.start_scores(item);
  pipeline.pass_turn(in_turns);
  find_gradients(std::integral_constant<int, 0>{});
  step.round();
#pragma unroll 1
  while (--count > 0) {
    pipeline.consumer_wait(next_is_full);
    pipeline.take_turn(in_turns);
    if constexpr (kSpareRegisters) {
      step.start_scores(next);
      step.start_mix(item);
    } else {
      step.start_mix(item);
      step.wait_for_mix();
      step.start_scores(next);
    }
    pipeline.pass_turn(in_turns);
    item = next;
    find_gradients(std::integral_constant<int, kSpareRegisters ? 1 : 0>{});
    if constexpr (kSpareRegisters) step.wait_for_mix();
    pipeline.consumer_release();
    step.round();
  }
  pipeline.take_turn(in_turns);
  step.start_mix(item);
  pipeline.pass_turn(in_turns);
  step.wait_for_mix();
  pipeline.consumer_release();
}

}  // namespace fla_verify::gpu::path_attention
