// One step of a recurrence for each sequence, in one launch. A large batch is bound by memory: the state
// streams through registers once, in 16-byte accesses along whichever of its axes is contiguous. A small one
// is bound by latency, so a thread starts every load, of the token and of the state, before it waits for any.
//
// Ownership
//   Block:  one (sequence, head) and a band of M's rows. Oja's o sums over all rows, so there a block takes
//           the bands in turn, each while the next one loads.
//   Thread: a patch of 32 elements. Sums are in a fixed order: through shuffles along a contiguous row, and
//           otherwise through shared memory.
//   Every element of the state is only ever touched by one thread, so the update may be in place.
//
// States that are not aligned vectors, and packed sequences with more tokens after all, take a slower path.
//
// Shared memory: up to 15 KB.
//
// Rounding: all arithmetic is fp32. A 16-bit state is rounded once, to nearest, when it is stored.
#include <algorithm>
#include <bit>

#include "gpu/core/runtime.h"
#include "gpu/device/fold.cuh"
#include "gpu/recurrences/recurrent/decode_token.cuh"
#include "gpu/recurrences/recurrent/kernels.h"

namespace fla_verify::gpu {
namespace {

using namespace recurrent;

constexpr int kOuter = 4, kInner = 8;  // a patch as it is stored: the inner axis is the contiguous one
constexpr int kPatchElements = kOuter * kInner;
constexpr int kMinThreads = 128, kMaxThreads = kMaxHeadSize;
constexpr int kMaxBands = kMaxHeadSize * kMaxHeadSize / (kMaxThreads * kPatchElements);
constexpr int kPadding = 4;  // of each vector of partial sums, against bank conflicts

// Divides a number below 2^31 with one multiplication.
struct Divisor {
  int value, shift;
  uint32_t multiplier;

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

// What every call reads comes first, since each cache line of the parameters costs time.
struct Params {
  Divisor splits, heads, group;  // the blocks of one state; HV; HV / H
  int row_bits, column_bits;     // a band has 2^row_bits rows and 2^column_bits columns
  uint8_t turns;                 // the bands of one block
  bool erases;
  Lines initial_lines, final_lines;
  Operand o;
  TokenSource source;
  StateSlots slots;
  Sequences sequences;
  Memories initial, final;
};

struct Shared {
  DecodeToken token;
  float u[kMaxHeadSize];
  float partial[kMaxHeadSize / kOuter * kPadding + kMaxThreads * kInner];  // a smaller block has less of it
};

// What a block works on.
struct Share {
  int64_t slot;
  int head, first_row;
  int begin, end;  // the positions of its tokens

  FLA_DEVICE void bring_token(const Params& p, int position) const {
    p.source.finish(p.source.fetch(position, head, p.group.quotient(head)), shared_memory<Shared>().token);
  }
};

// A thread's patch of a band. Along the inner axis it is two runs of 4. If kSpread they lie apart, so that
// neighbouring threads have neighbouring 16 bytes of an fp32 state.
template <bool kTransposed, bool kSpread, bool kReadsRows>
struct Band {
  static constexpr int kRows = kTransposed ? kInner : kOuter, kColumns = kPatchElements / kRows;

  const Params& p;
  Shared& shared = shared_memory<Shared>();
  int inner_bits = (kTransposed ? p.row_bits : p.column_bits) - 3;
  int across = 1 << inner_bits, place = thread_index() & (across - 1);  // in patches, along the inner axis
  int outer = (thread_index() >> inner_bits) * kOuter;
  int inner = place * (kSpread ? 4 : kInner), gap = kSpread ? 4 * across : 4;
  Patch<kRows, kColumns> patch = {};
  Run<kColumns> column_sums = {};  // of Oja's o, over the bands so far

  FLA_DEVICE float& element(int i, int j) { return kTransposed ? patch.m[j][i] : patch.m[i][j]; }

  // Takes in the token, and calls `store` as soon as the patch is final.
  template <class Store>
  FLA_DEVICE void step(int first_row, int position, int head, Store store) {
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
    store();
    if constexpr (!kReadsRows) {
      patch.add_column_sums(column_sums.x, part_of<kRows>(q + first_row));
    } else if constexpr (kTransposed) {
      const float o = row_sum(part_of<kColumns>(q));
      if (holds_row()) p.o.store(position, head, row, o);
    }
  }

  // Follows the step of a token's last band.
  FLA_DEVICE void finish_reading(int position, int head) {
    if constexpr (!kReadsRows) {
      p.o.store(position, head, thread_index(), sum_through_shared(column_sums));
      column_sums = {};
    }
  }

