// PaTH's forward attention. A block of queries attends within itself (see keys.cuh), and is carried to its
// left edge. Then for each set bit of its number, lowest first, it attends to that level's left sibling and
// passes through it. So the queries are transformed at most log2(T / 64) times.
//
// Ownership
//   Block: 128 queries of one head, and a loader.
//   Warpgroup: 64 of them. The two share every node but the first one's own block.
//
// Shared memory: up to six stages of keys and values, of 17 KB (33 KB for wide heads; twice that in fp32),
// and with Cover::kOtherBlock the queries.
//
// Rounding to the inputs' type: Y; the queries at their block's edge and after each node; the softmax
// weights.
#include "gpu/device/softmax.cuh"
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path {
namespace {

// What keeps the tensor cores busy during a softmax. All three give the same bits.
enum class Cover {
  kTurns,       // the block's other reader
  kOwnItems,    // the reader's own products for the items before and after
  kOtherBlock,  // a second thread block on the multiprocessor, which also covers each start and end
};

template <Cover kCover>
constexpr int kResident = kCover == Cover::kOtherBlock ? kMaxResident : 1;

// A reader's queries in shared memory, where two thread blocks leave no registers for them.
template <class T>
union ParkedQueries {
  Sheet<T> rounded;
  Sheet<Exact<T>> exact;
};

template <class T, Cover kCover>
constexpr size_t kReservedBytes = kCover == Cover::kOtherBlock ? sizeof(ParkedQueries<T>) * kMaxReaders : 0;

template <class T, int kPanels>
FLA_DEVICE void send_own_blocks(ItemRing<T, kPanels>& ring, const Problem& p, const Place& at,
                                int query_head) {
  const int64_t entry = p.key_entry(at, at.block);
  for (int reader = 0; reader < ring.readers(); ++reader) {
    auto& item = ring.producer_acquire();
    ring.copy(item.heads[0], p.w_sheets.at<T>(entry + reader), kPanels);
    ring.copy(item.heads[1], p.u_sheets.at<T>(entry + reader), kPanels);
    ring.producer_commit();
  }
  for (int reader = 0; reader < ring.readers(); ++reader) {
    auto& item = ring.producer_acquire();
    ring.copy(item.heads[0], p.keys.at<T>(entry + reader), kPanels);
    ring.copy(item.heads[1], p.c_sheets.at<T>(entry + reader));
    ring.producer_commit();
  }
  for (int reader = 0; reader < ring.readers(); ++reader) {
    auto& item = ring.producer_acquire();
    ring.copy(item.heads[1], p.values.at<T>(entry + reader), kPanels);
    ring.copy(&item.gates, p.gates + p.query_entry(at, query_head, at.block + reader));
    ring.producer_commit();
  }
}

template <class T, int kPanels, Cover kCover>
class Attention {
 public:
  FLA_DEVICE Attention(const Problem& p, ItemRing<T, kPanels>& ring, int reader)
      : p_(p), ring_(ring), reader_(reader) {}

  FLA_DEVICE void run(const Place& at, int query_head) {
    const TokenRange tokens = at.tokens(at.block + reader_);
    attend_own_block(p_.q.tokens(tokens, query_head));
    if (reader_ + 1 < ring_.readers()) ring_.consumer_skip(at.block > 0 ? 1 + kPanels : 1);
#pragma unroll 1
    for (int rest = at.block + reader_; rest != 0;) {
      const int blocks = rest & -rest;
      if constexpr (kCover == Cover::kTurns) {
        visit_in_turns(blocks, blocks > 1 && ring_.readers() > 1);
      } else if constexpr (kCover == Cover::kOwnItems) {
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
  static constexpr bool kParks = kCover == Cover::kOtherBlock;

  FLA_DEVICE ParkedQueries<T>& parked() const {
    return reinterpret_cast<ParkedQueries<T>*>(reserved_memory())[reader_];
  }

  template <class Parked, class Rows>
  FLA_DEVICE void park(Parked& sheet, const Rows& rows) {
    ring_.sync_reader();
    assign(sheet, rows);
    publish_panels();
    ring_.sync_reader();
  }

  FLA_DEVICE void set_queries(const Operand<T> (&x)[kPanels]) {
    if constexpr (kParks) {
      park(parked().rounded, x[0]);
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) x_[panel] = x[panel];
    }
  }

  // The parked form has the products of carry_queries, in the same order.
  FLA_DEVICE void carry() {
    if constexpr (kParks) {
      if constexpr (!std::is_same_v<Exact<T>, T>) {
        assign(scores_, parked().rounded);
        park(parked().exact, scores_);
      }
      const auto& item = ring_.consumer_wait();
      Products<T>::begin();
      start_product(scores_, parked().exact, item.transform[0], false);
      Products<T>::finish(scores_);
      ring_.consumer_release();
      park(parked().rounded, scores_);
    } else {
      carry_queries(x_, ring_);
    }
  }

  FLA_DEVICE void start_scores(const Item<T, kPanels>& item) {
    if constexpr (kParks) {
      Products<T>::begin();
      start_head_dots<kPanels>(scores_, &parked().rounded, item.heads[0]);
    } else {
      Products<T>::begin(x_);
      start_head_dots<kPanels>(scores_, x_, item.heads[0]);
    }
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

  FLA_DEVICE void visit_in_order(int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      const auto& item = ring_.consumer_wait();
      const float between = before_ - item.gates.through;
      Strip after;  // loaded ahead of the products, which hide the wait
#pragma unroll
      for (int n = 0; n < kPanelBlocks; ++n) after[n] = broadcast_columns(item.gates.after + 16 * n);
      start_scores(item);
      wait_for_scores();
      for_each_element([&](int n, int i, int, int) {
        scores_[n].x[i] = fmaf(scores_[n].x[i], p_.logit_scale, after[n].x[i]);
      });
      float keep[2];
      softmax_.exponentiate(scores_, {since_[0] + between, since_[1] + between}, keep);
      softmax_.rescale(keep);
      assign(weights_, scores_);
      start_mix(item);
      wait_for_mix();
      ring_.consumer_release();
    }
  }

  // Readers that work `together` take turns. One turn covers an item's mix and the next item's scores.
  FLA_DEVICE void visit_in_turns(int count, bool together) {
    const Item<T, kPanels>* item = &ring_.consumer_wait();
    ring_.take_turn(together);
    start_scores(*item);
    ring_.pass_turn(together);
    wait_for_scores();
#pragma unroll 1
    while (true) {
      weigh(*item);
      if (--count == 0) break;
      const Item<T, kPanels>* next = &ring_.consumer_wait();
      ring_.take_turn(together);
      start_mix(*item);
      start_scores(*next);
      ring_.pass_turn(together);
      wait_for_mix();
      wait_for_scores();
      ring_.consumer_release();
      item = next;
    }
    ring_.take_turn(together);
    start_mix(*item);
    ring_.pass_turn(together);
    wait_for_mix();
    ring_.consumer_release();
  }

  // An item's softmax runs under the previous one's mix and the next one's scores.
  FLA_DEVICE void visit_overlapped(int count) {
    const Item<T, kPanels>*previous = nullptr, *item = &ring_.consumer_wait();
    const auto visit = [&](auto has_previous, auto has_next) {
      const float between = before_ - item->gates.through;
      Strip logits;
      float keep[2];
      find_logits(logits, scores_, {p_.logit_scale, p_.logit_scale}, item->gates.after);
      pin(logits);
      const Item<T, kPanels>* next = has_next ? &ring_.consumer_wait() : nullptr;
      if constexpr (has_previous) start_mix(*previous);
      if constexpr (has_next) start_scores(*next);
      pin(logits);
      softmax_.exponentiate(logits, {since_[0] + between, since_[1] + between}, keep);
      pin(logits);
      if constexpr (has_next) wait_for_scores();
      if constexpr (has_previous) {
        wait_for_mix();
        ring_.consumer_release();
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
    ring_.consumer_release();
  }

  // The readers' items alternate.
  FLA_DEVICE void attend_own_block(const GlobalMatrix& queries) {
    const int others = ring_.readers() - 1;
    Operand<T> x[kPanels], y;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) read_panel(x[panel], queries, panel);
    set_queries(x);
    ring_.consumer_skip(reader_);
    const auto& first = ring_.consumer_wait();
    find_overlaps(y, x, first.heads[0]);
    carry_to_edge(x, y, first.heads[1]);
    ring_.consumer_release();

    ring_.consumer_skip(others);
    const auto& second = ring_.consumer_wait();
    start_scores(second);
    Products<T>::begin(y);
    start_product(scores_, y, second.heads[1][0]);
    Products<T>::finish(scores_, y);
    ring_.consumer_release();
    set_queries(x);

    ring_.consumer_skip(others);
    const auto& third = ring_.consumer_wait();
    const GateTerms& gates = third.gates;
    since_[0] = gates.since[strip_row(0)];
    since_[1] = gates.since[strip_row(1)];
    before_ = gates.before;
    gate_own_block(scores_, gates, p_.logit_scale);
    softmax_ = {.sum = {}, .total = {}, .maximum = {-INFINITY, -INFINITY}};
    softmax_.weigh(scores_, {1.0F, 1.0F}, {-gates.excess[strip_row(0)], -gates.excess[strip_row(1)]},
                   gates.excess);
    assign(weights_, scores_);
    start_mix(third);
    wait_for_mix();
    ring_.release_after_reads();
    ring_.consumer_skip(others - reader_);
  }

  FLA_DEVICE void finish(const TokenRange& tokens, int query_head) {
    float log_total[2];
    softmax_.finish(log_total);
    const GlobalMatrix o = p_.o.tokens(tokens, query_head);
    if constexpr (kParks) {
      ring_.sync_reader();
      write_panel(o, 0, softmax_.sum[0], parked().rounded);
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) write_panel<T>(o, panel, softmax_.sum[panel]);
    }
    if (lane_index() % 4 != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      p_.lse.tokens(tokens, query_head).store(strip_row(half), 0, log_total[half] * kLn2);
  }

  const Problem& p_;
  ItemRing<T, kPanels>& ring_;
  const int reader_;
  Operand<T> x_[kPanels], weights_;
  Strip scores_;
  Softmax<kPanels> softmax_;
  float since_[2];
  LongSum before_;
};

template <class T, int kPanels, Cover kCover>
__global__ void __launch_bounds__(kWalkThreads, resident_here(kResident<kCover>))
    attend_kernel(const __grid_constant__ Walk walk) {
  await_earlier_kernels();
  const Problem& p = walk.p;
  const Place at = p.place(walk.order.place_from_end(block_index() / p.group), kMaxReaders);
  if (at.idle()) return;
  const int query_head = at.head * p.group + block_index() % p.group;
  auto ring = make_ring<T, kPanels>(walk, min(kMaxReaders, at.blocks - at.block), kReservedBytes<T, kCover>);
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
  ring.template run<(kResident<kCover> > 1 ? 104 : kReaderRegisters<T>), kResident<kCover>>(
      load, [&](int reader) { Attention<T, kPanels, kCover>(p, ring, reader).run(at, query_head); });
}

template <class T, int kPanels, Cover kCover>
void launch_attend(const Problem& p, Stream stream) {
  launch_walk<T, kPanels>(attend_kernel<T, kPanels, kCover>, p, p.group, stream, kReservedBytes<T, kCover>,
                          kResident<kCover>);
}

// Whether the time is that of the longest walk, which is shorter with a multiprocessor to itself.
bool few_long_walks(const Problem& p) {
  const int64_t rows = p.rows() * p.group * p.sequences.tokens;
  return p.levels > 2 && rows < int64_t{4} * device_limits().multiprocessors * kMaxReaders * kBlock;
}

}  // namespace

void attend(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kPanels>(T, std::integral_constant<int, kPanels>) {
    if constexpr (!kNarrow<T, kPanels>) {
      launch_attend<T, kPanels, Cover::kTurns>(p, stream);
    } else if (few_long_walks(p)) {
      launch_attend<T, kPanels, Cover::kOwnItems>(p, stream);
    } else {
      launch_attend<T, kPanels, Cover::kOtherBlock>(p, stream);
    }
  });
}

}  // namespace fla_verify::gpu::path
