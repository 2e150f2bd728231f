// How the fused kernels divide their work. A column is one head and tile of values. The chunks of all its
// sequences, in the order of the sweep, are cut into equal splits, whatever the sequences' lengths.
//
// Chunks are placed without a table. Packed sequence n starts at position begin_n / 64 + n / 2, since a
// sequence's last chunk is half empty on average. Its chunks follow one by one, and the last may share its
// position with the sequences after it.
#pragma once

#include "gpu/based/running_state.cuh"

namespace fla_verify::gpu::based_attention {

// A split consists of subsplits. A subsplit's total is its part of the state of the sequence that goes on
// past the split's end.
struct Splits {
  int columns;
  int count, subsplits, positions;  // of a column, a split and a column
  uint64_t length;      // of a subsplit, in 2^-32 positions: a whole number would drift off equal sequences
  StoredState* totals;  // [subsplit, column]; null if no sequence can cross a split's end
  float* parts;         // [B, T, column, kChannels]: each tile's dq or dk, if there are several

  int64_t total_count() const { return int64_t{count - 1} * subsplits * columns; }

  // The block's split, or in the launch that sums the totals its subsplit.
  FLA_DEVICE int own() const { return block_index() / columns; }
  FLA_DEVICE int column() const { return block_index() % columns; }
  FLA_DEVICE StoredState& total(int subsplit) const { return totals[int64_t{subsplit} * columns + column()]; }

  // Both directions cut at the same places. In reverse, subsplits and positions count from the end.
  template <bool kReverse>
  FLA_DEVICE int begin(int subsplit) const {
    const int cut =
        min(static_cast<int>((kReverse ? count * subsplits - subsplit : subsplit) * length >> 32), positions);
    return kReverse ? positions - cut : cut;
  }

  // The earliest subsplit with a part of the sequence that has `passed` chunks before this one.
  template <bool kReverse>
  FLA_DEVICE int first_with(int subsplit, int passed) const {
    const int start = begin<kReverse>(subsplit) - passed;
#pragma unroll 1
    while (totals != nullptr && subsplit > 0 && begin<kReverse>(subsplit) > start) --subsplit;
    return subsplit;
  }
};

FLA_HOST_DEVICE int count_positions(const Sequences& sequences) {
  return sequences.packed() ? sequences.tokens / kChunk + ceil_div(sequences.count, 2)
                            : static_cast<int>(sequences.chunk_slots(kChunk));
}

// A warp visits the chunks of a range of positions. In reverse these count from the end.
template <bool kReverse>
class Walk {
 public:
  FLA_DEVICE Walk(const Sequences& sequences, int first, int end)
      : sequences_(sequences), position_(first), end_(end) {
    if (done()) return;
    // The last sequence that starts before the range or, in reverse, not after it.
    const int target = turned(first), latest = kReverse ? target : target - 1;
    const auto has_begun = [&](int n) { return start_of(n, sequences.offset(n)) <= latest; };
    enter(sequences.packed() ? sequences.last_that(has_begun) : target / ceil_div(sequences.tokens, kChunk));
    const int index = target - start_of(sequence_, whole_.begin);
    index_ = kReverse ? min(index, last_) : max(index, 0);
    position_ = turned(start_of(sequence_, whole_.begin) + index_);
    if (index_ < 0 || index_ > last_) next_sequence();
  }

  FLA_DEVICE bool done() const { return position_ >= end_; }
  FLA_DEVICE TokenRange tokens() const { return whole_.part(index_ * kChunk, kChunk); }

  // The chunks of this one's sequence that the sweep meets before it, and after it.
  FLA_DEVICE int passed() const { return kReverse ? later() : index_; }
  FLA_DEVICE int remaining() const { return kReverse ? index_ : later(); }

  FLA_DEVICE void advance() {
    if (remaining() > 0) {
      ++position_;
      index_ += kStep;
    } else {
      next_sequence();
    }
  }

  FLA_DEVICE void skip(int chunks) {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks && !done(); ++chunk) advance();
  }

 private:
  static constexpr int kStep = kReverse ? -1 : 1;

  FLA_DEVICE int later() const { return last_ - index_; }

  // Between a position from the start and one in the order of the sweep.
  FLA_DEVICE int turned(int number) const {
    return kReverse ? count_positions(sequences_) - 1 - number : number;
  }

  FLA_DEVICE int start_of(int sequence, int first_token) const {
    return sequences_.packed() ? first_token / kChunk + sequence / 2
                               : ceil_div(sequences_.tokens, kChunk) * sequence;
  }

  FLA_DEVICE void enter(int sequence) {
    sequence_ = sequence;
    whole_ = sequences_.sequence(sequence);
    last_ = ceil_div(whole_.length, kChunk) - 1;
  }

  FLA_DEVICE void next_sequence() {
#pragma unroll 1
    do {
      if (sequence_ == (kReverse ? 0 : sequences_.count - 1)) {
        position_ = end_;
        return;
      }
      enter(sequence_ + kStep);
      index_ = kReverse ? max(last_, 0) : 0;
      position_ = turned(start_of(sequence_, whole_.begin) + index_);
    } while (whole_.length == 0 && !done());
  }

  const Sequences& sequences_;
  int position_, end_;
  TokenRange whole_ = {};
  int sequence_ = 0, index_ = 0, last_ = 0;
};

// Whether this GPU and these kernels can take the pass.
bool can_fuse(DType dtype, Pass pass, const Sweep& sweep);

void launch_totals(DType dtype, bool reverse, const Sweep& sweep, const Splits& splits, Stream stream);
void launch_fused(DType dtype, Pass pass, const Sweep& sweep, const Splits& splits, const Own& own,
                  Stream stream);
void launch_part_sums(const Sweep& sweep, const Splits& splits, const GlobalTensor& dx, Stream stream);

}  // namespace fla_verify::gpu::based_attention
