// The backward's key side. A block of keys goes down the levels at which it lies in a left node. At each, its
// gradient comes back through the right sibling, whose queries, of every head in the group, then add to it:
//
//   dK <- dK P + dS^T X          dV += p^T dO          dG_j -= sum_i ds_ij
//
// dK as it arrives is left for the transforms' gradients, and the last one for the block's factors.
//
// Ownership
//   Block: 128 keys of one head, and a producer. Warpgroup: 64 of them. Level 0 is the first one's alone.
//
// Rounding to the inputs' type: p, dS and the copies of dK. The sums themselves stay in fp32.
#include "gpu/path_attn/gradient_walk.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

// Wide 16-bit heads leave no registers for the keys and values, which then stay in shared memory.
template <class T, int kTiles>
constexpr bool kKeysInTiles = sizeof(T) == 2 && kTiles > 1;

// Other GPUs than Hopper then have the registers and the shared memory for one consumer only.
template <class T, int kTiles>
constexpr int count_consumers(bool hopper) {
  return kKeysInTiles<T, kTiles> && !hopper ? 1 : kMaxConsumers;
}

template <class T, int kTiles>
constexpr size_t reserved_bytes(int consumers) {
  return kKeysInTiles<T, kTiles> ? sizeof(SquareTile<T>) * consumers * 2 * kTiles : 0;
}

// The blocks of queries that the place's first block meets at a level. Zero or less for none.
FLA_DEVICE int sibling_blocks(const Place& at, int level) {
  return in_right_node(level, at.block) ? 0 : min(1 << level, at.blocks - sibling(level, at.block));
}

template <class T, int kTiles>
class KeyGradients {
 public:
  FLA_DEVICE KeyGradients(const Problem& p, ItemPipeline<T, kTiles>& pipeline) : p_(p), pipeline_(pipeline) {}

  FLA_DEVICE void run(const Place& at, int consumer) {
    const int block = at.block + consumer;
    if constexpr (kKeysInTiles<T, kTiles>) {
      k_ = reinterpret_cast<SquareTile<T>*>(reserved_memory()) + consumer * 2 * kTiles;
      v_ = k_ + kTiles;
    }
    receive(v_, consumer);
#pragma unroll 1
    for (int level = p_.levels - 1; level >= consumer; --level) {
      const int blocks = sibling_blocks(at, level);
      if (blocks <= 0) continue;
      receive(k_, consumer);
      if (at.crossed(level, sibling(level, block))) {
        SquareTile<T>* passed = p_.d_passed_keys.at<T>(p_.carried_entry(at, level, block));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) write_square(passed[tile], dk_[tile]);
        pass_through<false, T>(dk_, pipeline_);
      }
#pragma unroll 1
      for (int member = 0; member < p_.group; ++member) {
        receive_gates(consumer);
        visit_pairs<kHopperCode && !kKeysInTiles<T, kTiles>>(pipeline_, blocks,
                                                             level > 0 && pipeline_.consumers() > 1, *this);
        await_earlier_kernels();  // the queries' kernel adds to these sums first, and gives nothing else
        add_row_sums(p_.d_gate_sums + p_.query_entry(at, at.head * p_.group + member, block) * kBlock,
                     d_gate_);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      p_.d_carried_keys.at(p_.key_entry(at, block))[tile].store(dk_[tile]);
      p_.d_values.at(p_.key_entry(at, block))[tile].store(dv_[tile]);
    }
    if (consumer > 0) pipeline_.consumer_skip(1 + kTiles + 2 * p_.group);
  }

  // The steps of visit_pairs. Rows are keys here, and columns are queries.
  Fragment weights, d_weights;

  FLA_DEVICE void start_scores(const HeldItem<T, kTiles>& item) {
    Products<T>::begin();
    start_head_dots<kTiles>(weights, k_, item.head(0));
    Products<T>::commit();
    start_head_dots<kTiles>(d_weights, v_, item.head(1));
    Products<T>::commit();
  }

  FLA_DEVICE void weigh(const Item<T, kTiles>& item) {
    const float between = item.queries.before - through_;
    find_weights(weights, p_.logit_scale, {after_[0] + between, after_[1] + between}, item.queries.shift);
  }

