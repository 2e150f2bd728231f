// What all of PaTH attention's kernels share: the tree over a sequence's blocks, and the workspace.
//
// A node of level l is 2^l blocks of 64 tokens, aligned to that size. Its transform P is the product of its
// tokens' Householder matrices: a query, as a row x, passes it leftwards as x P, and a key rightwards as x
// P^T. Two different blocks lie in sibling nodes at exactly one level. There the queries are carried to the
// left edge of their node and the keys to the right edge of theirs, and what remains is plain attention.
#pragma once

#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"
#include "gpu/device/sequences.cuh"
#include "gpu/path_attn/gate_factor.cuh"
#include "gpu/path_attn/transfer.cuh"

namespace fla_verify::gpu::path_attention {

// Most kernels start with await_earlier_kernels(). One that needs nothing from the kernel before it awaits
// later, and so fills the multiprocessors that the other's last thread blocks leave idle. Until then it may
// use only what that kernel has awaited. It may also let the next one start, if that needs no more.
FLA_DEVICE void let_next_kernel_start() {
#ifdef FLA_WGMMA
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A running sum of gates, in parts whose differences are exact in fp32. The attention loops cannot use fp64,
// which waits for the tensor cores.
struct alignas(16) LongSum {
  float high, middle, low;  // a multiple of 2^24, an integer, and the rest

  static FLA_DEVICE LongSum of(double x) {
    const auto high = static_cast<float>(rint(x * 0x1p-24) * 0x1p24);
    const auto middle = static_cast<float>(rint(x - high));
    return {high, middle, static_cast<float>(x - high - middle)};
  }

  FLA_DEVICE float operator-(const LongSum& other) const {
    return ((high - other.high) + (middle - other.middle)) + (low - other.low);
  }
};

// A block's gates for one query head, as terms of base-2 logits. No logit takes a difference of large fp32
// sums.
struct alignas(16) GateTerms {
  float since[kBlock];      // the sum from the block's start to this token
  float excess[kBlock];     // by how much rounding raised `since`
  float after[kBlock];      // the sum over the block's later tokens
  LongSum before, through;  // the sums from the sequence's start to the block's start and to its end
};

// What the forward needs of an earlier block's gates, where it has_gate_factor.
struct alignas(16) FactoredGates {
  GateFactor after;
  LongSum through;
};

// What the backward needs of a block of queries.
struct alignas(16) QueryTerms {
  float log_total[kBlock];  // lse in base 2; +inf past the sequence's end
  float shift[kBlock];      // since - log_total
  float offset[kBlock];     // scale (dlse - do.o)
  LongSum before;
};

// Among a block's tokens, in all heads of a group: see cotangent_scaling.cuh.
struct alignas(16) LargestRows {
  float v, d_o, dlse;
};

// An array in the workspace with `width` tiles or sums in each entry.
struct TileArray {
  void* data = nullptr;
  int width = 0;

  template <class T>
  FLA_DEVICE SquareTile<T>* at(int64_t entry) const {
    return static_cast<SquareTile<T>*>(data) + entry * width;
  }
};

struct SumsArray {
  Sums* data = nullptr;
  int width = 0;

  FLA_DEVICE Sums* at(int64_t entry) const { return data + entry * width; }
};

// The first block of the sibling of the node that holds `block`.
FLA_DEVICE int sibling(int level, int block) { return (block >> level ^ 1) << level; }
FLA_DEVICE bool in_right_node(int level, int block) { return (block >> level & 1) != 0; }

// The level of the largest node that starts at a block other than the first, and of its left sibling.
FLA_DEVICE int level_at(int block) { return highest_bit(block & -block); }

// A block's number among those of all left nodes, or of all right nodes, of a level.
FLA_DEVICE int rank_on_side(int level, int block) {
  return (block >> (level + 1) << level) + (block & ((1 << level) - 1));
}

// The blocks of one sequence and key head, and the one that a thread block starts from.
struct Place {
  TokenRange whole;
  int block, blocks;
  int head, first_slot;

  FLA_DEVICE bool idle() const { return block >= blocks; }
  FLA_DEVICE TokenRange tokens(int of_block) const { return whole.part(of_block * kBlock, kBlock); }

  // Whether some query and some key lie on either side of the node that starts at block `first`.
  FLA_DEVICE bool crossed(int level, int first) const { return first > 0 && first + (1 << level) < blocks; }
};

// A call, or the share of its heads and sequences that one pass takes.
struct Problem {
  GlobalTensor q, k, v, w, beta, g, o, lse, k_cache;
  GlobalTensor d_o, dlse, dq, dk, dv, dw, dbeta, dg;
  Sequences sequences;
  int heads, group;  // H, and HQ / H
  int slots;         // for blocks, in one head
  int tiles, levels;
  float scale, logit_scale;  // the second is times log2(e)

  // By key_entry. keys.cuh defines W, U and C.
  TileArray keys, values, w_tiles, u_tiles, c_tiles;
  TileArray transforms;           // by node_entry; Fine, in rows of tiles
  TileArray carried_keys;         // by carried_entry: the keys of left nodes at their node's edge
  GateTerms* gates;               // by query_entry, as is the next
  FactoredGates* factored_gates;  // null unless they are used

  // The backward. A passed gradient is as it arrives at a level, from the levels above.
  TileArray d_outputs;  // by query_entry, as are the next three
  QueryTerms* query_terms;
  float* d_gate_sums;  // of the running sum of g
  SumsArray d_queries;
  TileArray level_queries, d_passed_queries;  // by level_entry: the queries of right nodes at their edge
  TileArray d_passed_keys;                    // by carried_entry
  SumsArray d_carried_keys, d_values, d_keys, d_w, d_u, d_transform_shares;  // by key_entry, as is the next
  LowerSums* d_c;
  TileArray d_transforms;
  LargestRows* largest;  // by key_entry; null unless the type is fp16

  // Entries of carried_keys for each slot: the left nodes of level l hold at most (blocks + 2^l) / 2 blocks.
  FLA_HOST_DEVICE int key_copies() const { return levels == 0 ? 0 : (levels + 1) / 2 + 1; }

  // A grid with one index for every `span` blocks of every key head, and what an index stands for.
  int64_t places(int span = 1) const { return sequences.chunk_slots(span * kBlock) * heads; }

  // Places come in rows, one for each head of each batch row.
  int64_t rows() const { return int64_t{heads} * (sequences.packed() ? 1 : sequences.count); }

  FLA_DEVICE Place place(int index, int span = 1) const {
    if (!sequences.packed()) {  // the same with fewer divisions; every block's work waits for this
      const int blocks = ceil_div(sequences.tokens, kBlock);
      const unsigned per_row = ceil_div<unsigned>(blocks, span), row = index / per_row;
      const auto head = static_cast<int>(row / sequences.count),
                 n = static_cast<int>(row) - head * sequences.count;
      return {sequences.sequence(n), static_cast<int>(index - row * per_row) * span, blocks, head,
              n * blocks};
    }
    const auto count = static_cast<int>(sequences.chunk_slots(span * kBlock));
    const Chunk chunk = sequences.chunk(index % count, span * kBlock);
    const int blocks = ceil_div(chunk.whole.length, kBlock);
    return {chunk.whole, chunk.tokens.length > 0 ? chunk.index * span : blocks, blocks, index / count,
            static_cast<int>(sequences.first_slot(chunk.sequence, kBlock))};
  }

  FLA_DEVICE int64_t key_entry(const Place& at, int block) const {
    return int64_t{at.head} * slots + at.first_slot + block;
  }

  FLA_DEVICE int64_t query_entry(const Place& at, int query_head, int block) const {
    return int64_t{query_head} * slots + at.first_slot + block;
  }

  FLA_DEVICE int64_t level_entry(const Place& at, int query_head, int level, int block) const {
    return (int64_t{level} * heads * group + query_head) * (slots / 2) + at.first_slot / 2 +
           rank_on_side(level, block);
  }

  FLA_DEVICE int64_t carried_entry(const Place& at, int level, int block) const {
    return key_entry(at, 0) * key_copies() + level * (at.blocks / 2) + (1 << level) / 2 +
           rank_on_side(level, block);
  }

  // Leaves come first. Another node goes by its right child's first block; with no right child it is its
  // left.
  FLA_DEVICE int64_t node_entry(const Place& at, int level, int first) const {
    while (level > 0 && first + (1 << level) / 2 >= at.blocks) --level;
    return key_entry(at, first + (1 << level) / 2) + (level > 0 ? int64_t{heads} * slots : 0);
  }
};

// Calls visit with a value of the inputs' type and with the number of tiles as a constant.
template <class Visit>
void with_tiling(const Problem& p, Visit visit) {
  with_type(p.q.dtype, [&](auto type) {
    if (p.tiles == 1) {
      visit(type, std::integral_constant<int, 1>{});
    } else {
      visit(type, std::integral_constant<int, 2>{});
    }
  });
}

// The least shared memory that each direction needs, where that is more than kLeastSharedBytes.
size_t forward_shared_bytes(const Problem& p);
size_t backward_shared_bytes(const Problem& p);

// The steps of both directions, in their order. Each file says what its kernels do.
void sum_gates(const Problem& p, Stream stream);
void prepare_keys(const Problem& p, Stream stream);
void attend(const Problem& p, Stream stream);

void find_largest_rows(const Problem& p, Stream stream);
void prepare_queries(const Problem& p, Stream stream);
void query_gradients(const Problem& p, Stream stream);
void key_gradients(const Problem& p, Stream stream);
void transform_gradients(const Problem& p, Stream stream);
void own_block_gradients(const Problem& p, Stream stream);
void factor_gradients(const Problem& p, Stream stream);
void gate_gradients(const Problem& p, Stream stream);

}  // namespace fla_verify::gpu::path_attention
