// A band of a memory's rows in one block's registers, for the kernels that are bound by moving states. They
// go in 16-byte accesses along whichever of their axes is contiguous.
//
// Ownership
//   Block:  one (sequence, head) and a band of M's rows. Oja's o sums over all rows, so there a block takes
//           the bands in turn.
//   Thread: a patch of 32 elements. Sums are in a fixed order: through shuffles along a contiguous row, and
//           otherwise through shared memory.
//   Every element of a state is only ever touched by one thread, so an update may be in place.
//
// Shared memory: up to 15 KB.
//
// Rounding: all arithmetic is fp32. A 16-bit state is rounded once, to nearest, when it is stored.
#pragma once

#include <algorithm>
#include <bit>

#include "gpu/core/runtime.h"
#include "gpu/device/fold.cuh"
#include "gpu/recurrences/recurrent/decode_token.cuh"

namespace fla_verify::gpu::recurrent {

inline constexpr int kOuter = 4, kInner = 8;  // a patch as it is stored: the inner axis is the contiguous one
inline constexpr int kPatchElements = kOuter * kInner;
inline constexpr int kMinThreads = 128, kMaxThreads = kMaxHeadSize;
inline constexpr int kMaxBands = kMaxHeadSize * kMaxHeadSize / (kMaxThreads * kPatchElements);
inline constexpr int kPadding = 4;  // of each vector of partial sums, against bank conflicts

// Divides a number below 2^31 with one multiplication.
struct Divisor {
  int value, shift;
  uint32_t multiplier;

  Divisor() = default;
  explicit Divisor(int divisor)
      : value(divisor),
        shift(31 + static_cast<int>(std::bit_width(divisor - 1U))),
        multiplier(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift, divisor))) {}

  FLA_DEVICE int quotient(uint32_t n) const { return static_cast<int>(uint64_t{n} * multiplier >> shift); }
};

// States as lines of aligned vectors. Strides are in bytes.
struct Lines {
  char* data;
  int64_t slot_stride;
  uint32_t head_stride, pitch;
  uint16_t count, length;  // 0 if the states are absent
  DType dtype;

  Lines() = default;
  explicit Lines(const GlobalTensor& states)
      : data(states.data),
        slot_stride(states.strides[0] * element_bytes(states.dtype)),
        head_stride(static_cast<uint32_t>(states.strides[1] * element_bytes(states.dtype))),
        pitch(static_cast<uint32_t>(states.strides[2] * element_bytes(states.dtype))),
        count(static_cast<uint16_t>(states.rows)),
        length(static_cast<uint16_t>(states.columns)),
        dtype(states.dtype) {}

  static bool describe(const GlobalTensor& states) {
    const auto fits = [](int64_t stride) { return stride >= 0 && stride < 1 << 30; };
    return !states.present() ||
           (states.vectorized && states.rows % kOuter == 0 && states.columns % kInner == 0 &&
            fits(states.strides[1]) && fits(states.strides[2]));
  }
};

struct BandShared {
  DecodeToken token;
  float u[kMaxHeadSize];
  float partial[kMaxHeadSize / kOuter * kPadding + kMaxThreads * kInner];  // a smaller block has less of it
};

// What every call reads. Each cache line of the parameters costs time.
struct BandParams {
  Divisor splits, heads, group;  // the blocks of one state; HV; HV / H
  int row_bits, column_bits;     // a band has 2^row_bits rows and 2^column_bits columns
  uint8_t turns;                 // the bands of one block
  bool erases;
  Lines initial_lines, final_lines;
  Operand o;
  TokenSource source;

  BandParams(const Steps& in, const GlobalTensor& output)
      : heads(in.heads),
        group(in.q.group),
        column_bits(bits_of(in.columns)),
        erases(in.erases),
        initial_lines(in.initial.tensor),
        final_lines(in.final.tensor),
        o(Operand::of_tokens(output)),
        source(in) {
    // A larger block has wider bands, whose lines fill cache lines if they run along the rows.
    const bool prefers_large =
        (in.initial.transposed || !in.reads_rows) && in.rows * in.columns > kMinThreads * kPatchElements;
    const bool large = prefers_large || std::max(in.rows, in.columns) > kMinThreads;
    row_bits = bits_of((large ? kMaxThreads : kMinThreads) * kPatchElements >> column_bits);
    const int bands = ceil_div(in.rows, 1 << row_bits);
    splits = Divisor(in.reads_rows ? bands : 1);
    turns = static_cast<uint8_t>(in.reads_rows ? 1 : bands);
  }

  Grid grid(int64_t sequences) const {
    const int threads = (1 << (row_bits + column_bits)) / kPatchElements;
    return {sequences * heads.value * splits.value, threads,
            sizeof(BandShared) - sizeof(float) * kInner * (kMaxThreads - threads)};
  }

