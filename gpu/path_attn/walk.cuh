// What the kernels that walk the tree share: the items in their ring, and passing rows through a node.
#pragma once

#include <algorithm>

#include "gpu/path_attn/problem.cuh"
#include "gpu/path_attn/product.cuh"
#include "gpu/path_attn/ring.cuh"

namespace fla_verify::gpu::path {

// An item: two heads of a block with its terms, or 64 rows of a transform.
template <class T, int kPanels>
struct Item {
  union {
    Sheet<T> heads[2][kPanels];
    Sheet<Fine<T>> transform[kPanels];
  };
  union {
    GateTerms gates;
    QueryTerms queries;
    char keeps_sheets_aligned[kSheetAlignment];
  };
};

// Whether the forward works on three items at once. Only narrow 16-bit heads leave the registers for it.
template <class T, int kPanels>
inline constexpr bool kOverlapsItems = sizeof(T) == 2 && kPanels == 1;

template <class T, int kPanels>
inline constexpr int kFewestStages = kOverlapsItems<T, kPanels> ? 3 : 2;

template <class T, int kPanels>
using ItemRing = Ring<Item<T, kPanels>, kFewestStages<T, kPanels>>;

// fp32 products are function calls, across which registers cannot be moved.
template <class T>
inline constexpr int kReaderRegisters = std::is_same_v<T, float> ? 0 : 232;

struct Walk {
  Problem p;
  int level, stages;
};

// Shared memory is the signals, `reserved` bytes for the kernel, and as many stages as fit.
template <class T, int kPanels>
void launch_walk(void (*kernel)(Walk), int64_t blocks, const Problem& p, int level, Stream stream,
                 size_t reserved = 0) {
  if (blocks == 0) return;
  constexpr size_t kStage = sizeof(Item<T, kPanels>);
  const size_t fixed = sizeof(RingSignals) + reserved, limit = std::max(device_limits().shared_bytes, fixed);
  const size_t stages = std::clamp<size_t>((limit - fixed) / kStage, kFewestStages<T, kPanels>, kMaxStages);
  launch(kernel, early({blocks, kRingThreads, fixed + stages * kStage}), stream,
         Walk{p, level, static_cast<int>(stages)});
}

FLA_DEVICE char* reserved_memory() { return reinterpret_cast<char*>(&panel_memory<RingSignals>() + 1); }

template <class T, int kPanels>
FLA_DEVICE ItemRing<T, kPanels> make_ring(const Walk& walk, int readers, size_t reserved = 0) {
  return {panel_memory<RingSignals>(), reinterpret_cast<Item<T, kPanels>*>(reserved_memory() + reserved),
          walk.stages, readers};
}

// The loader sends a node's transform as kPanels items.
template <class T, int kPanels>
FLA_DEVICE void send_transform(ItemRing<T, kPanels>& ring, const Problem& p, const Place& at, int level,
                               int first) {
  const Sheet<Fine<T>>* transform = p.transforms.at<Fine<T>>(p.node_entry(at, level, first));
  for (int row = 0; row < kPanels; ++row) {
    ring.copy(ring.claim().transform, transform + row * kPanels, kPanels);
    ring.send();
  }
}

// The loader sends a left node's blocks, latest first: keys, values and gates.
template <class T, int kPanels>
FLA_DEVICE void send_keys(ItemRing<T, kPanels>& ring, const Problem& p, const Place& at, int query_head,
                          int level, int first) {
  const Sheet<T>* keys = p.carried_keys.at<T>(p.carried_entry(at, level, first));
  const Sheet<T>* values = p.values.at<T>(p.key_entry(at, first));
  const GateTerms* gates = p.gates + p.query_entry(at, query_head, first);
#pragma unroll 1
  for (int64_t block = (1 << level) - 1; block >= 0; --block) {
    Item<T, kPanels>& item = ring.claim();
    ring.copy(item.heads[0], keys + block * kPanels, kPanels);
    ring.copy(item.heads[1], values + block * kPanels, kPanels);
    ring.copy(&item.gates, gates + block);
    ring.send();
  }
}

// The attention loop over the next `count` items. For each, `step` forms scores on the tensor cores, weighs
// them, and mixes the item's rows into its sums. One turn covers an item's mix and the next item's scores;
// without kSpareRegisters the second waits for the first.
template <bool kSpareRegisters, class T, int kPanels, class Step>
FLA_DEVICE void visit_blocks(ItemRing<T, kPanels>& ring, int count, bool together, Step& step) {
  const Item<T, kPanels>* item = &ring.acquire();
  ring.take_turn(together);
  step.start_scores(*item);
  ring.pass_turn(together);
  step.wait_for_scores();
#pragma unroll 1
  while (true) {
    step.weigh(*item);
    if (--count == 0) break;
    const Item<T, kPanels>* next = &ring.acquire();
    ring.take_turn(together);
    step.start_mix(*item);
    if constexpr (!kSpareRegisters) step.wait_for_mix();
    step.start_scores(*next);
    ring.pass_turn(together);
    if constexpr (kSpareRegisters) step.wait_for_mix();
    step.wait_for_scores();
    ring.release();
    item = next;
  }
  ring.take_turn(together);
  step.start_mix(*item);
  ring.pass_turn(together);
  step.wait_for_mix();
  ring.release();
}

// x <- x P, or x P^T. `source` gives the rows of P as a ring does.
template <bool kTransposed, class T, int kPanels, class Source>
FLA_DEVICE void pass_through(Strip (&x)[kPanels], Source& source) {
  Operand<Fine<T>> rows[kPanels];
  assign_panels(rows, x);
#pragma unroll
  for (int row = 0; row < kPanels; ++row) {
    const Sheet<Fine<T>>* transform = source.acquire().transform;
    Products<T>::begin(rows);
    if constexpr (kTransposed) {
      start_head_dots<kPanels>(x[row], rows, transform);
      Products<T>::finish(x[row], rows);
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        start_product(x[panel], rows[row], transform[panel], row > 0);
      Products<T>::finish(x, rows);
    }
    source.release();
  }
}

// Carries queries through a node and rounds them again. Both directions use this, and so see the same bits.
template <class T, int kPanels>
FLA_DEVICE void carry_queries(Operand<T> (&x)[kPanels], ItemRing<T, kPanels>& ring) {
  Strip rows[kPanels];
  assign_panels(rows, x);
  pass_through<false, T>(rows, ring);
  assign_panels(x, rows);
}

// Y = lower(Q W^T)
template <class T, int kPanels>
FLA_DEVICE void find_overlaps(Operand<T>& y, Operand<T> (&q)[kPanels], const Sheet<T>* w) {
  Strip overlaps;
  Products<T>::begin(q);
  start_head_dots<kPanels>(overlaps, q, w);
  Products<T>::finish(overlaps, q);
  keep_lower(overlaps, 0);
  assign(y, overlaps);
}

// Q <- Q + Y U: the queries at their block's left edge.
template <class T, int kPanels>
FLA_DEVICE void carry_to_edge(Operand<T> (&q)[kPanels], Operand<T>& y, const Sheet<T>* u) {
  Strip rows[kPanels];
  assign_panels(rows, q);
  Products<T>::begin(rows, y);
  start_head_mix(rows, y, u);
  Products<T>::finish(rows, y);
  assign_panels(q, rows);
}

// Turns the scores within a block into base-2 logits that still lack  excess_j - excess_i.
FLA_DEVICE void gate_own_block(Strip& scores, const GateTerms& gates, float logit_scale) {
  for_each_element([&](int n, int i, int row, int column) {
    scores[n].x[i] = fmaf(scores[n].x[i], logit_scale, gates.since[row] - gates.since[column]);
  });
  keep_lower(scores, 0, -INFINITY);
}

// weights_ij <- 2^(logit_scale weights_ij + column_bias_j + row_bias_i)
FLA_DEVICE void find_weights(Strip& weights, float logit_scale, const float (&row_bias)[2],
                             const float* column_bias) {
#pragma unroll
  for (int n = 0; n < kPanelBlocks; ++n) {
    const Accumulator bias = broadcast_columns(column_bias + 16 * n);
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      weights[n].x[i] = fast_exp2(fmaf(weights[n].x[i], logit_scale, bias.x[i]) + row_bias[row_half(i)]);
    }
  }
}

