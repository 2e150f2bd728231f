// Where a block of the segment kernels works, and how it brings the other side to shared memory.
#pragma once

#include "gpu/based/sweep.cuh"

namespace fla_verify::gpu::taylor {

template <class T>
struct SegmentShared {
  Panel<Bf16, kSegmentOf<T>> w[kPiecesOf<T>];
  Panel<Bf16, kFeatures> state[kPiecesOf<T>];
  Panel<Bf16, kSegmentOf<T> / kChunk * kChannels> y[kPiecesOf<T>];  // transposed; 16 rows for each chunk
  float extra[kFeatures];
  float r[kSegmentOf<T>], e[kSegmentOf<T>];  // in reverse
};

struct SegmentParams {
  Sweep sweep;
  Own own;
  int heads;   // on the own side
  int splits;  // blocks for each (segment, head): tiles in the output pass, else 1 or the segment's chunks
};

// kPlain says that K = 16 and V = 64, that every row is vectorized, and that nothing is summed over heads.
// Without that knowledge, addresses and edge checks take more instructions than the arithmetic does.
template <class T, Pass kPass, bool kPlain>
class Place {
 public:
  static constexpr bool kReverse = kPass == Pass::kKeyGradients;
  static constexpr bool kPulls = kPass != Pass::kOutput;

  Chunk segment;
  int head, first_chunk, end_chunk, first_tile, end_tile, members;
  bool has_state;

  FLA_DEVICE explicit Place(const SegmentParams& p) : p_(p) {
    const int splits = kPlain ? 1 : p.splits, split = block_index() % splits, item = block_index() / splits;
    head = item % p.heads;
    segment = p.sweep.sequences.chunk(item / p.heads, kSegmentOf<T>);
    const int chunks = ceil_div(segment.tokens.length, kChunk);
    const bool one_chunk = kPulls && splits > 1;
    first_chunk = one_chunk ? split : 0;
    end_chunk = one_chunk ? min(split + 1, chunks) : chunks;
    first_tile = kPulls ? 0 : split;
    end_tile = kPulls && !kPlain ? p.sweep.tiles : first_tile + 1;
    members = kReverse && !kPlain ? p.sweep.group : 1;
    has_state =
        kReverse ? segment.index + 1 < ceil_div(segment.whole.length, kSegmentOf<T>) : segment.index > 0;
  }

  // The segment's tokens of one head, in a tensor of K channels, of V channels, or of one fp32 number.
  FLA_DEVICE GlobalMatrix keys(const GlobalTensor& tensor, int of_head) const {
    return view(tensor, of_head, kChannels);
  }
  FLA_DEVICE GlobalMatrix values(const GlobalTensor& tensor, int of_head) const {
    return view(tensor, of_head, kPanelWidth);
  }
  FLA_DEVICE GlobalMatrix scalars(const GlobalTensor& tensor) const {
    GlobalMatrix matrix = tensor.tokens(segment.tokens, head);
    matrix.dtype = DType::kFp32;
    return matrix;
  }

  // The chunks of the other side that a chunk is paired with.
  FLA_DEVICE int first_other(int chunk) const { return kReverse ? chunk : 0; }
  FLA_DEVICE int end_other(int chunk) const {
    return kReverse ? ceil_div(segment.tokens.length, kChunk) : chunk + 1;
  }

  // One tile of values, of one member of the head's group. The state covers all members, and comes with the
  // first.
  FLA_DEVICE void load_other_side(SegmentShared<T>& shared, int tile, int member) const {
    constexpr int kChunks = kSegmentOf<T> / kChunk;
    const int first = first_other(first_chunk), end = end_other(end_chunk - 1), row = warp_index() * 16;
    Pieces<kPiecesOf<T>> y[kChunks][1];
    Weights weights[kSegmentOf<T> / kWarpgroupSize] = {};
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      load_pieces<T>(y[c], keys(p_.sweep.other, other_head(member)), c * kChunk + row, 0);
#pragma unroll
    for (int token = 0; kReverse && token < kSegmentOf<T>; token += kWarpgroupSize) {
      if (token + thread_index() >= segment.tokens.length) continue;
      weights[token / kWarpgroupSize] =
          p_.sweep.weights_of(segment.tokens, other_head(member))[token + thread_index()];
    }

    if (!kPlain) sync_block();
    if (has_state && member == 0) load_state(shared, tile);
    load_panels<T>(shared.w, values(p_.sweep.other_values, other_head(member)).from(0, tile * kPanelWidth),
                   first * kChunk, (end - first) * kChunk);
    commit_copies();
#pragma unroll
    for (int c = 0; c < kChunks; ++c) store_pieces<true>(shared.y, c * kChannels, row, y[c][0]);
#pragma unroll
    for (int token = 0; kReverse && token < kSegmentOf<T>; token += kWarpgroupSize) {
      shared.r[token + thread_index()] = weights[token / kWarpgroupSize].r;
      shared.e[token + thread_index()] = weights[token / kWarpgroupSize].e;
    }
    wait_copies();
    publish_panels();
    sync_block();
  }

 private:
  FLA_DEVICE int other_head(int member) const {
    return kReverse ? head * p_.sweep.group + member : head / p_.sweep.group;
  }

  FLA_DEVICE GlobalMatrix view(const GlobalTensor& tensor, int of_head, int plain_width) const {
    GlobalTensor known = tensor;
    known.dtype = kDTypeOf<T>;
    if constexpr (kPlain) {
      known.vectorized = true;
      known.strides[3] = 1;
      known.columns = plain_width;
    }
    return known.tokens(segment.tokens, of_head);
  }

  FLA_DEVICE const State<kPiecesOf<T>>& state(int tile) const {
    return p_.sweep.template state<T>(segment.whole, segment.index + (kReverse ? 1 : 0),
                                      kReverse ? head : other_head(0), tile);
  }

  FLA_DEVICE void load_state(SegmentShared<T>& shared, int tile) const {
    const State<kPiecesOf<T>>& source = state(tile);
#pragma unroll
    for (int p = 0; p < kPiecesOf<T>; ++p) {
      PanelStream<Bf16>(dense_matrix(source.values[p], kFeatures, kPanelWidth, kPanelWidth))
          .load(reinterpret_cast<Panel<Bf16, kFeatures>(&)[1]>(shared.state[p]), 0);
    }
    if (4 * thread_index() < kFeatures)
      copy_async(shared.extra + 4 * thread_index(), source.extra + 4 * thread_index());
  }

  const SegmentParams& p_;
};

}  // namespace fla_verify::gpu::taylor