  FLA_DEVICE TokenSource::Fetched fetch(Position position, int head) const {
    return source.fetch(position, head, group.quotient(head));
  }

 private:
  // Of M's rows or columns, as a power of two covers them.
  static int bits_of(int size) { return static_cast<int>(std::bit_width(std::max(size, kWarpSize) - 1U)); }
};

// Where a block works.
struct BandPlace {
  int sequence, head, first_row;

  explicit FLA_DEVICE BandPlace(const BandParams& p) {
    const int state = p.splits.quotient(block_index());
    sequence = p.heads.quotient(state);
    head = state - sequence * p.heads.value;
    first_row = (block_index() - state * p.splits.value) << p.row_bits;
  }
};

// A thread's patch of a band. Along the inner axis it is two runs of 4. kBytes is the size of an
// element of the initial state, or 0 if the states are not in aligned vectors. If it is 4 the runs lie apart,
// so that neighbouring threads have neighbouring 16 bytes.
template <int kBytes, bool kTransposed, bool kReadsRows>
struct Band {
  static constexpr bool kSpread = kBytes == 4;
  static constexpr int kRows = kTransposed ? kInner : kOuter, kColumns = kPatchElements / kRows;

  const BandParams& p;
  BandShared& shared = shared_memory<BandShared>();
  int inner_bits = (kTransposed ? p.row_bits : p.column_bits) - 3;
  int across = 1 << inner_bits, place = thread_index() & (across - 1);  // in patches, along the inner axis
  int outer = (thread_index() >> inner_bits) * kOuter;
  int inner = place * (kSpread ? 4 : kInner), gap = kSpread ? 4 * across : 4;
  Patch<kRows, kColumns> patch = {};
  Run<kColumns> column_sums = {};  // of Oja's o, over the bands so far

  struct alignas(16) Loaded {
    uint4 vectors[kOuter][kBytes == 4 ? 2 : 1];
  };

  // A negative slot reads as zero. Nothing waits for the loads until widen().
  FLA_DEVICE Loaded start_load(const Lines& lines, int64_t slot, int head, int row) const {
    Loaded loaded;
    for_each_vector<kBytes>(lines, slot, head, row, [&](int i, int half, char* at, bool inside) {
      loaded.vectors[i][half] = inside && slot >= 0 ? as_vector<uint4>(at) : uint4{};
    });
    return loaded;
  }

  FLA_DEVICE void widen(const Loaded& loaded, DType dtype) {
    if constexpr (kBytes == 4) {
      widen_from<float>(loaded);
    } else {
      dtype == DType::kBf16 ? widen_from<Bf16>(loaded) : widen_from<Fp16>(loaded);
    }
  }

  // Its elements have no fewer than kBytes.
  FLA_DEVICE void store(const Lines& lines, int64_t slot, int head, int row) {
    with_type(kBytes == 4 ? DType::kFp32 : lines.dtype, [&]<class T>(T) {
      for_each_vector<sizeof(T)>(lines, slot, head, row, [&](int i, int half, char* at, bool inside) {
        const auto word = [&](int w) {
          if constexpr (sizeof(T) == 4) {
            return __float_as_uint(element(i, 4 * half + w));
          } else {
            return pack<T>(element(i, 2 * w), element(i, 2 * w + 1));
          }
        };
        const uint4 vector{word(0), word(1), word(2), word(3)};
        if (inside && slot >= 0) as_vector<uint4>(at) = vector;
      });
    });
  }

