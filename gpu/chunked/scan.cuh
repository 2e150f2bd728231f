// The part of a chunked delta rule that does not depend on how the memory is read out.
//
// A memory M of Y x X maps addresses x to contents y. Each token decays M's columns, then corrects it:
//
//   M <- M diag(exp g)        u = beta (y - M x)        M <- M + u x^T
//
// Oja's rule has x = v, y = k and M = S; the delta rules have x = k, y = v and M = S^T. With a chunk's tokens
// as rows, G the running sum of its gates, X+ = X exp(G) and X~ = X exp(G_last - G):
//
//   T = (I + strict_lower(beta scores(X, X)))^-1       scores(A, B)_ij = sum_c A_ic B_jc exp(G_ic - G_jc)
//   U = T beta (Y - X+ M^T)
//   M <- M exp(G_last) + U^T X~
//
// If the read-out adds scale W^T Q to U's cotangent and scale Q^T Z to M's, the reverse scan is
//
//   D = T^T (scale W^T Q + X~ dM^T)                    the cotangent of beta (Y - X+ M^T)
//   dM <- dM exp(G_last) + scale Q^T Z - (beta D)^T X+
//
// Rows of M never meet, so a scan splits along Y exactly.
#pragma once

#include "gpu/chunked/blocks.cuh"
#include "gpu/core/check.h"
#include "gpu/recurrent/tokens.cuh"

namespace fla_verify::gpu::chunked {

// The sizes of a call. A record is one chunk slot of one head, and the unit of every buffer below.
struct Geometry {
  Sequences sequences;
  int heads;
  int x_panels;  // of 64 channels: 1, 2 or 4
  int y_panels;
  int y_blocks;  // of 16; those beyond it in the last panel are never written

  Geometry(const Sequences& all, int head_count, int x_size, int y_size)
      : sequences(all),
        heads(head_count),
        x_panels(x_size > 2 * kChunk ? 4 : ceil_div(x_size, kChunk)),
        y_panels(ceil_div(y_size, kChunk)),
        y_blocks(ceil_div(y_size, 16)) {}

  int64_t records() const { return sequences.chunk_slots(kChunk) * heads; }
  FLA_DEVICE int blocks_in(int y_panel) const { return min(y_blocks - kSide * y_panel, int{kSide}); }
};

struct Solver {
  Triangle inverse;  // T
  float beta[kChunk];
};

struct Addresses {
  Square read, write;   // X+ and X~, as [channel, token]
  float decay[kChunk];  // exp(G_last)
};

// What depends on x, g and beta alone.
struct Factors {
  Solver* solvers;       // [record]
  Addresses* addresses;  // [record, x panel]

  Factors(Arena& arena, const Geometry& size)
      : solvers(arena.take<Solver>(size.records())),
        addresses(arena.take<Addresses>(size.records() * size.x_panels)) {}
};

// What one direction leaves for each chunk.
struct Trace {
  Square* tokens;     // [record, y panel]: U or D, as [y, token]
  Square* memories;   // [record, x panel, y panel]: M before the chunk or dM after it, as [y, x]
  Triangle* weights;  // [record]: the read-out's own weights, or W

  Trace(Arena& arena, const Geometry& size)
      : tokens(arena.take<Square>(size.records() * size.y_panels)),
        memories(arena.take<Square>(size.records() * size.x_panels * size.y_panels)),
        weights(arena.take<Triangle>(size.records())) {}
};

// The record that a block of a chunk-parallel kernel works on.
struct Record {
  int64_t index;
  int head;
  Chunk chunk;

  explicit FLA_DEVICE Record(const Geometry& size, int number = block_index())
      : index(number), head(number % size.heads), chunk(size.sequences.chunk(number / size.heads, kChunk)) {}

  FLA_DEVICE bool idle() const { return chunk.tokens.length == 0; }

  // This chunk of a tensor whose heads each serve `group` of the call's, from one panel on.
  FLA_DEVICE GlobalMatrix of(const GlobalTensor& tensor, int panel = 0, int group = 1) const {
    return tensor.tokens(chunk.tokens, head / group).from(0, kChunk * panel);
  }
};

struct FactorParams {
  Geometry size;
  GlobalTensor x, gates, beta;
  BetaRule beta_rule;
  Factors factors;
  // For the backward only.
  GlobalTensor cotangent;
  Square* decayed;    // [record, x panel]: Z = cotangent exp(G), as [channel, token]
  Triangle* weights;  // W = lower(scores(cotangent, X))
};

void compute_factors(const FactorParams& params, Stream stream);
void compute_cotangent_factors(const FactorParams& params, Stream stream);

struct ScanParams {
  Geometry size;
  Factors factors;
  Trace trace;
  GlobalTensor rows;         // Y, or in reverse Q
  int group;                 // heads that share each of its heads
  GlobalTensor first, last;  // the memory or its cotangent, where the scan starts and ends
  StateSlots slots;
  // For the reverse scan only, which also reads W from the trace.
  const Square* decayed;
  float scale;
};

void scan_forward(const ScanParams& params, Stream stream);
void scan_reverse(const ScanParams& params, Stream stream);

}  // namespace fla_verify::gpu::chunked