// A grid with a warpgroup for each 64 x 64 part of a transform, at every `span` blocks.
struct TransformPart {
  int index, row, column;
  Place at;

  FLA_DEVICE TransformPart(const Problem& p, int span)
      : index(block_index() % (p.panels * p.panels)),
        row(index / p.panels),
        column(index % p.panels),
        at(p.place(block_index() / (p.panels * p.panels), span)) {}

  // With room for add_stored_product, or for several such pairs of sheets.
  template <class T>
  static Grid grid(const Problem& p, int span, int pairs = 1) {
    return early({p.places(span) * p.panels * p.panels, kWarpgroupSize, 2 * sizeof(Sheet<T>) * pairs});
  }
};

// c += a b for two sheets in the workspace, by way of the start of shared memory.
template <bool kLeftTransposed, bool kTransposed, class T>
FLA_DEVICE void add_stored_product(Strip& c, const Sheet<T>& a, const Sheet<T>& b) {
  Sheet<T>* sheets = &panel_memory<Sheet<T>>();
  sync_block();
  start_copy(sheets, &a);
  start_copy(sheets + 1, &b);
  share_sheets();
  add_product(c, Factor<T, kLeftTransposed>{sheets[0]}, Factor<T, kTransposed>{sheets[1]});
}

// Neighbouring blocks can share a ring when they share a node.
FLA_HOST_DEVICE int readers_at(int level) { return level == 0 ? 1 : kMaxReaders; }

}  // namespace fla_verify::gpu::path
