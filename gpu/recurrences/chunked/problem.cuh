// The one problem that every chunked recurrence reduces to, and the kernels that solve it.
//
// A memory M of Y x X maps addresses x to contents y. Each token decays M's columns, then corrects it:
//
//   M <- M diag(exp g)        u = beta (y - M x), or just y in a linear rule        M <- M + u x^T
//
// After each token M can be read along either axis: M a for a probe a as wide as x, and M^T b for a probe b
// as wide as y. One reading is the operator's output. The other, probed by the output's cotangent, is dq:
//
//                  x   y   M     a    scale M a    b    scale M^T b
//   Oja            v   k   S     do   dq           q    o
//   the others     k   v   S^T   q    o            do   dq
//
// Either way the loss is scale sum_t b^T M a, so the two families share their whole backward too.
//
// With a chunk's tokens as rows, G the running sum of its gates, X+ = X exp(G), X~ = X exp(G_last - G),
// Z = A exp(G), and scores(A, X)_ij = sum_c A_ic X_jc exp(G_ic - G_jc):
//
//   factors       T = (I + strict_lower(beta scores(X, X)))^-1           W = lower(scores(A, X))
//   scan          U = T beta (Y - X+ M^T)                                M <- M exp(G_last) + U^T X~
//   along x       scale (Z M^T + W U)
//   along y       see readout.cuh; its weights are P = scale lower(B U^T)
//   reverse scan  D = T^T (scale W^T B + X~ dM^T)         dM <- dM exp(G_last) + scale B^T Z - (beta D)^T X+
//   gradients     see gradients.cu
//
// Only the scans go from chunk to chunk. Rows of M never meet, so they split along Y exactly.
#pragma once

#include "gpu/device/decay.cuh"
#include "gpu/device/scaling.cuh"
#include "gpu/recurrences/chunked/gates.cuh"
#include "gpu/recurrences/chunked/norms.cuh"
#include "gpu/recurrences/preprocess/slots.cuh"

namespace fla_verify::gpu::chunked {

struct Solver {
  Triangle inverse;  // T
  float beta[kChunk];
};

// One tile of 64 channels.
struct Addresses {
  Square read, write;   // X+ and X~, as [channel, token]
  float decay[kChunk];  // exp(G_last)
};

// With one gate for a whole head, decays and norms scale tokens and not operands. The scans then take x and a
// as they are given, and these factors make X+, X~ and Z of them.
struct alignas(16) TokenFactors {
  enum Use { kRead, kWrite, kProbe };
  float of[3][kChunk];
  float decay;  // exp(G_last)
};

// From the gradients of a token's log decay and beta to those of the gate, A_log and beta that were given.
struct alignas(16) TokenSlopes {
  enum Input { kGate, kLogRate, kBeta };
  float of[3][kChunk];
};

// What the gradients need of such gates, and of beta.
struct alignas(16) TokenGates {
  GateSums gates;
  float beta[kChunk];

  // A block of the decays from token to token, with zeros above the diagonal.
  FLA_DEVICE Accumulator decays(int row, int column) const {
    Accumulator block;
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      const int i = 16 * row + Accumulator::row(e), j = 16 * column + Accumulator::column(e);
      const float decay = gates.decay(i, j);
      block.x[e] = j <= i ? decay : 0.0F;
    }
    return block;
  }
};

// Of 16 rows of a trace in fp16. After unify_scaling, a record's first holds for all its rows.
struct alignas(16) TraceScaling {
  float tokens = 1.0F, memory = 1.0F;
};

// What a scan leaves for each chunk.
struct Trace {
  Square* tokens;               // [record, y tile]: U or D, as [y, token]
  Square* memories;             // [record, x tile, y tile]: M before the chunk or dM after it, as [y, x]
  TraceScaling* scale_factors;  // [record, y tile, row of blocks]; null in bf16

  FLA_DEVICE TraceScaling* scaling_of(int64_t record, int y_tiles) const {
    return scale_factors + record * y_tiles * kSide;
  }
};

// How the scans cut long sequences: see segments.cuh.
struct Segments {
  int length;              // in tokens, a whole number of chunks
  int cuts;                // the most that there can be, in all sequences together
  GlobalTensor summaries;  // [segment, head, Y + X, X] in fp32; absent if there are no cuts
};

// Whether a scan is fused with its factors, the reading along y or the gradients: see schedule.cuh.
struct Fusion {
  bool certain;
  int* chosen;  // by the device, from packed sequences' lengths; null if the host knows

  bool possible() const { return certain || chosen != nullptr; }
  FLA_DEVICE bool on() const { return chosen == nullptr ? certain : *chosen != 0; }
};

// A tensor whose heads each serve `group` of the problem's.
struct Grouped {
  GlobalTensor tensor;
  int group = 1;
  bool normalized = false;  // whether it is q or k, and has an l2 norm
};

// A record is one chunk slot of one head. Every buffer is an array of them.
struct Problem {
  Sequences sequences;
  StateSlots slots;
  int heads;
  int x_tiles;  // of 64 channels
  int y_tiles;
  int y_blocks;   // of 16 channels
  bool corrects;  // false in a linear rule, which has no T and no beta
  bool forward_only;
  float scale;
  BetaRule beta_rule;
  GateRule gate_rule;
  bool pulls_through_norms;  // whether the gradient kernel does, or leaves it to a later pass

