// PaTH's forward attention. A block of queries attends within itself (see keys.cuh), and is carried to its
// left edge. Then for each set bit of its number, lowest first, it attends to that level's left sibling and
// passes through it. So the queries are transformed at most log2(T / 64) times.
//
// Ownership
//   Block: 128 queries of one head, and a loader.
//   Warpgroup: 64 of them. The two share every node but the first one's own block.
//
// Shared memory: up to six stages of keys and values, of 17 KB (33 KB for wide heads; twice that in fp32).
//
// Rounding to the inputs' type: Y; the queries at their block's edge and after each node; the softmax
// weights.
#include "gpu/path/attention.cuh"
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path {
namespace {

template <class T, int kPanels>
FLA_DEVICE void send_own_blocks(ItemRing<T, kPanels>& ring, const Problem& p, const Place& at,
                                int query_head) {
  const int64_t entry = p.key_entry(at, at.block);
  for (int reader = 0; reader < ring.readers(); ++reader) {
    auto& item = ring.claim();
    ring.copy(item.heads[0], p.keys.at<T>(entry + reader), kPanels);
    ring.copy(item.heads[1], p.w_sheets.at<T>(entry + reader), kPanels);
    ring.send();
  }
  for (int reader = 0; reader < ring.readers(); ++reader) {
    auto& item = ring.claim();
    ring.copy(item.heads[0], p.c_sheets.at<T>(entry + reader));
    ring.copy(item.heads[1], p.u_sheets.at<T>(entry + reader), kPanels);
    ring.send();
  }
  for (int reader = 0; reader < ring.readers(); ++reader) {
    auto& item = ring.claim();
    ring.copy(item.heads[1], p.values.at<T>(entry + reader), kPanels);
    ring.copy(&item.gates, p.gates + p.query_entry(at, query_head, at.block + reader));
    ring.send();
  }
}

template <class T, int kPanels>
class Attention {
 public:
  FLA_DEVICE Attention(const Problem& p, ItemRing<T, kPanels>& ring) : p_(p), ring_(ring) {}

  FLA_DEVICE void run(const Place& at, int query_head, int reader) {
    const TokenRange tokens = at.tokens(at.block + reader);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      read_panel(x_[panel], p_.q.tokens(tokens, query_head), panel);
    attend_own_block(reader);
    if (reader + 1 < ring_.readers()) ring_.skip(at.block > 0 ? 1 + kPanels : 1);
#pragma unroll 1
    for (int rest = at.block + reader; rest != 0;) {
      const int blocks = rest & -rest;
      if constexpr (kOverlapsItems<T, kPanels>) {
        visit_overlapped(blocks);
      } else {
        visit_blocks<true>(ring_, blocks, blocks > 1 && ring_.readers() > 1, *this);
      }
      rest -= blocks;
      if (rest != 0) carry_queries(x_, ring_);
    }
    finish(tokens, query_head);
  }

  // The steps of visit_blocks.
  FLA_DEVICE void start_scores(const Item<T, kPanels>& item) {
    Products<T>::begin(x_);
    start_head_dots<kPanels>(scores_, x_, item.heads[0]);
    Products<T>::commit();
  }

  FLA_DEVICE void wait_for_scores() { Products<T>::wait(scores_); }

  FLA_DEVICE void weigh(const Item<T, kPanels>& item) {
    const float between = before_ - item.gates.through;
    softmax_.weigh(scores_, {p_.logit_scale, p_.logit_scale}, {since_[0] + between, since_[1] + between},
                   item.gates.after);
    assign(weights_, scores_);
  }

  FLA_DEVICE void start_mix(const Item<T, kPanels>& item) {
    Products<T>::begin(softmax_.sum, weights_);
    start_head_mix(softmax_.sum, weights_, item.heads[1]);
    Products<T>::commit();
  }

  FLA_DEVICE void wait_for_mix() { Products<T>::wait(softmax_.sum, weights_); }

 private:
  // As visit_blocks, but an item's softmax runs under the previous one's mix and the next one's scores.
  FLA_DEVICE void visit_overlapped(int count) {
    const Item<T, kPanels>*previous = nullptr, *item = &ring_.acquire();
    const auto visit = [&](auto has_previous, auto has_next) {
      const float between = before_ - item->gates.through;
      Strip logits;
      float keep[2];
      find_logits(logits, scores_, {p_.logit_scale, p_.logit_scale}, item->gates.after);
      pin(logits);
      const Item<T, kPanels>* next = has_next ? &ring_.acquire() : nullptr;
      if constexpr (has_previous) start_mix(*previous);
      if constexpr (has_next) start_scores(*next);
      pin(logits);
      softmax_.exponentiate(logits, {since_[0] + between, since_[1] + between}, keep);
      pin(logits);
      if constexpr (has_next) wait_for_scores();
      if constexpr (has_previous) {
        wait_for_mix();
        ring_.release();
      }
      softmax_.rescale(keep);
      assign(weights_, logits);
      previous = item;
      item = next;
    };
    start_scores(*item);
    wait_for_scores();
    if (count == 1) {
      visit(std::false_type{}, std::false_type{});
    } else {
      visit(std::false_type{}, std::true_type{});
#pragma unroll 1
      for (int rest = count - 2; rest > 0; --rest) visit(std::true_type{}, std::true_type{});
      visit(std::true_type{}, std::false_type{});
    }
    start_mix(*previous);
    wait_for_mix();
    ring_.release();
  }

  // The readers' items alternate.
  FLA_DEVICE void attend_own_block(int reader) {
    const int others = ring_.readers() - 1;
    Strip scores;
    Operand<T> y;
    ring_.skip(reader);
    const auto& first = ring_.acquire();
    Products<T>::begin(x_);
    start_head_dots<kPanels>(scores, x_, first.heads[0]);
    Products<T>::finish(scores, x_);
    find_overlaps(y, x_, first.heads[1]);
    ring_.release();

    ring_.skip(others);
    const auto& second = ring_.acquire();
    add_product(scores, y, second.heads[0][0]);
    carry_to_edge(x_, y, second.heads[1]);
    ring_.release();

    ring_.skip(others);
    const auto& third = ring_.acquire();
    const GateTerms& gates = third.gates;
    gate_own_block(scores, gates, p_.logit_scale);
    softmax_ = {.sum = {}, .total = {}, .maximum = {-INFINITY, -INFINITY}};
    softmax_.weigh(scores, {1.0F, 1.0F}, {-gates.excess[strip_row(0)], -gates.excess[strip_row(1)]},
                   gates.excess);
    since_[0] = gates.since[strip_row(0)];
    since_[1] = gates.since[strip_row(1)];
    before_ = gates.before;
    assign(weights_, scores);
    start_mix(third);
    wait_for_mix();
    ring_.release();
    ring_.skip(others - reader);
  }

  FLA_DEVICE void finish(const TokenRange& tokens, int query_head) {
    float log_total[2];
    softmax_.finish(log_total);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      write_panel<T>(p_.o.tokens(tokens, query_head), panel, softmax_.sum[panel]);
    if (lane_index() % 4 != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      p_.lse.tokens(tokens, query_head).store(strip_row(half), 0, log_total[half] * kLn2);
  }

  const Problem& p_;
  ItemRing<T, kPanels>& ring_;
  Operand<T> x_[kPanels], weights_;
  Strip scores_;
  Softmax<kPanels> softmax_;
  float since_[2];
  LongSum before_;
};

template <class T, int kPanels>
__global__ void __launch_bounds__(kRingThreads, 1) attend_kernel(const __grid_constant__ Walk walk) {
  await_earlier_kernels();
  const Problem& p = walk.p;
  const int index = static_cast<int>(gridDim.x) - 1 - block_index();  // the longest walks start first
  const Place at = p.place(index / p.group, kMaxReaders);
  if (at.idle()) return;
  const int query_head = at.head * p.group + index % p.group;
  auto ring = make_ring<T, kPanels>(walk, min(kMaxReaders, at.blocks - at.block));
  const auto load = [&] {
    send_own_blocks(ring, p, at, query_head);
    const int last = at.block + ring.readers() - 1;
    for (int level = 0; last >> level != 0; ++level) {
      if (!in_right_node(level, last)) continue;
      const int first = sibling(level, last);
      send_keys(ring, p, at, query_head, level, first);
      if (first > 0) send_transform(ring, p, at, level, first);
    }
  };
  ring.template run<kReaderRegisters<T>>(
      load, [&](int reader) { Attention<T, kPanels>(p, ring).run(at, query_head, reader); });
}

}  // namespace

void attend(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kPanels>(T, std::integral_constant<int, kPanels>) {
    launch_walk<T, kPanels>(attend_kernel<T, kPanels>, p.places(kMaxReaders) * p.group, p, 0, stream);
  });
}

}  // namespace fla_verify::gpu::path
