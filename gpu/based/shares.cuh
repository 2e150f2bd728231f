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
#pragma unroll 1
    for (; !done(); ++position_) {
      const Chunk chunk = sequences.chunk(turned(position_), kChunk);
      if (chunk.tokens.length == 0) continue;
      enter(chunk.sequence);
      index_ = chunk.index;
      break;
    }
  }

  FLA_DEVICE bool done() const { return position_ >= end_; }
  FLA_DEVICE int position() const { return position_; }
  FLA_DEVICE TokenRange tokens() const { return whole_.part(index_ * kChunk, kChunk); }

  // The chunks of this one's sequence that the sweep meets before it, and after it.
  FLA_DEVICE int passed() const { return kReverse ? later() : index_; }
  FLA_DEVICE int remaining() const { return kReverse ? index_ : later(); }

  FLA_DEVICE void advance() {
    if (remaining() > 0) {
      ++position_;
      index_ += kStep;
      return;
    }
#pragma unroll 1
    do {
      if (sequence_ == (kReverse ? 0 : sequences_.count - 1)) {
        position_ = end_;
        return;
      }
      enter(sequence_ + kStep);
      index_ = kReverse ? last_ : 0;
      position_ = turned(static_cast<int>(sequences_.first_slot(sequence_, kChunk)) + index_);
    } while (whole_.length == 0 && !done());
  }

 private:
  static constexpr int kStep = kReverse ? -1 : 1;

  FLA_DEVICE int slots() const { return static_cast<int>(sequences_.chunk_slots(kChunk)); }
  FLA_DEVICE int later() const { return last_ - index_; }

  // A slot's position, or a position's slot.
  FLA_DEVICE int turned(int number) const { return kReverse ? slots() - 1 - number : number; }

  FLA_DEVICE void enter(int sequence) {
    sequence_ = sequence;
    whole_ = sequences_.sequence(sequence);
    last_ = (whole_.length - 1) / kChunk;
  }

  const Sequences& sequences_;
  int position_, end_;
  TokenRange whole_ = {};
  int sequence_ = 0, index_ = 0, last_ = 0;
};

// Whether this GPU and these kernels can take the pass.
bool can_fuse(DType dtype, Pass pass, const Sweep& sweep);

void launch_totals(bool reverse, const Sweep& sweep, const Shares& shares, Stream stream);
void launch_fused(Pass pass, const Sweep& sweep, const Shares& shares, const Own& own, Stream stream);

}  // namespace fla_verify::gpu::taylor