  Grouped x, y, a, b;
  GlobalTensor gates, beta;
  GlobalTensor along_x, along_y;       // the readings, scale M a and scale M^T b
  GlobalTensor first, last;            // M where a scan starts and ends, or dM
  GlobalTensor dx, dy, dgates, dbeta;  // by token, dx and along_y are summed over x's group

  Checkpoints checkpoints;
  GlobalTensor at_intervals, near_offsets;  // M at the checkpoints; for an offset, before its chunk

  Segments segments;
  Fusion fusion;
  int *order, *choice;    // the sequences from the longest down, or null; memory for the fusion's choice
  Norms* norms;           // null unless a kernel after the factors needs them
  float2* gate_partials;  // for raw gates: see sum_gate_partials
  Solver* solvers;
  TokenFactors* token_factors;    // null unless the gates are factored by token
  TokenGates* token_gates;        // likewise, and null if no backward follows
  TokenSlopes* token_slopes;      // likewise
  TokenSlopes* token_partials;    // the sums that those multiply, between the passes over a wide x
  Addresses* addresses;           // [record, x tile]; null if they are
  Square* decayed;                // Z as [channel, token], likewise
  Triangle* x_weights;            // W
  float* x_weight_scale_factors;  // W's; null in bf16
  Trace forward, reverse;         // the forward's may be null if nothing reads it

  int64_t records() const { return sequences.chunk_slots(kChunk) * heads; }
  int64_t record_groups() const { return records() / x.group; }
  int64_t scan_blocks() const { return (int64_t{segments.cuts} + sequences.count) * heads; }
  bool is_bf16() const { return x.tensor.dtype == DType::kBf16; }
  FLA_HOST_DEVICE int x_heads() const { return heads / x.group; }
  FLA_DEVICE int blocks_in(int y_tile) const { return min(y_blocks - kSide * y_tile, int{kSide}); }

  template <class T>
  FLA_DEVICE float x_weight_scale_factor(int64_t record) const {
    return kNeedsScaling<T> && x_weights != nullptr ? x_weight_scale_factors[record] : 1.0F;
  }
  template <class T>
  FLA_DEVICE TraceScaling forward_scaling(int64_t record) const {
    return kNeedsScaling<T> ? *forward.scaling_of(record, y_tiles) : TraceScaling{};
  }
};

// The record that a block of a chunk-parallel kernel works on. Whole warps construct it, as they do a
// RecordGroup.
struct Record {
  int64_t index;
  int head;
  Chunk chunk;

  explicit FLA_DEVICE Record(const Problem& p, int number = block_index())
      : index(number), head(number % p.heads), chunk(p.sequences.chunk_of_warp(number / p.heads, kChunk)) {}

  FLA_DEVICE bool idle() const { return chunk.tokens.length == 0; }

  // This chunk of a tensor whose heads each serve `group`. Pinned, or every tensor's address would wait in
  // registers.
  FLA_DEVICE TileCoord place(int tile, int group = 1) const {
    const TokenRange tokens{pinned(chunk.tokens.batch), pinned(chunk.tokens.begin), chunk.tokens.length};
    return {tokens, pinned(group == 1 ? head : head / group), tile};
  }
  FLA_DEVICE GlobalMatrix of(const GlobalTensor& tensor, int tile = 0) const {
    return place(tile).in(tensor);
  }
  FLA_DEVICE TileGates gates(const Problem& p, const ChannelGates& parameters, int tile) const {
    return {p.gates, p.gate_rule, parameters, tile, chunk.tokens.length};
  }
};

// With gates by token, the records of one chunk whose heads share their x and a.
struct RecordGroup {
  int slot, x_head;
  TokenRange tokens;

  FLA_DEVICE RecordGroup(const Problem& p, int number)
      : slot(number / p.x_heads()),
        x_head(number % p.x_heads()),
        tokens(p.sequences.chunk_of_warp(slot, kChunk).tokens) {}

  FLA_DEVICE bool idle() const { return tokens.length == 0; }
  FLA_DEVICE int head(const Problem& p, int member) const { return x_head * p.x.group + member; }
  FLA_DEVICE int64_t record(const Problem& p, int member) const {
    return int64_t{slot} * p.heads + head(p, member);
  }

  // This chunk of a tensor with x's heads, from one tile on.
  FLA_DEVICE GlobalMatrix of(const GlobalTensor& tensor, int tile) const {
    return tensor.tokens(tokens, x_head).from(0, kChunk * tile);
  }
};

void factor_addresses(const Problem& problem, Stream stream);   // T, X+ and X~
void factor_probes(const Problem& problem, Stream stream);      // W and Z
void factor_by_channel(const Problem& problem, Stream stream);  // both of those
void factor_by_token(const Problem& problem, Stream stream);    // T, W and the tokens' factors

// Both scans follow chain_segments: see segments.cuh. This one also gives along_x, if W is there by then.
void scan_forward(const Problem& problem, Stream stream);

// The two are fused where that pays. They do nothing if the problem's fusion, with the factors, is on.
void scan_and_read_along_y(Problem problem, Stream stream);

void scan_reverse(const Problem& problem, Stream stream);
void unify_scaling(const Problem& problem, const Trace& trace,
                   Stream stream);  // between a scan and its consumers
void read_along_x(const Problem& problem, Stream stream);
void read_along_y(const Problem& problem, Stream stream);

// These also give whichever reading is present.
void find_gradients(const Problem& problem, Stream stream);
void find_gradients_by_token(const Problem& problem, bool rounds_each_head, Stream stream);

}  // namespace fla_verify::gpu::chunked
