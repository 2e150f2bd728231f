// Any number of tokens on a band (band.cuh), with states stored along the way. Each token is fetched while
// the one before it is taken in.
//
// Drafts may form a tree. A token whose parent was not the last one taken is reached again from the initial
// state, through its ancestors. That costs arithmetic only, and no stored state's rounding enters a result.
#pragma once

#include "gpu/recurrences/recurrent/band.cuh"

namespace fla_verify::gpu::recurrent {

// One of a call's destinations for states.
struct Store {
  enum Kind { kFinal, kTokenSlots, kTokenStates, kIntervals, kOffset, kKinds };
  Kind kind;
  Lines lines;
  Memories memories;
};

struct DraftParams : BandParams {
  Sequences sequences;
  StateSlots slots;
  Indices token_slots, parents;
  Checkpoints checkpoints;
  int64_t batch_pitch = 0, token_pitch = 0;  // in the first axis of kTokenStates
  int store_count = 0;
  Store stores[Store::kKinds] = {};
  Memories initial;

  DraftParams(const Steps& in, const GlobalTensor& output)
      : BandParams(in, output), sequences(in.sequences), slots(in.slots), checkpoints{}, initial(in.initial) {
    add(Store::kFinal, in.final);
  }

  void add(Store::Kind kind, const Memories& memories) {
    if (memories.tensor.present()) stores[store_count++] = {kind, Lines(memories.tensor), memories};
  }

  // Band's kBytes.
  int vector_bytes() const {
    const int bytes = element_bytes(initial.tensor.dtype);
    const auto suits = [&](const Store& store) {
      return store.memories.transposed == initial.transposed && Lines::describe(store.memories.tensor) &&
             element_bytes(store.lines.dtype) >= bytes;
    };
    return Lines::describe(initial.tensor) && std::all_of(stores, stores + store_count, suits) ? bytes : 0;
  }
};

// The zeros of an absent initial state are loaded in whichever way suits these states.
inline void load_zeros_like(Steps& in, const Memories& states) {
  if (in.initial.tensor.present()) return;
  in.initial.transposed = states.transposed;
  in.initial.tensor.dtype = states.tensor.dtype;
}

// A block's sequence.
struct Share : BandPlace {
  TokenRange tokens;
  int64_t slot, source, target;  // as StateSlots gives them

  explicit FLA_DEVICE Share(const DraftParams& p)
      : BandPlace(p),
        tokens(p.sequences.sequence(sequence)),
        slot(p.slots.of(sequence)),
        source(p.slots.source(sequence, slot)),
        target(p.slots.target(sequence, slot)) {}

  FLA_DEVICE Position position(int token) const { return {tokens.batch, tokens.begin + token}; }

  // The slot of the pool that gets the state after a token.
  FLA_DEVICE int64_t slot_after(const DraftParams& p, int token) const {
    if (token < 0) return -1;
    if (p.token_slots.present()) return p.slots.in_pool(p.token_slots.at(tokens.batch, tokens.begin + token));
    return token < p.slots.columns ? p.slots.in_pool(p.slots.starts.at(sequence, token)) : -1;
  }

  // Padding gets zeros. So do the tokens past the last offset, which the sequences share out.
  FLA_DEVICE void write_zeros(const DraftParams& p) const {
    if (first_row > 0) return;
    const auto clear = [&](Position at) {
#pragma unroll 1
      for (int channel = thread_index(); channel < p.o.channels; channel += static_cast<int>(blockDim.x))
        p.o.store(at, head, channel, 0.0F);
    };
#pragma unroll 1
    for (int token = 0; slot < 0 && token < tokens.length; ++token) clear(position(token));
    if (!p.sequences.packed()) return;
#pragma unroll 1
    for (int64_t token = int64_t{p.sequences.offset(p.sequences.count)} + sequence;
         token < p.sequences.tokens; token += p.sequences.count)
      clear({0, static_cast<int>(token)});
  }
};

// The order in which a sequence's tokens are taken. Token -1 stands for the initial state.
class Route {
 public:
  struct Stop {
    int token;
    int rank;  // of the token that is due next: this one, or a descendant
  };

  // A token whose state overwrites the initial one is due last.
  FLA_DEVICE Route(const DraftParams& p, const Share& share)
      : parents_(p.parents), tokens_(share.tokens), last_(tokens_.length - 1) {
#pragma unroll 1
    for (int token = 0; parents_.present() && share.source >= 0 && token < tokens_.length; ++token) {
      if (share.slot_after(p, token) == share.source) last_ = token;
    }
  }

