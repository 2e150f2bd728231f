// PaTH's forward attention. A block of queries attends within itself (see keys.cuh), and is carried to its
// left edge. Then for each set bit of its number, lowest first, it attends to that level's left sibling and
// passes through it. So the queries are transformed at most log2(T / 64) times.
//
// Ownership
//   Block: 128 queries of one head, and a producer.
//   Warpgroup: 64 of them. The two share every node but the first one's own block.
//
// Shared memory: up to six stages of keys and values, of 18 KB (33 KB for wide heads; 33 and 65 KB in fp32),
// and with Cover::kOtherBlock the queries.
//
// Rounding to the inputs' type: Y; the queries at their block's edge and after each node; the softmax
// weights.
#include "gpu/device/softmax.cuh"
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path_attention {
namespace {

// What keeps the tensor cores busy during a softmax. Both give the same bits.
enum class Cover {
  kOwnMix,      // the consumer's own mix of the item before, and the block's other consumer
  kOtherBlock,  // a second thread block on the multiprocessor, which also covers each start and end
};

template <Cover kCover>
constexpr int kResident = kCover == Cover::kOtherBlock ? kMaxResident : 1;

// A consumer's queries in shared memory, where two thread blocks leave no registers for them.
template <class T>
union ParkedQueries {
  SquareTile<T> rounded;
  SquareTile<Exact<T>> exact;
};

template <class T, Cover kCover>
constexpr size_t kReservedBytes = kCover == Cover::kOtherBlock ? sizeof(ParkedQueries<T>) * kMaxConsumers : 0;

template <class T, int kTiles>
FLA_DEVICE void send_own_blocks(ItemPipeline<T, kTiles>& pipeline, const Problem& p, const Place& at,
                                int query_head) {
  const int64_t entry = p.key_entry(at, at.block);
  for (int consumer = 0; consumer < pipeline.consumers(); ++consumer) {
    auto& item = pipeline.producer_acquire();
    pipeline.copy(item.heads[0], p.w_tiles.at<T>(entry + consumer), kTiles);
    pipeline.copy(item.heads[1], p.u_tiles.at<T>(entry + consumer), kTiles);
    pipeline.producer_commit();
  }
  for (int consumer = 0; consumer < pipeline.consumers(); ++consumer) {
    auto& item = pipeline.producer_acquire();
    pipeline.copy(item.heads[0], p.keys.at<T>(entry + consumer), kTiles);
    pipeline.copy(item.heads[1], p.c_tiles.at<T>(entry + consumer));
    pipeline.producer_commit();
  }
  for (int consumer = 0; consumer < pipeline.consumers(); ++consumer) {
    auto& item = pipeline.producer_acquire();
    pipeline.copy(item.heads[1], p.values.at<T>(entry + consumer), kTiles);
    pipeline.copy(&item.gates, p.gates + p.query_entry(at, query_head, at.block + consumer));
    pipeline.producer_commit();
  }
}

template <class T, int kTiles, Cover kCover>
class Attention {
 public:
  FLA_DEVICE Attention(const Problem& p, ItemPipeline<T, kTiles>& pipeline, int consumer)
      : p_(p), pipeline_(pipeline), consumer_(consumer) {}

  FLA_DEVICE void run(const Place& at, int query_head) {
    const TokenRange tokens = at.tokens(at.block + consumer_);
    attend_own_block(p_.q.tokens(tokens, query_head));
    if (consumer_ + 1 < pipeline_.consumers()) pipeline_.consumer_skip(at.block > 0 ? 1 + kTiles : 1);
#pragma unroll 1
    for (int rest = at.block + consumer_; rest != 0;) {
      const int blocks = rest & -rest;
      if constexpr (kCover == Cover::kOwnMix && kHopperCode && Products<T>::kAsynchronous) {
        visit_overlapped(blocks);
      } else {
        visit_in_order(blocks);
      }
      rest -= blocks;
      if (rest != 0) carry();
    }
    finish(tokens, query_head);
  }

 private:
  static constexpr bool kParks = kCover == Cover::kOtherBlock, kFactored = Item<T, kTiles>::kHasGateFactor;
  using Held = HeldItem<T, kTiles>;

  FLA_DEVICE ParkedQueries<T>& parked() const {
    return reinterpret_cast<ParkedQueries<T>*>(reserved_memory())[consumer_];
  }

  template <class Parked, class Rows>
  FLA_DEVICE void park(Parked& square, const Rows& rows) {
    pipeline_.sync_consumer();
    assign(square, rows);
    publish_tiles();
    pipeline_.sync_consumer();
  }

  FLA_DEVICE void set_queries(const Operand<T> (&x)[kTiles]) {
    if constexpr (kParks) {
      park(parked().rounded, x[0]);
    } else {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) x_[tile] = x[tile];
    }
  }

  // The parked form has the products of carry_queries, in the same order.
  FLA_DEVICE void carry() {
    if constexpr (kParks) {
      if constexpr (!std::is_same_v<Exact<T>, T>) {
        assign(scores_, parked().rounded);
        park(parked().exact, scores_);
      }
      const auto& item = pipeline_.consumer_wait();
      Products<T>::begin();
      start_product(scores_, parked().exact, item.transform[0], false);
      Products<T>::finish(scores_);
      pipeline_.consumer_release();
      park(parked().rounded, scores_);
    } else {
      carry_queries(x_, pipeline_);
    }
  }

  template <class Keys>
  FLA_DEVICE void start_dots(const Keys& keys) {
    if constexpr (kParks) {
      Products<T>::begin();
      start_head_dots<kTiles>(scores_, &parked().rounded, keys);
    } else {
      Products<T>::begin(x_);
      start_head_dots<kTiles>(scores_, x_, keys);
    }
  }

  // What an item's gates add to the logits. Factored gates have no `columns`.
  struct Bias {
    float rows[2];
    Fragment columns;
  };

  // The loads are hidden by the products.
  FLA_DEVICE Bias start_scores(const Held& item) {
    Bias bias;
    float between;
    if constexpr (kFactored) {
      OperandA<Bf16> ones = GateFactor::ones();
      pin(ones);
      start_dots(item.head(0));
      item.terms->factored_gates.after.start_adding(scores_, ones);
      Products<T>::commit();
      between = before_ - item.terms->factored_gates.through;
    } else {
      between = before_ - item.terms->gates.through;
#pragma unroll
      for (int n = 0; n < kTileBlocks; ++n)
        bias.columns[n] = broadcast_columns(item.terms->gates.after + 16 * n);
      start_dots(item.head(0));
      Products<T>::commit();
    }
    bias.rows[0] = since_[0] + between;
    bias.rows[1] = since_[1] + between;
    return bias;
  }

  // The two parts of Softmax::weigh.
  template <class Weights>
  FLA_DEVICE void exponentiate(Weights& weights, float (&added)[2], const Bias& bias) {
    if constexpr (kFactored) {
      softmax_.exponentiate_dots(weights, added, scores_, p_.logit_scale, bias.rows);
    } else {
      for_each_element([&](int n, int i, int, int) {
        scores_[n].x[i] = fmaf(scores_[n].x[i], p_.logit_scale, bias.columns[n].x[i]);
      });
      softmax_.exponentiate(weights, added, scores_, bias.rows);
    }
  }

  template <class Weights>
  FLA_DEVICE void accept(Weights& weights, float (&added)[2], const Bias& bias) {
    if constexpr (kFactored) {
      softmax_.accept_dots(weights, added, scores_, p_.logit_scale, bias.rows);
    } else {
      softmax_.accept(weights, added, scores_, bias.rows);
    }
  }

  FLA_DEVICE void weigh(const Held& item) {
    const Bias bias = start_scores(item);
    Products<T>::wait(scores_);
    float added[2];
    exponentiate(weights_.blocks, added, bias);
    accept(weights_.blocks, added, bias);
  }

  FLA_DEVICE void start_mix(const Held& item) {
    Products<T>::begin(softmax_.sum, weights_);
    start_head_mix(softmax_.sum, weights_, item.head(1));
    Products<T>::commit();
  }

  FLA_DEVICE void wait_for_mix() { Products<T>::wait(softmax_.sum, weights_); }

  // Each mix hides the wait for the next item.
  FLA_DEVICE void visit_in_order(int count) {
    Held item = pipeline_.consumer_wait();
#pragma unroll 1
    while (count > 0) {
      weigh(item);
      start_mix(item);
      if (--count > 0) item = pipeline_.consumer_wait();
      wait_for_mix();
      pipeline_.consumer_release();
    }
  }

  // An item's softmax runs under the previous one's mix.
  FLA_DEVICE void visit_overlapped(int count) {
    Held item = pipeline_.consumer_wait();
    weigh(item);
#pragma unroll 1
    while (--count > 0) {
      const Held next = pipeline_.consumer_wait();
      const Bias bias = start_scores(next);
      start_mix(item);
      Products<T>::template wait<1>(scores_);
      Fragment weights;
      float added[2];
      exponentiate(weights, added, bias);
      pin(weights);
      wait_for_mix();
      pipeline_.consumer_release();
      accept(weights, added, bias);
      assign(weights_, weights);
      item = next;
    }
    start_mix(item);
    wait_for_mix();
    pipeline_.consumer_release();
  }

  // The consumers' items alternate.
  FLA_DEVICE void attend_own_block(const GlobalMatrix& queries) {
    const int others = pipeline_.consumers() - 1;
    Operand<T> x[kTiles], y;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) read_tile(x[tile], queries, tile);
    set_queries(x);
    pipeline_.consumer_skip(consumer_);
    const auto& first = pipeline_.consumer_wait();
    find_overlaps(y, x, first.heads[0]);
    carry_to_edge(x, y, first.heads[1]);
    pipeline_.consumer_release();

    pipeline_.consumer_skip(others);
    const auto& second = pipeline_.consumer_wait();
    start_dots(second.heads[0]);
    Products<T>::commit();
    Products<T>::begin(y);
    start_product(scores_, y, second.heads[1][0]);
    Products<T>::finish(scores_, y);
    pipeline_.consumer_release();
    set_queries(x);

    pipeline_.consumer_skip(others);
    const auto& third = pipeline_.consumer_wait();
    const GateTerms& gates = third.gates;
    since_[0] = gates.since[fragment_row(0)];
    since_[1] = gates.since[fragment_row(1)];
    before_ = gates.before;
    gate_own_block(scores_, gates, p_.logit_scale);
    softmax_ = {};
    find_logits(scores_, scores_, {1.0F, 1.0F}, gates.excess);
    softmax_.begin(weights_.blocks, scores_,
                   {-gates.excess[fragment_row(0)], -gates.excess[fragment_row(1)]});
    start_mix(third);
    wait_for_mix();
    pipeline_.release_after_reads();
    pipeline_.consumer_skip(others - consumer_);
  }

  FLA_DEVICE void finish(const TokenRange& tokens, int query_head) {
    float log_total[2];
    softmax_.finish(log_total);
    const GlobalMatrix o = p_.o.tokens(tokens, query_head);
    if constexpr (kParks) {
      pipeline_.sync_consumer();
      write_tile(o, 0, softmax_.sum[0], parked().rounded);
    } else {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) write_tile<T>(o, tile, softmax_.sum[tile]);
    }
    if (lane_index() % 4 != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      p_.lse.tokens(tokens, query_head).store(fragment_row(half), 0, log_total[half] * kLn2);
  }

  const Problem& p_;
  ItemPipeline<T, kTiles>& pipeline_;
  const int consumer_;
  Operand<T> x_[kTiles], weights_;
  Fragment scores_;
  Softmax<kTiles> softmax_;
  float since_[2];
  LongSum before_;
};

