// Where sequences and their chunks lie, worked out on the device from `cu_seqlens` alone.
//
// Offsets are clamped so that every range lies inside [0, T], whatever they hold. Broken offsets thus give
// unspecified values and never a stray access.
//
// Chunks are numbered without a table. Packed sequence n has the slots from begin_n / C + n on, which leaves
// room for all its chunks and at most one idle slot. T / C + N slots hold them all, and the host knows that
// number: it sizes grids and workspaces.
#pragma once

#include <initializer_list>

#include "gpu/device/global.cuh"

namespace fla_verify::gpu {

struct Chunk {
  int sequence;
  int index;          // within the sequence
  TokenRange whole;   // the sequence's tokens
  TokenRange tokens;  // the chunk's; none in an idle slot
};

struct Sequences {
  const void* offsets = nullptr;  // null unless packed
  int64_t offset_stride = 0;
  DType offset_type = DType::kInt32;
  int count = 0;
  int tokens = 0;  // T

  Sequences() = default;
  Sequences(const Input& cu_seqlens, int64_t batch, int64_t length)
      : offsets(cu_seqlens ? cu_seqlens.data : nullptr),
        offset_stride(cu_seqlens.strides[0]),
        offset_type(cu_seqlens.dtype),
        count(static_cast<int>(cu_seqlens ? cu_seqlens.shape[0] - 1 : batch)),
        tokens(static_cast<int>(length)) {}

  FLA_HOST_DEVICE bool packed() const { return offsets != nullptr; }

  FLA_HOST_DEVICE int64_t chunk_slots(int chunk_size) const {
    if (count == 0) return 0;
    return packed() ? int64_t{tokens / chunk_size} + count : int64_t{ceil_div(tokens, chunk_size)} * count;
  }

  FLA_DEVICE int offset(int n) const {
    const int64_t raw = load_index(offsets, offset_type, n * offset_stride);
    return raw < 0 ? 0 : raw > tokens ? tokens : static_cast<int>(raw);
  }

  FLA_DEVICE TokenRange sequence(int n) const {
    if (!packed()) return {n, 0, tokens};
    const int begin = offset(n);
    return {0, begin, max(0, offset(n + 1) - begin)};
  }

  // The slot of sequence n's first chunk; the others follow it.
  FLA_DEVICE int64_t first_slot(int n, int chunk_size) const {
    return packed() ? int64_t{offset(n) / chunk_size} + n : int64_t{ceil_div(tokens, chunk_size)} * n;
  }

  FLA_DEVICE Chunk chunk(int slot, int chunk_size) const {
    int n = 0;
    if (packed()) {
      for (int past = count; past - n > 1;) {
        const int middle = n + (past - n) / 2;
        if (first_slot(middle, chunk_size) <= slot) {
          n = middle;
        } else {
          past = middle;
        }
      }
    } else {
      n = slot / ceil_div(tokens, chunk_size);
    }
    return chunk_in(n, slot, chunk_size);
  }

  // The same, sooner, for a warp whose lanes all ask for one slot.
  FLA_DEVICE Chunk chunk_of_warp(int slot, int chunk_size) const {
    if (!packed()) return chunk(slot, chunk_size);
    return chunk_in(last_that([&](int n) { return first_slot(n, chunk_size) <= slot; }), slot, chunk_size);
  }

  // The last sequence, or else 0, with a property that holds up to some point. A warp tries 32 at a time.
  template <class Property>
  FLA_DEVICE int last_that(Property holds) const {
    int n = 0;
#pragma unroll 1
    for (int span = count; span > 1;) {
      span = ceil_div(span, kWarpSize);
      const int64_t tried = n + int64_t{lane_index()} * span;
      n += highest_bit(ballot(tried < count && holds(static_cast<int>(tried))) | 1U) * span;
    }
    return n;
  }

 private:
  FLA_DEVICE Chunk chunk_in(int n, int slot, int chunk_size) const {
    const TokenRange whole = sequence(n);
    const int index = static_cast<int>(slot - first_slot(n, chunk_size));
    if (index < 0 || index >= ceil_div(whole.length, chunk_size)) return {n, 0, whole, whole.part(0, 0)};
    return {n, index, whole, whole.part(index * chunk_size, chunk_size)};
  }
};

// Writes zeros to the tokens past the last offset, in tensors of shape [1, T, H] or [1, T, H, D].
// Absent tensors are skipped. Launches nothing unless the sequences are packed.
void zero_unowned_tokens(const Sequences& sequences, std::initializer_list<Output> tensors, Stream stream);

}  // namespace fla_verify::gpu
