// Where a serving call reads and stores its states: see recurrence.h. Whatever the indices hold, nothing
// outside a pool or an output is named.
#pragma once

#include "gpu/device/sequences.cuh"

namespace fla_verify::gpu {

// An optional tensor of integers, with one or two axes.
struct Indices {
  const void* data = nullptr;
  int64_t strides[2] = {};
  DType dtype = DType::kInt32;

  Indices() = default;
  Indices(const Input& tensor)
      : data(tensor ? tensor.data : nullptr),
        strides{tensor.strides[0], tensor.strides[1]},
        dtype(tensor.dtype) {}

  FLA_HOST_DEVICE bool present() const { return data != nullptr; }
  FLA_DEVICE int64_t at(int row, int column = 0) const {
    return load_index(data, dtype, row * strides[0] + column * strides[1]);
  }
  FLA_DEVICE int clamped(int row, int column, int least, int most) const {
    const int64_t index = at(row, column);
    return index < least ? least : index > most ? most : static_cast<int>(index);
  }
};

// A sequence's state lives at the sequence's own index, or in a slot of a pool. A negative slot is none.
struct StateSlots {
  Indices starts, accepted, has_initial_state, finals;
  int count, columns;  // of the pool's slots; of `starts`, if it is a table

  FLA_DEVICE int64_t in_pool(int64_t slot) const { return slot < count ? slot : -1; }

  // Negative for padding.
  FLA_DEVICE int64_t of(int sequence) const {
    if (!starts.present()) return sequence;
    return in_pool(
        starts.at(sequence, accepted.present() ? accepted.clamped(sequence, 0, 1, columns) - 1 : 0));
  }

  // These take the slot that of() gave. They say what holds the initial state, and what gets the final one.
  FLA_DEVICE int64_t source(int sequence, int64_t slot) const {
    return has_initial_state.present() && has_initial_state.at(sequence) == 0 ? -1 : slot;
  }
  FLA_DEVICE int64_t target(int sequence, int64_t slot) const {
    return slot < 0 || !finals.present() ? slot : in_pool(finals.at(sequence));
  }
};

// The states that are stored part of the way through a sequence: at one offset, and at regular intervals.
struct Checkpoints {
  Indices offsets;
  int interval;   // 0 if there are no regular ones
  int rows;       // of their output, where the sequences follow one another
  bool entering;  // whether each is the state before an interval, and not after it

  FLA_HOST_DEVICE bool wanted() const { return interval > 0 || offsets.present(); }

  // 0 if the sequence has none.
  FLA_DEVICE int offset(int sequence, int length) const {
    return offsets.present() ? offsets.clamped(sequence, 0, 0, length) : 0;
  }

  // A whole warp asks.
  FLA_DEVICE int64_t first_row(const Sequences& sequences, int sequence) const {
    if (interval == 0) return 0;
    if (!sequences.packed()) return count_in(sequences.tokens) * sequence;
    uint32_t sum = 0;
#pragma unroll 1
    for (int n = lane_index(); n < sequence; n += kWarpSize) sum += count_in(sequences.sequence(n).length);
    return shuffle(warp_prefix_sum(sum), kWarpSize - 1);
  }

  // The row for the state after `done` of a sequence's tokens. Negative if there is none.
  FLA_DEVICE int64_t row(int64_t first, int done, int length) const {
    if (interval == 0 || done % interval != 0) return -1;
    const int own = done / interval - (entering ? 0 : 1);
    return own >= 0 && own < count_in(length) && first + own < rows ? first + own : -1;
  }

 private:
  FLA_DEVICE int64_t count_in(int length) const {
    return length / interval + (entering && length % interval != 0 ? 1 : 0);
  }
};

}  // namespace fla_verify::gpu