template <class T, int kTiles, Cover kCover>
__global__ void __launch_bounds__(walk_threads(), resident_here(kResident<kCover>))
    attend_kernel(const __grid_constant__ Walk walk) {
  await_earlier_kernels();
  const Problem& p = walk.p;
  const Place at = p.place(walk.order.place_from_end(block_index() / p.group), kMaxConsumers);
  if (at.idle()) return;
  const int query_head = at.head * p.group + block_index() % p.group;
  auto pipeline =
      make_pipeline<T, kTiles>(walk, min(kMaxConsumers, at.blocks - at.block), kReservedBytes<T, kCover>);
  const auto load = [&] {
    send_own_blocks(pipeline, p, at, query_head);
    const int last = at.block + pipeline.consumers() - 1;
    for (int level = 0; last >> level != 0; ++level) {
      if (!in_right_node(level, last)) continue;
      const int first = sibling(level, last);
      send_keys<Item<T, kTiles>::kHasGateFactor>(pipeline, p, at, query_head, level, first);
      if (first > 0) send_transform(pipeline, p, at, level, first);
    }
  };
  pipeline.template run<(kResident<kCover> > 1 ? 104 : kConsumerRegisters<T>), kResident<kCover>>(
      load, [&](int consumer) { Attention<T, kTiles, kCover>(p, pipeline, consumer).run(at, query_head); });
}

