// What the kernels that walk the tree share: the items in their pipeline, and passing rows through a node.
#pragma once

#include <algorithm>

#include "gpu/path_attn/problem.cuh"
#include "gpu/path_attn/product.cuh"
#include "gpu/path_attn/walk_pipeline.cuh"

namespace fla_verify::gpu::path_attention {

// An item: two heads of a block with its terms, 64 rows of a transform, or something for each consumer.
template <class T, int kTiles>
struct Item {
  static constexpr bool kHasGateFactor = has_gate_factor(sizeof(T), kTiles);

  union {
    SquareTile<T> heads[2][kTiles];
    SquareTile<Fine<T>> transform[kTiles];
    GateTerms consumer_gates[kMaxConsumers];
  };
  union {
    GateTerms gates;
    QueryTerms queries;
    std::conditional_t<kHasGateFactor, FactoredGates, char> factored_gates;
    char keeps_tiles_aligned[(kHasGateFactor ? 2 : 1) * kTileAlignment];
  };
};

// An item as a loop over many keeps it.
template <class T, int kTiles>
struct HeldItem {
  const Item<T, kTiles>* terms;
  decltype(describe(static_cast<const SquareTile<T>*>(nullptr))) tiles;

  FLA_DEVICE HeldItem(const Item<T, kTiles>& item) : terms(&item), tiles(describe(item.heads[0])) {}

  FLA_DEVICE auto head(int which) const { return tiles + which * kTiles; }
};

// A consumer may hold two items at once.
inline constexpr int kFewestStages = 2;

template <class T, int kTiles>
using ItemPipeline = WalkPipeline<Item<T, kTiles>>;

// fp32 products are function calls, across which registers cannot be moved.
template <class T>
inline constexpr int kConsumerRegisters = std::is_same_v<T, float> ? 0 : 232;

// The order in which a grid takes its places, whose work falls along each row. The last rows are interleaved,
// so that the grid ends with short walks only. The others go one by one, which keeps their blocks in the
// cache.
struct Order {
  int first, rows, per_row;

  Order(const Problem& p, int members, int resident) {
    constexpr int64_t kWaves = 4;
    per_row = static_cast<int>(p.places(kMaxConsumers) / p.rows());
    rows = static_cast<int>(std::min(
        p.rows(), ceil_div(kWaves * resident * device_limits().multiprocessors, int64_t{per_row} * members)));
    first = static_cast<int>((p.rows() - rows) * per_row);
  }

  FLA_DEVICE int place(unsigned index) const {
    if (static_cast<int>(index) < first) return static_cast<int>(index);
    return static_cast<int>(first + (index - first) % rows * per_row + (index - first) / rows);
  }

