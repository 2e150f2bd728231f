// How the fused kernels divide their work. A column is one head and tile of values. The chunks of all its
// sequences, in the order of the sweep, are cut into equal shares, whatever the sequences' lengths.
#pragma once

#include "gpu/based/running_state.cuh"

namespace fla_verify::gpu::taylor {

// The state of the sequence that goes on past a share's end, over that share's part of it.
using ShareTotal = RunningState::Stored;

struct Shares {
  int columns;
  int count, length;   // for each column; in slots of one chunk
  ShareTotal* totals;  // [share, column]; null if no sequence can cross a share's end
  float* parts;        // [B, T, column, kChannels]: each tile's dq or dk, if there are several

  FLA_DEVICE int own() const { return block_index() / columns; }
  FLA_DEVICE int column() const { return block_index() % columns; }
  FLA_DEVICE ShareTotal& total(int share) const { return totals[int64_t{share} * columns + column()]; }
};

// Visits the chunks of a range of positions, which count slots in the order of the sweep.
template <bool kReverse>
class Walk {
 public:
  FLA_DEVICE Walk(const Sequences& sequences, int first, int count)
      : sequences_(sequences), position_(first), end_(min(first + count, slots())) {
    seek();
  }

  FLA_DEVICE bool done() const { return position_ >= end_; }
  FLA_DEVICE int position() const { return position_; }
  FLA_DEVICE TokenRange tokens() const { return whole_.part(index_ * kChunk, kChunk); }

  // The chunks of this one's sequence that the sweep meets before it, and after it.
  FLA_DEVICE int passed() const { return kReverse ? later() : index_; }
  FLA_DEVICE int remaining() const { return kReverse ? index_ : later(); }

  FLA_DEVICE void advance() {
    ++position_;
    if (remaining() > 0) {
      index_ += kReverse ? -1 : 1;
    } else {
      seek();
    }
  }

 private:
  FLA_DEVICE int slots() const { return static_cast<int>(sequences_.chunk_slots(kChunk)); }
  FLA_DEVICE int later() const { return last_ - index_; }

  FLA_DEVICE void seek() {
#pragma unroll 1
    for (; !done(); ++position_) {
      const Chunk chunk = sequences_.chunk(kReverse ? slots() - 1 - position_ : position_, kChunk);
      whole_ = chunk.whole;
      index_ = chunk.index;
      last_ = (whole_.length - 1) / kChunk;
      if (chunk.tokens.length > 0) return;
    }
  }

  const Sequences& sequences_;
  int position_, end_;
  TokenRange whole_ = {};
  int index_ = 0, last_ = 0;
};

// Whether this GPU and these kernels can take the pass.
bool can_fuse(DType dtype, Pass pass, const Sweep& sweep);

void launch_totals(bool reverse, const Sweep& sweep, const Shares& shares, Stream stream);
void launch_fused(Pass pass, const Sweep& sweep, const Shares& shares, const Own& own, Stream stream);

}  // namespace fla_verify::gpu::taylor