 private:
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

// Any number of tokens, and states in any layout. From one token to the next they stay in local memory.
template <bool kReadsRows>
FLA_OUTLINED void take_steps(const Params& p, Share share) {
  Band<false, false, kReadsRows> band{p};
  Patch<kOuter, kInner> kept[kReadsRows ? 1 : kMaxBands];
  for (int position = share.begin; position == share.begin || position < share.end; ++position) {
    const bool live = position < share.end;  // an empty sequence's state is only copied
    if (live) share.bring_token(p, position);
#pragma unroll 1
    for (int turn = 0; turn < (kReadsRows ? 1 : p.turns); ++turn) {
      const int row = share.first_row + (turn << p.row_bits);
      if (position == share.begin) {
        band.patch.load(p.initial, share.slot, share.head, row + band.outer, band.inner);
      } else {
        band.patch = kept[turn];
      }
      if (live) band.step(row, position, share.head, [] {});
      if (position + 1 >= share.end) {
        band.patch.store(p.final, share.slot, share.head, row + band.outer, band.inner);
      } else {
        kept[turn] = band.patch;
      }
    }
    if (live) band.finish_reading(position, share.head);
    sync_block();
  }
}

// Calls visit(line, half, address, inside) for each 16 bytes of a patch, where an element has kBytes.
template <int kBytes, bool kTransposed, bool kSpread, bool kReadsRows, class Visit>
FLA_DEVICE void for_each_vector(const Band<kTransposed, kSpread, kReadsRows>& band, const Lines& lines,
                                const Share& share, int row, Visit visit) {
  const int outer = band.outer + (kTransposed ? 0 : row), inner = band.inner + (kTransposed ? row : 0);
  char* corner = lines.data + share.slot * lines.slot_stride +
                 uint64_t{lines.head_stride} * static_cast<uint32_t>(share.head) +
                 static_cast<uint32_t>(inner * kBytes);
#pragma unroll
  for (int i = 0; i < kOuter; ++i) {
    char* line = corner + uint64_t{lines.pitch} * static_cast<uint32_t>(outer + i);
#pragma unroll
    for (int half = 0; half < kBytes / 2; ++half)
      visit(i, half, line + static_cast<uint32_t>(half * band.gap * kBytes),
            outer < lines.count && inner + half * band.gap < lines.length);
  }
}

// One token, and states in aligned vectors. The initial one has kBytes to an element, and the final no fewer.
template <int kBytes, bool kTransposed, bool kReadsRows>
FLA_DEVICE void take_one_step(const Params& p, const Share& share) {
  Band<kTransposed, kBytes == 4, kReadsRows> band{p};
  alignas(16) uint4 loaded[kOuter][kBytes / 2];
  const auto start_load = [&](int row) {
    for_each_vector<kBytes>(band, p.initial_lines, share, row, [&](int i, int half, char* at, bool inside) {
      loaded[i][half] = inside ? as_vector<uint4>(at) : uint4{};
    });
  };
  const auto widen = [&]<class T>(T) {
#pragma unroll
    for (int n = 0; n < kPatchElements; n += 4) {
      const int i = n / kInner, j = n % kInner;
      const Quad quad = read_quad(reinterpret_cast<const T*>(loaded[i]) + j, kDTypeOf<T>);
#pragma unroll
      for (int e = 0; e < 4; ++e) band.element(i, j + e) = quad.x[e];
    }
  };
  const auto store = [&]<class T>(T, int row) {
    for_each_vector<sizeof(T)>(band, p.final_lines, share, row, [&](int i, int half, char* at, bool inside) {
      const auto word = [&](int w) {
        if constexpr (sizeof(T) == 4) {
          return __float_as_uint(band.element(i, 4 * half + w));
        } else {
          return pack<T>(band.element(i, 2 * w), band.element(i, 2 * w + 1));
        }
      };
      const uint4 vector{word(0), word(1), word(2), word(3)};
      if (inside) as_vector<uint4>(at) = vector;
    });
  };

  start_load(share.first_row);
  share.bring_token(p, share.begin);
#pragma unroll 1
  for (int left = kReadsRows ? 1 : p.turns, row = share.first_row; left > 0; --left, row += 1 << p.row_bits) {
    if constexpr (kBytes == 4) {
      widen(float{});
    } else {
      p.initial_lines.dtype == DType::kBf16 ? widen(Bf16{}) : widen(Fp16{});
    }
    if (left > 1) start_load(row + (1 << p.row_bits));
    band.step(row, share.begin, share.head, [&] {
      with_type(kBytes == 4 ? DType::kFp32 : p.final_lines.dtype, [&](auto type) { store(type, row); });
    });
  }
  band.finish_reading(share.begin, share.head);
}

// Padding gets zeros. So do the tokens past the last offset, of which there is at most one for each sequence.
FLA_DEVICE void write_zeros(const Params& p, int sequence, const Share& share) {
#pragma unroll 1
  for (int position = share.begin; share.slot < 0 && position < share.end; ++position)
    p.o.store(position, share.head, thread_index(), 0.0F);
  const int owned = p.sequences.packed() ? p.sequences.offset(p.sequences.count) : p.sequences.tokens;
  if (sequence < p.sequences.tokens - owned) p.o.store(owned + sequence, share.head, thread_index(), 0.0F);
}

// As many of the largest blocks as the patches in flight leave registers for.
constexpr int resident_blocks(int bytes, bool reads_rows) {
  return !reads_rows || bytes == 0 ? 2 : bytes == 4 ? 3 : 4;
}

// kBytes is 0 if the states are not in aligned vectors. With kPlain each sequence has one token, and its own
// index as its slot. Leaving the rest out of the code saves about 1 us at batch 16.
template <int kBytes, bool kTransposed, bool kReadsRows, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads, resident_blocks(kBytes, kReadsRows))
    decode_kernel(const __grid_constant__ Params p) {
  const int state = p.splits.quotient(block_index()), split = block_index() - state * p.splits.value;
  const int sequence = p.heads.quotient(state), head = state - sequence * p.heads.value;
  const TokenRange tokens = kPlain ? TokenRange{sequence, 0, 1} : p.sequences.sequence(sequence);
  const int begin = tokens.batch + tokens.begin;
  const Share share{kPlain ? sequence : p.slots.of(sequence), head, split << p.row_bits, begin,
                    begin + tokens.length};
  if (kPlain || (kBytes != 0 && share.slot >= 0 && tokens.length == 1)) {
    if constexpr (kBytes != 0) take_one_step<kBytes, kTransposed, kReadsRows>(p, share);
  } else if (share.slot >= 0) {
    take_steps<kReadsRows>(p, share);
  }
  if (!kPlain && split == 0) write_zeros(p, sequence, share);
}

template <bool kReadsRows, bool kPlain>
auto kernel_for(const Memories& initial, const Memories& final) {
  const int bytes = element_bytes(initial.tensor.dtype);
  const bool alike = !final.tensor.present() ||
                     (final.transposed == initial.transposed && element_bytes(final.tensor.dtype) >= bytes);
  if (!alike || !Lines::describe(initial.tensor) || !Lines::describe(final.tensor))
    return decode_kernel<0, false, kReadsRows, false>;
  if (bytes == 4)
    return initial.transposed ? decode_kernel<4, true, kReadsRows, kPlain>
                              : decode_kernel<4, false, kReadsRows, kPlain>;
  return initial.transposed ? decode_kernel<2, true, kReadsRows, kPlain>
                            : decode_kernel<2, false, kReadsRows, kPlain>;
}

// Of M's rows or columns, as a power of two covers them.
int bits_of(int size) { return static_cast<int>(std::bit_width(std::max(size, kWarpSize) - 1U)); }

}  // namespace

bool is_decode(const RecurrenceArgs& args) {
  const int64_t tokens = args.q.shape[1];
  return tokens <= 1 || (args.cu_seqlens && tokens < args.cu_seqlens.shape[0]);
}

void decode(const RecurrenceArgs& args, Stream stream) {
  const Steps in(args);
  if (in.sequences.count == 0) {
    zero_unowned_tokens(in.sequences, {args.o}, stream);
    return;
  }
  const Memories final{Input(args.final_state), in.reads_rows};
  Memories initial = in.initial;
  if (!args.initial_state) {  // its zeros are loaded in whichever way suits the final state
    initial.transposed = final.transposed;
    initial.tensor.dtype = final.tensor.dtype;
  }

  // A larger block has wider bands, whose lines fill cache lines if they run along the rows.
  const bool prefers_large =
      (initial.transposed || !in.reads_rows) && in.rows * in.columns > kMinThreads * kPatchElements;
  const int threads =
      prefers_large || std::max(in.rows, in.columns) > kMinThreads ? kMaxThreads : kMinThreads;
  const int column_bits = bits_of(in.columns), row_bits = bits_of(threads * kPatchElements >> column_bits);
  const int bands = ceil_div(in.rows, 1 << row_bits);
  const Params p{.splits = Divisor(in.reads_rows ? bands : 1),
                 .heads = Divisor(in.heads),
                 .group = Divisor(in.q.group),
                 .row_bits = row_bits,
                 .column_bits = column_bits,
                 .turns = static_cast<uint8_t>(in.reads_rows ? 1 : bands),
                 .erases = in.erases,
                 .initial_lines = Lines(initial.tensor),
                 .final_lines = Lines(final.tensor),
                 .o = Operand::of_tokens(args.o, in.sequences),
                 .source = TokenSource(in),
                 .slots = in.slots,
                 .sequences = in.sequences,
                 .initial = initial,
                 .final = final};
  const size_t shared_bytes = sizeof(Shared) - sizeof(float) * kInner * (kMaxThreads - threads);
  const bool plain = !args.cu_seqlens && !args.state_indices && in.sequences.tokens == 1;
  const auto choose = !in.reads_rows ? kernel_for<false, false>
                      : plain        ? kernel_for<true, true>
                                     : kernel_for<true, false>;
  launch(choose(initial, final),
         {int64_t{in.sequences.count} * in.heads * p.splits.value, threads, shared_bytes}, stream, p);
}

}  // namespace fla_verify::gpu
