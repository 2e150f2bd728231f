// The backward's query side. With p the softmax weights, the scores get  ds = p (scale do.v + offset).
//
// A block of queries goes down the levels at which it lies in a right node, with X its rows at that node's
// edge. At each, their gradient comes back through the left sibling, whose keys then add to it:
//
//   dX <- dX P^T + dS K          dG_i += sum_j ds_ij
//
// dX as it arrives is left for the transforms' gradients, and the last one for the own block.
//
// Ownership
//   Block: 128 queries, of some heads of a group one after another, and a producer.
//   Warpgroup: 64 of them. Level 0 is the second one's alone.
//
// Rounding to the inputs' type: dS and the copies of dX. The sums themselves stay in fp32.
#include "gpu/path_attn/gradient_walk.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

template <class T, int kTiles>
class QueryGradients {
 public:
  FLA_DEVICE QueryGradients(const Problem& p, ItemPipeline<T, kTiles>& pipeline)
      : p_(p), pipeline_(pipeline) {}

  FLA_DEVICE void run(const Place& at, int head, int consumer) {
    const int block = at.block + consumer;
    const int64_t entry = p_.query_entry(at, head, block);
    const QueryTerms& terms = p_.query_terms[entry];
    before_ = terms.before;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shift_[half] = terms.shift[fragment_row(half)];
      offset_[half] = terms.offset[fragment_row(half)];
    }
    assign_tiles(d_o_, pipeline_.consumer_wait().heads[consumer]);
    pipeline_.release_after_reads();

#pragma unroll 1
    for (int level = p_.levels - 1; level >= 0; --level) {
      if (!in_right_node(level, block)) continue;
      assign_tiles(x_, pipeline_.consumer_wait().heads[level > 0 ? consumer : 0]);
      pipeline_.release_after_reads();
      if (sibling(level, block) > 0) {
        SquareTile<T>* passed = p_.d_passed_queries.at<T>(p_.level_entry(at, head, level, block));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) write_square(passed[tile], dx_[tile]);
        pass_through<true, T>(dx_, pipeline_);
      }
      visit_pairs<kHopperCode && kTiles == 1>(pipeline_, 1 << level, level > 0 && pipeline_.consumers() > 1,
                                              *this);
    }

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) p_.d_queries.at(entry)[tile].store(dx_[tile]);
    add_row_sums(p_.d_gate_sums + entry * kBlock, d_gate_);
    if (consumer + 1 < pipeline_.consumers()) pipeline_.consumer_skip(at.block > 0 ? 2 + kTiles : 2);
  }

  // The steps of visit_pairs.
  Fragment weights, d_weights;

  FLA_DEVICE void start_scores(const HeldItem<T, kTiles>& item) {
    Products<T>::begin(x_, d_o_);
    start_head_dots<kTiles>(weights, x_, item.head(0));
    Products<T>::commit();
    start_head_dots<kTiles>(d_weights, d_o_, item.head(1));
    Products<T>::commit();
  }

  // The keys' kernel rounds its exponents in this order too. Large logits make that rounding far coarser than
  // a weight's own, and it cancels in dg only if the row sums and the column sums share it.
  FLA_DEVICE void weigh(const Item<T, kTiles>& item) {
    const float between = before_ - item.gates.through;
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) {
      const Accumulator after = broadcast_columns(item.gates.after + 16 * n);
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) {
        const float shifted = fmaf(weights[n].x[i], p_.logit_scale, shift_[row_half(i)]);
        weights[n].x[i] = fast_exp2(shifted + (after.x[i] + between));
      }
    }
  }

  FLA_DEVICE void differentiate(const Item<T, kTiles>& /*item*/) {
    float sums[2] = {};
    for_each_element([&](int n, int i, int, int) {
      d_weights[n].x[i] = weights[n].x[i] * fmaf(d_weights[n].x[i], p_.scale, offset_[row_half(i)]);
      sums[row_half(i)] += d_weights[n].x[i];
    });
    d_gate_[0] += sums[0];
    d_gate_[1] += sums[1];
  }

  FLA_DEVICE void round() { assign(d_scores_, d_weights); }

  FLA_DEVICE void start_mix(const HeldItem<T, kTiles>& item) {
    Products<T>::begin(dx_, d_scores_);
    start_head_mix(dx_, d_scores_, item.head(0));
    Products<T>::commit();
  }

  FLA_DEVICE void wait_for_mix() { Products<T>::wait(dx_, d_scores_); }

 private:
  const Problem& p_;
  ItemPipeline<T, kTiles>& pipeline_;
  Operand<T> x_[kTiles], d_o_[kTiles], d_scores_;
  Fragment dx_[kTiles] = {};
  float shift_[2], offset_[2], d_gate_[2] = {};
  LongSum before_;
};

template <class T, int kTiles>
__global__ void __launch_bounds__(walk_threads(), 1)
    query_gradient_kernel(const __grid_constant__ Walk walk) {
  await_earlier_kernels();
  const Problem& p = walk.p;
  const Place at = p.place(walk.order.place_from_end(block_index() / walk.members), kMaxConsumers);
  if (at.idle() || at.blocks == 1) return;
  const int heads = p.group / walk.members,
            first_head = at.head * p.group + block_index() % walk.members * heads,
            end_head = first_head + heads;
  auto pipeline = make_pipeline<T, kTiles>(walk, min(kMaxConsumers, at.blocks - at.block));
  const auto load_head = [&](int head) {
    send_heads(pipeline, p.d_outputs.at<T>(p.query_entry(at, head, at.block)), pipeline.consumers());
    const int last = at.block + pipeline.consumers() - 1;
    for (int level = p.levels - 1; level >= 0; --level) {
      if (!in_right_node(level, last)) continue;
      const int first = sibling(level, last), block = level > 0 ? at.block : last;
      send_heads(pipeline, p.level_queries.at<T>(p.level_entry(at, head, level, block)), last + 1 - block);
      if (first > 0) send_transform(pipeline, p, at, level, first);
      send_keys(pipeline, p, at, head, level, first);
    }
  };
  const auto load = [&] {
#pragma unroll 1
    for (int head = first_head; head < end_head; ++head) load_head(head);
  };
  pipeline.template run<kConsumerRegisters<T>>(load, [&](int consumer) {
#pragma unroll 1
    for (int head = first_head; head < end_head; ++head) {
      if (head + 1 < end_head)
        prefetch_items(p.query_terms + p.query_entry(at, head + 1, at.block + consumer));
      QueryGradients<T, kTiles>(p, pipeline).run(at, head, consumer);
    }
  });
}

// A group's heads are dealt to as few thread blocks as keep the GPU evenly busy, since each block's start
// leaves its multiprocessor idle.
int count_members(const Problem& p) {
  constexpr int64_t kWaves = 7;
  const int64_t fewest = ceil_div(kWaves * device_limits().multiprocessors, p.places(kMaxConsumers));
  auto members = static_cast<int>(std::min<int64_t>(fewest, p.group));
  while (p.group % members != 0) ++members;
  return members;
}

}  // namespace

void query_gradients(const Problem& p, Stream stream) {
  if (p.levels == 0) return;
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    launch_walk<T, kTiles>(query_gradient_kernel<T, kTiles>, p, {.members = count_members(p)}, stream);
  });
}

}  // namespace fla_verify::gpu::path_attention