  // Takes in the token, and calls `finished` as soon as the patch is final.
  template <class Finished>
  FLA_DEVICE void step(int first_row, Position position, int head, Finished finished) {
    const auto& [q, x, y] = shared.token.vectors;
    const Run<kColumns> own_x = part_of<kColumns>(x);
    const int row = first_row + held_row();
    patch.decay(part_of<kColumns>(shared.token.decay));
    const float predicted = row_sum(own_x);
    float u = 0.0F;
    if (!kTransposed || holds_row()) u = shared.token.beta[row] * (y[row] - (p.erases ? predicted : 0.0F));

    // M q = D q + u (x . q), whose shuffles need not wait for u.
    if constexpr (kReadsRows && !kTransposed) {
      const Run<kColumns> own_q = part_of<kColumns>(q);
      float overlap = 0.0F;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) overlap = fmaf(own_x.x[c], own_q.x[c], overlap);
      const float o = fmaf(u, sum_across_fours(warp_sum<4>(overlap)), row_sum(own_q));
      if (holds_row()) p.o.store(position, head, row, o);
    }
    patch.add(share_rows(u), own_x);
    finished();
    if constexpr (!kReadsRows) {
      patch.add_column_sums(column_sums.x, part_of<kRows>(q + first_row));
    } else if constexpr (kTransposed) {
      const float o = row_sum(part_of<kColumns>(q));
      if (holds_row()) p.o.store(position, head, row, o);
    }
  }

  // Follows the step of a token's last band.
  FLA_DEVICE void finish_reading(Position position, int head) {
    if constexpr (!kReadsRows) {
      p.o.store(position, head, thread_index(), sum_through_shared(column_sums));
      column_sums = {};
    }
  }

 private:
  FLA_DEVICE float& element(int i, int j) { return kTransposed ? patch.m[j][i] : patch.m[i][j]; }

  // Calls visit(line, half, address, inside) for each 16 bytes of the patch, where an element has kSize.
  template <int kSize, class Visit>
  FLA_DEVICE void for_each_vector(const Lines& lines, int64_t slot, int head, int row, Visit visit) const {
    const int first_line = outer + (kTransposed ? 0 : row), first = inner + (kTransposed ? row : 0);
    char* corner = lines.data + slot * lines.slot_stride +
                   uint64_t{lines.head_stride} * static_cast<uint32_t>(head) +
                   static_cast<uint32_t>(first * kSize);
#pragma unroll
    for (int i = 0; i < kOuter; ++i) {
      char* line = corner + uint64_t{lines.pitch} * static_cast<uint32_t>(first_line + i);
#pragma unroll
      for (int half = 0; half < kSize / 2; ++half)
        visit(i, half, line + static_cast<uint32_t>(half * gap * kSize),
              first_line < lines.count && first + half * gap < lines.length);
    }
  }

  template <class T>
  FLA_DEVICE void widen_from(const Loaded& loaded) {
#pragma unroll
    for (int n = 0; n < kPatchElements; n += 4) {
      const int i = n / kInner, j = n % kInner;
      const Quad quad = read_quad(reinterpret_cast<const T*>(loaded.vectors[i]) + j, kDTypeOf<T>);
#pragma unroll
      for (int e = 0; e < 4; ++e) element(i, j + e) = quad.x[e];
    }
  }

  // The patch's part of a vector in shared memory.
  template <int kCount>
  FLA_DEVICE Run<kCount> part_of(const float* values) const {
    if constexpr (kCount == kOuter) {
      return run_at<kOuter>(values + outer);
    } else {
      const Run<4> a = run_at<4>(values + inner), b = run_at<4>(values + inner + gap);
      return {{a.x[0], a.x[1], a.x[2], a.x[3], b.x[0], b.x[1], b.x[2], b.x[3]}};
    }
  }

  // The band's row whose sum this thread gets, and whether it is the first thread to get it.
  FLA_DEVICE int held_row() const { return kTransposed ? thread_index() : outer + lane_index() % kRows; }
  FLA_DEVICE bool holds_row() const { return kTransposed ? thread_index() < kRows * across : place < kRows; }

  // The values of the patch's rows, from the threads that hold them.
  FLA_DEVICE Run<kRows> share_rows(float held) const {
    if constexpr (kTransposed) {
      if (holds_row()) shared.u[held_row()] = held;
      sync_block();
      return part_of<kRows>(shared.u);
    } else {
      Run<kRows> all;
#pragma unroll
      for (int r = 0; r < kRows; ++r) all.x[r] = shuffle(held, (lane_index() & -kRows) + r);
      return all;
    }
  }

  FLA_DEVICE float row_sum(const Run<kColumns>& vector) const {
    Run<kRows> sums{};
    patch.add_row_sums(sums.x, vector);
    if constexpr (kTransposed) {
      return sum_through_shared(sums);
    } else {
      fold_lanes<kRows, kRows / 2>(sums.x);
      return sum_across_fours(sums.x[0]);
    }
  }

  // Over every fourth of the lanes that share a row.
  FLA_DEVICE float sum_across_fours(float x) const {
#pragma unroll
    for (int mask = 4; mask < kWarpSize; mask *= 2) {
      const float other = shuffle_xor(x, mask);
      if (mask < across) x += other;
    }
    return x;
  }

  // Adds the vectors that the patches make up along one axis. Thread i gets element i, if there is one.
  template <int kCount>
  FLA_DEVICE float sum_through_shared(const Run<kCount>& values) const {
    const int down = static_cast<int>(blockDim.x) >> inner_bits;
    const int parts = kCount == kInner ? down : across, length = kCount * (kCount == kInner ? across : down);
    const int pitch = length + kPadding;
    float* own = shared.partial + (kCount == kInner ? outer / kOuter * pitch + inner : place * pitch + outer);
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      as_vector<float4>(own + i / 4 * gap) = {values.x[i], values.x[i + 1], values.x[i + 2], values.x[i + 3]};
    sync_block();
    if (thread_index() >= length) return 0.0F;
    float sums[4] = {};
#pragma unroll 2
    for (int n = 0; n < parts; n += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += shared.partial[(n + i) * pitch + thread_index()];
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

}  // namespace fla_verify::gpu::recurrent