  FLA_DEVICE bool has(Stop stop) const { return stop.rank < tokens_.length; }
  FLA_DEVICE bool is_due(Stop stop) const { return stop.token == due(stop.rank); }

  FLA_DEVICE Stop after(Stop stop) const {
    Stop next{-1, is_due(stop) ? stop.rank + 1 : stop.rank};
    if (!has(next)) return next;
    next.token = due(next.rank);
#pragma unroll 1
    while (parents_.present() && next.token >= 0) {
      const int parent = parents_.clamped(tokens_.batch, tokens_.begin + next.token, -1, next.token - 1);
      if (parent == stop.token) break;
      next.token = parent;
    }
    return next;
  }

 private:
  FLA_DEVICE int due(int rank) const {
    return rank < last_ ? rank : rank + 1 < tokens_.length ? rank + 1 : last_;
  }

  const Indices& parents_;
  TokenRange tokens_;
  int last_;
};

// Where a destination keeps the state after a token. Negative if it does not.
FLA_DEVICE int64_t place_in(const DraftParams& p, Store::Kind kind, const Share& share, int token,
                            int64_t first_checkpoint) {
  const auto [batch, begin, length] = share.tokens;
  switch (kind) {
    case Store::kFinal:
      return token + 1 == length ? share.target : -1;
    case Store::kTokenSlots:
      return share.slot_after(p, token);
    case Store::kTokenStates:
      return token < 0 ? -1 : batch * p.batch_pitch + (begin + token) * p.token_pitch;
    case Store::kIntervals:
      return p.checkpoints.row(first_checkpoint, token + 1, length);
    default:
      return token >= 0 && token + 1 == p.checkpoints.offset(share.sequence, length) ? share.sequence : -1;
  }
}

// Between tokens, Oja's bands wait in local memory.
template <int kBytes, bool kTransposed, bool kReadsRows>
FLA_DEVICE void take_tokens(const DraftParams& p, const Share& share) {
  Band<kBytes, kTransposed, kReadsRows> band{p};
  decltype(band.patch) kept[kReadsRows ? 1 : kMaxBands];
  const int64_t first_checkpoint = p.checkpoints.first_row(p.sequences, share.sequence);
  const auto load = [&](int row) {
    if constexpr (kBytes == 0) {
      band.patch.load(p.initial, share.source, share.head, row + band.outer, band.inner);
    } else {
      band.widen(band.start_load(p.initial_lines, share.source, share.head, row), p.initial_lines.dtype);
    }
  };
  const auto store = [&](int row, int token) {
#pragma unroll 1
    for (int n = 0; n < p.store_count; ++n) {
      const int64_t place = place_in(p, p.stores[n].kind, share, token, first_checkpoint);
      if (place < 0) continue;
      if constexpr (kBytes == 0) {
        band.patch.store(p.stores[n].memories, place, share.head, row + band.outer, band.inner);
      } else {
        band.store(p.stores[n].lines, place, share.head, row);
      }
    }
  };

  const Route route(p, share);
  TokenSource::Fetched fetched{};
#pragma unroll 1
  for (Route::Stop stop{-1, -1}; route.has(stop);) {
    const Route::Stop next = route.after(stop);
    if (stop.token >= 0) p.source.finish(fetched, band.shared.token);
    if (next.token >= 0) fetched = p.fetch(share.position(next.token), share.head);
#pragma unroll 1
    for (int turn = 0; turn < (kReadsRows ? 1 : p.turns); ++turn) {
      const int row = share.first_row + (turn << p.row_bits);
      if (stop.token < 0) {
        load(row);
      } else {
        if constexpr (!kReadsRows) band.patch = kept[turn];
        band.step(row, share.position(stop.token), share.head, [] {});
      }
      if (route.is_due(stop)) store(row, stop.token);
      if constexpr (!kReadsRows) kept[turn] = band.patch;
    }
    if (stop.token >= 0) {
      band.finish_reading(share.position(stop.token), share.head);
      sync_block();
    }
    stop = next;
  }
}

// These start a kernel of rows.cu, if it serves the call. For the first, each sequence must have one token,
// and its own index as its slot.
bool launch_layer_step(const Steps& in, const DraftParams& p, Stream stream);
bool launch_drafts_by_rows(const Steps& in, const DraftParams& p, Stream stream);

}  // namespace fla_verify::gpu::recurrent