  // For work that grows along each row.
  FLA_DEVICE int place_from_end(int index) const { return first + rows * per_row - 1 - place(index); }
};

struct Walk {
  Problem p;
  Order order;
  int stages, members;
};

struct WalkLaunch {
  int members;          // thread blocks for every kMaxConsumers blocks of each key head
  size_t reserved = 0;  // bytes of shared memory for the kernel
  int resident = 1;     // thread blocks on a multiprocessor
  int consumers = kMaxConsumers;
};

// Shared memory is the barriers, the reserved bytes, and as many stages as fit.
template <class T, int kTiles>
void launch_walk(void (*kernel)(Walk), const Problem& p, const WalkLaunch& how, Stream stream) {
  constexpr size_t kStage = sizeof(Item<T, kTiles>);
  constexpr size_t kSystemBytes = 1024;  // of each thread block; the limit already leaves out those of one
  const size_t fixed = kTileAlignment + how.reserved,
               share = (device_limits().shared_bytes - (how.resident - 1) * kSystemBytes) / how.resident;
  const size_t stages = std::clamp<size_t>((std::max(share, fixed) - fixed) / kStage, kFewestStages,
                                           PipelineBarriers::kMostStages);
  const Grid grid{p.places(kMaxConsumers) * how.members, walk_threads(how.consumers),
                  fixed + stages * kStage};
  launch(kernel, early(grid), stream,
         Walk{p, Order(p, how.members, how.resident), static_cast<int>(stages), how.members});
}

FLA_DEVICE char* reserved_memory() { return &tile_memory<char>() + kTileAlignment; }

template <class T, int kTiles>
FLA_DEVICE ItemPipeline<T, kTiles> make_pipeline(const Walk& walk, int consumers, size_t reserved = 0) {
  char* memory = &tile_memory<char>();
#ifdef FLA_WGMMA
  // By way of a shuffle, or ptxas finds this address again in every round of the loops, at 30 cycles each.
  memory = static_cast<char*>(__cvta_shared_to_generic(shuffle(shared_address(memory), 0)));
#endif
  return {*reinterpret_cast<PipelineBarriers*>(memory),
          reinterpret_cast<Item<T, kTiles>*>(memory + kTileAlignment + reserved), walk.stages, consumers};
}

// The producer sends a node's transform as kTiles items.
template <class T, int kTiles>
FLA_DEVICE void send_transform(ItemPipeline<T, kTiles>& pipeline, const Problem& p, const Place& at,
                               int level, int first) {
  const SquareTile<Fine<T>>* transform = p.transforms.at<Fine<T>>(p.node_entry(at, level, first));
  for (int row = 0; row < kTiles; ++row) {
    pipeline.copy(pipeline.producer_acquire().transform, transform + row * kTiles, kTiles);
    pipeline.producer_commit();
  }
}

// The producer sends a left node's blocks, latest first: keys, values and gates.
template <bool kFactoredGates = false, class T, int kTiles>
FLA_DEVICE void send_keys(ItemPipeline<T, kTiles>& pipeline, const Problem& p, const Place& at,
                          int query_head, int level, int first) {
  const SquareTile<T>* keys = p.carried_keys.at<T>(p.carried_entry(at, level, first));
  const SquareTile<T>* values = p.values.at<T>(p.key_entry(at, first));
  const int64_t entry = p.query_entry(at, query_head, first);
#pragma unroll 1
  for (int64_t block = (1 << level) - 1; block >= 0; --block) {
    Item<T, kTiles>& item = pipeline.producer_acquire();
    pipeline.copy(item.heads[0], keys + block * kTiles, kTiles);
    pipeline.copy(item.heads[1], values + block * kTiles, kTiles);
    if constexpr (kFactoredGates) {
      pipeline.copy(&item.factored_gates, p.factored_gates + entry + block);
    } else {
      pipeline.copy(&item.gates, p.gates + entry + block);
    }
    pipeline.producer_commit();
  }
}

// Two stages, each with 64 rows of a transform.
template <class F, int kTiles>
struct TransformRows {
  SquareTile<F> transform[kTiles];
};

template <class F, int kTiles>
using TransformStages = TransformRows<F, kTiles>[2];

// Gives pass_through the rows of one transform after another, in a block of one warpgroup. It loads one stage
// ahead, at the start of shared memory. next() returns each transform in turn, and then null.
template <class F, int kTiles, class Next>
class TransformStream {
 public:
  FLA_DEVICE explicit TransformStream(Next next) : next_(next) { start_rows(); }

  FLA_DEVICE const TransformRows<F, kTiles>& consumer_wait() {
    share_tiles();
    start_rows();
    return stage(started_);
  }

  static FLA_DEVICE void consumer_release() {}

 private:
  static FLA_DEVICE TransformRows<F, kTiles>& stage(unsigned n) {
    return tile_memory<TransformStages<F, kTiles>>()[n % 2];
  }

  FLA_DEVICE void start_rows() {
    rows_ = started_ % kTiles == 0 ? next_() : rows_ + kTiles;
    if (rows_ != nullptr) start_copy(stage(started_).transform, rows_, kTiles);
    ++started_;
  }

  Next next_;
  const SquareTile<F>* rows_ = nullptr;
  unsigned started_ = 0;
};

template <class F, int kTiles, class Next>
FLA_DEVICE TransformStream<F, kTiles, Next> stream_transforms(Next next) {
  return TransformStream<F, kTiles, Next>(next);
}

// x = rows P, or rows P^T. `source` gives the rows of P as a pipeline does.
template <bool kTransposed, class T, int kTiles, class Source>
FLA_DEVICE void pass_through(Fragment (&x)[kTiles], Operand<T> (&rows)[kTiles], Source& source) {
#pragma unroll
  for (int row = 0; row < kTiles; ++row) {
    const SquareTile<Fine<T>>* transform = source.consumer_wait().transform;
    Products<T>::begin(rows);
    if constexpr (kTransposed) {
      start_head_dots<kTiles>(x[row], rows, transform);
      Products<T>::finish(x[row], rows);
    } else {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) start_product(x[tile], rows[row], transform[tile], row > 0);
      Products<T>::finish(x, rows);
    }
    source.consumer_release();
  }
}