  FLA_DEVICE void differentiate(const Item<T, kTiles>& item) {
    float sums[2] = {};
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) {
      const Accumulator offset = broadcast_columns(item.queries.offset + 16 * n);
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) {
        d_weights[n].x[i] = weights[n].x[i] * fmaf(d_weights[n].x[i], p_.scale, offset.x[i]);
        sums[row_half(i)] += d_weights[n].x[i];
      }
    }
    d_gate_[0] -= sums[0];
    d_gate_[1] -= sums[1];
  }

  FLA_DEVICE void round() {
    assign(rounded_weights_, weights);
    assign(d_scores_, d_weights);
  }

  FLA_DEVICE void start_mix(const HeldItem<T, kTiles>& item) {
    Products<T>::begin(dk_, dv_, rounded_weights_, d_scores_);
    start_head_mix(dv_, rounded_weights_, item.head(1));
    start_head_mix(dk_, d_scores_, item.head(0));
    Products<T>::commit();
  }

  FLA_DEVICE void wait_for_mix() { Products<T>::wait(dk_, dv_, rounded_weights_, d_scores_); }

 private:
  using Head = std::conditional_t<kKeysInTiles<T, kTiles>, SquareTile<T>*, Operand<T>[kTiles]>;

  FLA_DEVICE void receive(Head& head, int consumer) {
    const SquareTile<T>* squares = pipeline_.consumer_wait().heads[consumer];
    if constexpr (kKeysInTiles<T, kTiles>) {
      Operand<T> rows[kTiles];
      assign_tiles(rows, squares);
      pipeline_.sync_consumer();
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) assign(head[tile], rows[tile]);
      publish_tiles();
      pipeline_.sync_consumer();
    } else {
      assign_tiles(head, squares);
      Products<T>::begin(head);
    }
    pipeline_.release_after_reads();
  }

  FLA_DEVICE void receive_gates(int consumer) {
    const GateTerms& gates = pipeline_.consumer_wait().consumer_gates[consumer];
    through_ = gates.through;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      after_[half] = gates.after[fragment_row(half)];
      d_gate_[half] = 0.0F;
    }
    pipeline_.release_after_reads();
  }

  const Problem& p_;
  ItemPipeline<T, kTiles>& pipeline_;
  Head k_, v_;
  Fragment dk_[kTiles] = {}, dv_[kTiles] = {};
  Operand<T> rounded_weights_, d_scores_;
  float after_[2], d_gate_[2];
  LongSum through_;
};

// The producer sends a head's gates for the consumers' blocks, and then the right sibling's blocks.
template <class T, int kTiles>
FLA_DEVICE void send_queries(ItemPipeline<T, kTiles>& pipeline, const Problem& p, const Place& at, int head,
                             int level) {
  pipeline.copy(pipeline.producer_acquire().consumer_gates, p.gates + p.query_entry(at, head, at.block),
                kMaxConsumers);
  pipeline.producer_commit();
  const int first = sibling(level, at.block), blocks = sibling_blocks(at, level);
  const SquareTile<T>* queries = p.level_queries.at<T>(p.level_entry(at, head, level, first));
  const int64_t entry = p.query_entry(at, head, first);
#pragma unroll 1
  for (int64_t block = 0; block < blocks; ++block) {
    auto& item = pipeline.producer_acquire();
    pipeline.copy(item.heads[0], queries + block * kTiles, kTiles);
    pipeline.copy(item.heads[1], p.d_outputs.at<T>(entry + block), kTiles);
    pipeline.copy(&item.queries, p.query_terms + entry + block);
    pipeline.producer_commit();
  }
}

template <class T, int kTiles>
__global__ void __launch_bounds__(walk_threads(count_consumers<T, kTiles>(kHopperCode)), 1)
    key_gradient_kernel(const __grid_constant__ Walk walk) {
  const Problem& p = walk.p;
  constexpr int kConsumers = count_consumers<T, kTiles>(kHopperCode), kMembers = kMaxConsumers / kConsumers;
  Place at = p.place(walk.order.place(block_index() / kMembers), kMaxConsumers);
  at.block += block_index() % kMembers;
  const int consumers = min(kConsumers, at.blocks - 1 - at.block);  // the last block has no later queries
  if (consumers <= 0) return await_earlier_kernels();
  auto pipeline = make_pipeline<T, kTiles>(walk, consumers, reserved_bytes<T, kTiles>(kConsumers));
  const auto load = [&] {
    send_heads(pipeline, p.values.at<T>(p.key_entry(at, at.block)), consumers);
    for (int level = p.levels - 1; level >= 0; --level) {
      if (sibling_blocks(at, level) <= 0) continue;
      send_heads(pipeline, p.carried_keys.at<T>(p.carried_entry(at, level, at.block)),
                 level > 0 ? consumers : 1);
      const int first = sibling(level, at.block);
      if (at.crossed(level, first)) send_transform(pipeline, p, at, level, first);
      for (int member = 0; member < p.group; ++member)
        send_queries(pipeline, p, at, at.head * p.group + member, level);
    }
  };
  pipeline.template run<kKeysInTiles<T, kTiles> ? 240 : kConsumerRegisters<T>, 1, kConsumers>(
      load, [&](int consumer) { KeyGradients<T, kTiles>(p, pipeline).run(at, consumer); });
}

}  // namespace

void key_gradients(const Problem& p, Stream stream) {
  if (p.levels == 0) return;
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    const int consumers = count_consumers<T, kTiles>(device_limits().hopper);
    launch_walk<T, kTiles>(key_gradient_kernel<T, kTiles>, p,
                           {.members = kMaxConsumers / consumers,
                            .reserved = reserved_bytes<T, kTiles>(consumers),
                            .consumers = consumers},
                           stream);
  });
}

}  // namespace fla_verify::gpu::path_attention