template <class T, int kTiles, Cover kCover>
void launch_attend(const Problem& p, Stream stream) {
  launch_walk<T, kTiles>(
      attend_kernel<T, kTiles, kCover>, p,
      {.members = p.group, .reserved = kReservedBytes<T, kCover>, .resident = kResident<kCover>}, stream);
}

// Whether the time is that of the longest walk, which is shorter with a multiprocessor to itself.
bool few_long_walks(const Problem& p) {
  const int64_t rows = p.rows() * p.group * p.sequences.tokens;
  return p.levels > 2 && rows < int64_t{4} * device_limits().multiprocessors * kMaxConsumers * kBlock;
}

}  // namespace

size_t forward_shared_bytes(const Problem& p) {
  size_t bytes = 0;
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    bytes = kTileAlignment + kFewestStages * sizeof(Item<T, kTiles>);
  });
  return bytes;
}

void attend(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kTiles>(T, std::integral_constant<int, kTiles>) {
    if constexpr (sizeof(T) == 2 && kTiles == 1) {
      if (device_limits().shared_bytes >= kMaxResident * kLeastSharedBytes && !few_long_walks(p))
        return launch_attend<T, kTiles, Cover::kOtherBlock>(p, stream);
    }
    launch_attend<T, kTiles, Cover::kOwnMix>(p, stream);
  });
}

}  // namespace fla_verify::gpu::path_attention
