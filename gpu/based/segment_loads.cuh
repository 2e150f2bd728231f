// Where a block of the segment kernels works, and how it brings the other side to shared memory.
#pragma once

#include "gpu/based/sweep.cuh"

namespace fla_verify::gpu::based_attention {

// Whether shared memory holds a whole segment of the other side, or one chunk at a time.
template <class T>
inline constexpr bool kHoldsSegment = kPiecesOf<T> < 3;

template <class T>
inline constexpr int kHeldChunks = kHoldsSegment<T> ? kSegmentOf<T> / kChunk : 1;

template <class T>
struct SegmentShared {
  SwizzledTile<Bf16, kFeatures> state[kPiecesOf<T>];
  Others<kPiecesOf<T>, kHeldChunks<T>> others;
  Moments moments;
};

struct SegmentParams {
  Sweep sweep;
  Own own;
  int heads;   // on the own side
  int splits;  // blocks for each (segment, head): tiles in the output pass, else 1 or the segment's chunks
};

template <class T, Pass kPass>
class Place {
 public:
  static constexpr bool kReverse = kPass == Pass::kKeyGradients;
  static constexpr bool kPulls = kPass != Pass::kOutput;

  Chunk segment;
  int head, first_chunk, end_chunk, first_tile, end_tile, members;
  bool has_state;

  FLA_DEVICE explicit Place(const SegmentParams& p) : p_(p) {
    const int splits = p.splits, split = block_index() % splits, item = block_index() / splits;
    head = item % p.heads;
    segment = p.sweep.sequences.chunk(item / p.heads, kSegmentOf<T>);
    const int chunks = ceil_div(segment.tokens.length, kChunk);
    const bool one_chunk = kPulls && splits > 1;
    first_chunk = one_chunk ? split : 0;
    end_chunk = one_chunk ? min(split + 1, chunks) : chunks;
    first_tile = kPulls ? 0 : split;
    end_tile = kPulls ? p.sweep.tiles : first_tile + 1;
    members = kReverse ? p.sweep.group : 1;
    has_state =
        kReverse ? segment.index + 1 < ceil_div(segment.whole.length, kSegmentOf<T>) : segment.index > 0;
  }

  // The chunks of the other side that a chunk is paired with.
  FLA_DEVICE int first_other(int chunk) const { return kReverse ? chunk : 0; }
  FLA_DEVICE int end_other(int chunk) const {
    return kReverse ? ceil_div(segment.tokens.length, kChunk) : chunk + 1;
  }

  // One tile of values, of one member of the head's group, from chunk `first` on. The state covers all
  // members.
  FLA_DEVICE void load_other_side(SegmentShared<T>& shared, int tile, int member, int first,
                                  bool with_state) const {
    constexpr int kChunks = kHeldChunks<T>, kTokens = kChunks * kChunk;
    const int origin = kHoldsSegment<T> ? 0 : first,
              end = kHoldsSegment<T> ? end_other(end_chunk - 1) : first + 1;
    const int row = warp_index() * 16;
    const TokenRange tokens =
        kHoldsSegment<T> ? segment.tokens : segment.tokens.part(origin * kChunk, kTokens);
    const auto other = [&](const GlobalTensor& tensor) {
      return tokens_as<T>(tensor, tokens, other_head(member));
    };
    Pieces<kPiecesOf<T>> y[kChunks][1];
    Weights weights[ceil_div(kTokens, kWarpgroupSize)] = {};
#pragma unroll
    for (int c = 0; c < kChunks; ++c) load_pieces<T>(y[c], other(p_.sweep.other), c * kChunk + row, 0);
#pragma unroll
    for (int token = 0; kReverse && token < kTokens; token += kWarpgroupSize) {
      if (token + thread_index() >= tokens.length) continue;
      weights[token / kWarpgroupSize] =
          p_.sweep.weights_of(tokens, other_head(member))[token + thread_index()];
    }

    sync_block();
    if (has_state && with_state) load_state(shared, tile);
    load_tiles<T>(shared.others.w, other(p_.sweep.other_values).from(0, tile * kTileWidth),
                  (first - origin) * kChunk, (end - first) * kChunk);
    commit_copies();
#pragma unroll
    for (int c = 0; c < kChunks; ++c) store_pieces<true>(shared.others.y, c * kChannels, row, y[c][0]);
#pragma unroll
    for (int token = 0; kReverse && token < kTokens; token += kWarpgroupSize) {
      if (kTokens < kWarpgroupSize && thread_index() >= kTokens) break;
      shared.others.r[token + thread_index()] = weights[token / kWarpgroupSize].r;
      shared.others.e[token + thread_index()] = weights[token / kWarpgroupSize].e;
    }
    wait_copies();
    publish_tiles();
    sync_block();
  }

 private:
  FLA_DEVICE int other_head(int member) const {
    return kReverse ? head * p_.sweep.group + member : head / p_.sweep.group;
  }

  FLA_DEVICE const State<kPiecesOf<T>>& state(int tile) const {
    return p_.sweep.template state<T>(segment.whole, segment.index + (kReverse ? 1 : 0),
                                      kReverse ? head : other_head(0), tile);
  }

  FLA_DEVICE void load_state(SegmentShared<T>& shared, int tile) const {
    const State<kPiecesOf<T>>& source = state(tile);
#pragma unroll
    for (int p = 0; p < kPiecesOf<T>; ++p) {
      TileStream<Bf16>(dense_matrix(source.values[p], kFeatures, kTileWidth, kTileWidth))
          .load(reinterpret_cast<SwizzledTile<Bf16, kFeatures>(&)[1]>(shared.state[p]), 0);
    }
    const int byte = 16 * thread_index();
    if (byte < int{sizeof(Moments)}) {
      copy_async(reinterpret_cast<char*>(&shared.moments) + byte,
                 reinterpret_cast<const char*>(&source.moments) + byte);
    }
  }

  const SegmentParams& p_;
};

}  // namespace fla_verify::gpu::based_attention