template <bool kTransposed, class T, int kTiles, class Source>
FLA_DEVICE void pass_through(Fragment (&x)[kTiles], Source& source) {
  Operand<Fine<T>> rows[kTiles];
  assign_tiles(rows, x);
  pass_through<kTransposed>(x, rows, source);
}

// Carries queries through a node and rounds them again. Both directions use this, and so see the same bits.
template <class T, int kTiles, class Source>
FLA_DEVICE void carry_queries(Operand<T> (&x)[kTiles], Source& source) {
  Fragment rows[kTiles];
  if constexpr (std::is_same_v<Exact<T>, T>) {
    pass_through<false>(rows, x, source);
  } else {
    assign_tiles(rows, x);
    pass_through<false, T>(rows, source);
  }
  assign_tiles(x, rows);
}

// Y = lower(Q W^T)
template <class T, int kTiles>
FLA_DEVICE void find_overlaps(Operand<T>& y, Operand<T> (&q)[kTiles], const SquareTile<T>* w) {
  Fragment overlaps;
  Products<T>::begin(q);
  start_head_dots<kTiles>(overlaps, q, w);
  Products<T>::finish(overlaps, q);
  keep_lower(overlaps, 0);
  assign(y, overlaps);
}

// Q <- Q + Y U: the queries at their block's left edge.
template <class T, int kTiles>
FLA_DEVICE void carry_to_edge(Operand<T> (&q)[kTiles], Operand<T>& y, const SquareTile<T>* u) {
  Fragment rows[kTiles];
  assign_tiles(rows, q);
  Products<T>::begin(rows, y);
  start_head_mix(rows, y, u);
  Products<T>::finish(rows, y);
  assign_tiles(q, rows);
}

// Turns the scores within a block into base-2 logits that still lack  excess_j - excess_i.
FLA_DEVICE void gate_own_block(Fragment& scores, const GateTerms& gates, float logit_scale) {
  for_each_element([&](int n, int i, int row, int column) {
    scores[n].x[i] = fmaf(scores[n].x[i], logit_scale, gates.since[row] - gates.since[column]);
  });
  keep_lower(scores, 0, -INFINITY);
}

// weights_ij <- 2^(logit_scale weights_ij + column_bias_j + row_bias_i)
FLA_DEVICE void find_weights(Fragment& weights, float logit_scale, const float (&row_bias)[2],
                             const float* column_bias) {
#pragma unroll
  for (int n = 0; n < kTileBlocks; ++n) {
    const Accumulator bias = broadcast_columns(column_bias + 16 * n);
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      weights[n].x[i] = fast_exp2(fmaf(weights[n].x[i], logit_scale, bias.x[i]) + row_bias[row_half(i)]);
    }
  }
}

struct Level {
  Problem p;
  int level;
};

// A grid with a warpgroup for each 64 x 64 part of a transform, at every `span` blocks.
struct TransformPart {
  int index, row, column;
  Place at;

  FLA_DEVICE TransformPart(const Problem& p, int span)
      : index(block_index() % (p.tiles * p.tiles)),
        row(index / p.tiles),
        column(index % p.tiles),
        at(p.place(block_index() / (p.tiles * p.tiles), span)) {}

  // With room for add_stored_product, or for several such pairs of tiles.
  template <class T>
  static Grid grid(const Problem& p, int span, int pairs = 1) {
    return early({p.places(span) * p.tiles * p.tiles, kWarpgroupSize, 2 * sizeof(SquareTile<T>) * pairs});
  }
};

// c += a b for two tiles in the workspace, by way of the start of shared memory.
template <bool kLeftTransposed, bool kTransposed, class T>
FLA_DEVICE void add_stored_product(Fragment& c, const SquareTile<T>& a, const SquareTile<T>& b) {
  SquareTile<T>* squares = &tile_memory<SquareTile<T>>();
  sync_block();
  start_copy(squares, &a);
  start_copy(squares + 1, &b);
  share_tiles();
  add_product(c, Factor<T, kLeftTransposed>{squares[0]}, Factor<T, kTransposed>{squares[1]});
}

}  // namespace fla_verify::gpu::path_attention
