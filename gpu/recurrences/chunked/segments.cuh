// Cuts the scans of long sequences into segments that run side by side, exactly.
//
// A segment maps the memory that it starts from to  M F + E.  Rows of M never meet, so one scan finds both:
// rows that start from zero give E, and X more rows that start from the identity and are given no contents
// give F. The segments are then chained, and a second scan runs each from its true start.
//
// The host cannot see the offsets, so it fixes only the segments' length L, and the device decides which
// sequences to cut. With all sequences laid end to end, two cuts are at least L apart, and each has a
// multiple of L less than L before it. That multiple numbers the cut, and finds its sequence.
//
// No start depends on a sequence's last segment, so that is summarized only if the sequence goes on in
// another call. Its segments are then also joined into one summary, before its own start is known.
#pragma once

#include "gpu/core/check.h"
#include "gpu/recurrences/chunked/problem.cuh"

namespace fla_verify::gpu::chunked {

// Hopper's number of multiprocessors. It is fixed, so that sizes and results do not depend on the GPU.
inline constexpr int kBlocksToFill = 132;

// The two scans do three times the work of one, so a sequence of this many segments stays whole.
inline constexpr int kUncutSegments = 3;

FLA_HOST_DEVICE bool is_cut(const Segments& segments, int tokens) {
  return segments.cuts > 0 && tokens > kUncutSegments * segments.length;
}

struct Segment {
  int sequence;
  TokenRange tokens;  // the whole sequence's
  int index = 0;      // in the scan's direction
  int count = 1;      // in the sequence

  // A sequence's first.
  FLA_DEVICE Segment(const Problem& p, int number) : sequence(number), tokens(p.sequences.sequence(number)) {
    if (is_cut(p.segments, tokens.length)) count = (tokens.length - 1) / p.segments.length + 1;
  }

  // The one that follows a cut. It may not exist.
  static FLA_DEVICE Segment after_cut(const Problem& p, int cut) {
    const int64_t token = int64_t{cut + 1} * p.segments.length;
    int number = 0;
    for (int past = p.sequences.count; past - number > 1;) {
      const int middle = number + (past - number) / 2;
      const bool reached = start_of(p, p.sequences.sequence(middle)) <= token;
      number = reached ? middle : number;
      past = reached ? past : middle;
    }
    Segment segment(p, number);
    segment.index = cut + 1 - segment.lengths_before(p);
    if (segment.index < 1) segment.index = segment.count;
    return segment;
  }

  FLA_DEVICE bool exists() const { return index < count; }

  // Of any segment of this sequence, which is cut.
  FLA_DEVICE GlobalMatrix summary(const Problem& p, int segment, int head) const {
    const int before = lengths_before(p);
    return p.segments.summaries.state(before + before / kUncutSegments + segment, head);
  }

 private:
  static FLA_DEVICE int64_t start_of(const Problem& p, const TokenRange& range) {
    return int64_t{range.batch} * p.sequences.tokens + range.begin;
  }

  // Counted in chunks, to divide in 32 bits.
  FLA_DEVICE int lengths_before(const Problem& p) const {
    return static_cast<int>(start_of(p, tokens) / kChunk) / (p.segments.length / kChunk);
  }
};

// The sequences that go on in another call, in the scan's direction.
struct OpenEnds {
  Indices sequences;
  int count = 0;
  GlobalTensor summaries;  // of their last segments, laid out as the other segments' are

  FLA_DEVICE int sequence(const Problem& p, int number) const {
    return sequences.clamped(number, 0, 0, p.sequences.count - 1);
  }
};

// A summary is E above F, each padded to whole blocks.
FLA_HOST_DEVICE int summary_columns(const Problem& p) { return round_up(p.x.tensor.columns, 16); }
FLA_HOST_DEVICE int summary_rows(const Problem& p) { return 16 * p.y_blocks + summary_columns(p); }

OpenEnds take_open_ends(Arena& arena, const Problem& problem, const Input& sequences);

// No cuts, unless they can pay. The segments fill the GPU in the first scan. They are cut to fill it in the
// second where that may be fused with the reading along y, and so is the slower one; or where open ends need
// the first scan anyway, and would leave it uncut.
Segments plan_segments(Arena& arena, const Problem& problem, const OpenEnds& ends, bool for_fusion = false);

void summarize_forward(const Problem& problem, const OpenEnds& ends, Stream stream);
void summarize_reverse(const Problem& problem, const OpenEnds& ends, Stream stream);

// From the segments' summaries to those of the open ends' whole sequences, unpadded. With Y rows that is E
// alone.
void join_segments(const Problem& problem, const OpenEnds& ends, const Output& summaries, Stream stream);

// From each segment's summary to its start.
void chain_segments(const Problem& problem, Stream stream);

}  // namespace fla_verify::gpu::chunked
