// One step of a recurrence for each sequence, in one launch. A large batch is bound by memory: the state
// streams through registers once, in 16-byte accesses along whichever of its axes is contiguous. A small one
// is bound by latency, so a thread starts to load the state before it prepares the token.
//
// Ownership
//   Block:  one (sequence, head) and some bands of M's rows, which it takes in turn while the next one loads.
//           It has fewer if that helps to fill the GPU, but all of Oja's, whose o sums over the rows.
//   Thread: a patch of 32 elements in each band. Sums go through shuffles along a contiguous row, and
//           otherwise through shared memory. Their order does not depend on the batch.
//   Every element of the state is only ever touched by one thread, so the update may be in place.
//
// States that are not aligned vectors, and packed sequences with more tokens after all, take a slower path.
//
// Shared memory: 11 KB, or 15 KB if K or V is above 128.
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
constexpr int kPadding = 4;                  // of each vector of partial sums, against bank conflicts
constexpr int kBlocksPerMultiprocessor = 3;  // below so many, a state is shared among more blocks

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

struct Params {
  Divisor splits, heads, group;  // the blocks of one state; HV; HV / H
  int turns;                     // the bands of one block
  int row_bits, column_bits;     // a band has 2^row_bits rows and 2^column_bits columns
  bool erases, reads_rows;
  StateSlots slots;
  Sequences sequences;
  Memories initial, final;
  Operand o;
  TokenSource source;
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
    p.source.bring(shared_memory<Shared>().token, position, head, p.group.quotient(head));
  }
};

// A thread's patch of a band. Along the inner axis it is two runs of 4. If kSpread they lie apart, so that
// neighbouring threads have neighbouring 16 bytes of an fp32 state.
template <bool kTransposed, bool kSpread>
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

  FLA_DEVICE void write(int first_row) {
    const Run<kColumns> x = part_of<kColumns>(shared.token.vectors[DecodeToken::kX]);
    patch.decay(part_of<kColumns>(shared.token.decay));
    const float predicted = row_sum(x);
    const auto correction = [&] {
      const int row = first_row + held_row();
      return shared.token.beta[row] *
             (shared.token.vectors[DecodeToken::kY][row] - (p.erases ? predicted : 0.0F));
    };
    if constexpr (kTransposed) {
      if (holds_row()) shared.u[held_row()] = correction();
      sync_block();
      patch.add(part_of<kRows>(shared.u), x);
    } else {
      const float held = correction();
      Run<kRows> u;
#pragma unroll
      for (int r = 0; r < kRows; ++r) u.x[r] = shuffle(held, (lane_index() & -kRows) + r);
      patch.add(u, x);
    }
  }

  FLA_DEVICE void read(int first_row, int position, int head) {
    if (!p.reads_rows) {
      patch.add_column_sums(column_sums.x, part_of<kRows>(shared.token.vectors[DecodeToken::kQ] + first_row));
      return;
    }
    const float o = row_sum(part_of<kColumns>(shared.token.vectors[DecodeToken::kQ]));
    if (holds_row()) p.o.store(position, head, first_row + held_row(), o);
    if (kTransposed) sync_block();
  }

  // Follows the reading of a token's last band.
  FLA_DEVICE void finish_reading(int position, int head) {
    if (p.reads_rows) return;
    p.o.store(position, head, thread_index(), sum_through_shared(column_sums));
    column_sums = {};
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

  FLA_DEVICE float row_sum(const Run<kColumns>& vector) const {
    Run<kRows> sums{};
    patch.add_row_sums(sums.x, vector);
    if constexpr (kTransposed) {
      return sum_through_shared(sums);
    } else {
      fold_lanes<kRows, kRows / 2>(sums.x);
#pragma unroll
      for (int mask = kRows; mask < kWarpSize; mask *= 2) {
        const float other = shuffle_xor(sums.x[0], mask);
        if (mask < across) sums.x[0] += other;
      }
      return sums.x[0];
    }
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
FLA_OUTLINED void take_steps(const Params& p, Share share) {
  Band<false, false> band{p};
  Patch<kOuter, kInner> kept[kMaxBands];
  for (int position = share.begin; position == share.begin || position < share.end; ++position) {
    const bool live = position < share.end;  // an empty sequence's state is only copied
    if (live) share.bring_token(p, position);
#pragma unroll 1
    for (int turn = 0; turn < p.turns; ++turn) {
      const int row = share.first_row + (turn << p.row_bits);
      if (position == share.begin) {
        band.patch.load(p.initial, share.slot, share.head, row + band.outer, band.inner);
      } else {
        band.patch = kept[turn];
      }
      if (live) band.write(row);
      if (live) band.read(row, position, share.head);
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

// A thread's patch of a state in aligned vectors, band after band.
template <bool kTransposed>
struct Cursor {
  char* corner;
  int64_t pitch;        // bytes from one line of the patch to the next
  int gap;              // elements from its first run to its second
  int lines, elements;  // that the state has from the corner on

  template <bool kSpread>
  FLA_DEVICE Cursor(const Band<kTransposed, kSpread>& band, const GlobalTensor& states, const Share& share,
                    int bytes)
      : pitch(states.strides[2] * bytes), gap(band.gap) {
    const int outer = band.outer + (kTransposed ? 0 : share.first_row),
              inner = band.inner + (kTransposed ? share.first_row : 0);
    const int64_t first =
        share.slot * states.strides[0] + static_cast<uint32_t>(share.head) * states.strides[1];
    corner = states.data + (first + inner) * bytes + static_cast<uint32_t>(outer) * pitch;
    corner = in_global_memory(pinned(corner));
    lines = states.rows - outer;
    elements = states.columns - inner;
  }

  // Calls visit(line, half, vector, inside) for each 16 bytes of the patch, and moves on by `rows` of M.
  template <int kBytes, class Visit>
  FLA_DEVICE void visit_and_advance(int rows, Visit visit) {
    char* line = corner;
#pragma unroll
    for (int i = 0; i < kOuter; ++i, line += pitch) {
#pragma unroll
      for (int half = 0; half < kBytes / 2; ++half)
        visit(i, half, line + half * gap * kBytes, lines > 0 && half * gap < elements);
    }
    corner += kTransposed ? rows * kBytes : static_cast<uint32_t>(rows) * pitch;
    (kTransposed ? elements : lines) -= rows;
  }
};

// One token, and states in aligned vectors. The initial one has kBytes to an element, and the final no fewer.
template <int kBytes, bool kTransposed>
FLA_DEVICE void take_one_step(const Params& p, const Share& share) {
  Band<kTransposed, kBytes == 4> band{p};
  alignas(16) uint4 loaded[kOuter][kBytes / 2];
  const int rows = 1 << p.row_bits;
  Cursor<kTransposed> source(band, p.initial.tensor, share, kBytes);
  const auto start_load = [&] {
    source.template visit_and_advance<kBytes>(rows, [&](int i, int half, const char* at, bool inside) {
      loaded[i][half] = inside ? as_vector<uint4>(at) : uint4{};
    });
  };
  start_load();
  Cursor<kTransposed> target(band, p.final.tensor, share,
                             kBytes == 4 ? 4 : element_bytes(p.final.tensor.dtype));
  const auto widen = [&]<class T>(T) {
#pragma unroll
    for (int n = 0; n < kPatchElements; n += 4) {
      const int i = n / kInner, j = n % kInner;
      const Quad quad = read_quad(reinterpret_cast<const T*>(loaded[i]) + j, kDTypeOf<T>);
#pragma unroll
      for (int e = 0; e < 4; ++e) band.element(i, j + e) = quad.x[e];
    }
  };
  const auto store = [&]<class T>(T) {
    target.template visit_and_advance<sizeof(T)>(rows, [&](int i, int half, char* at, bool inside) {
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

  share.bring_token(p, share.begin);
#pragma unroll 1
  for (int left = p.turns, row = share.first_row; left > 0; --left, row += rows) {
    if constexpr (kBytes == 4) {
      widen(float{});
    } else {
      p.initial.tensor.dtype == DType::kBf16 ? widen(Bf16{}) : widen(Fp16{});
    }
    if (left > 1) start_load();
    band.write(row);
    with_type(kBytes == 4 ? DType::kFp32 : p.final.tensor.dtype, store);
    band.read(row, share.begin, share.head);
  }
  band.finish_reading(share.begin, share.head);
}

// kBytes is 0 if the states are not in aligned vectors.
template <int kBytes, bool kTransposed>
__global__ void __launch_bounds__(kMaxThreads, 2) decode_kernel(const __grid_constant__ Params p) {
  const int state = p.splits.quotient(block_index()), split = block_index() - state * p.splits.value;
  const int sequence = p.heads.quotient(state), head = state - sequence * p.heads.value;
  const int64_t slot = p.slots.of(sequence);
  const TokenRange tokens = p.sequences.sequence(sequence);
  const int begin = tokens.batch + tokens.begin;
  const Share share{slot, head, split * p.turns << p.row_bits, begin, begin + tokens.length};

  if (slot < 0) {  // padding
#pragma unroll 1
    for (int position = begin; position < share.end; ++position)
      p.o.store(position, head, thread_index(), 0.0F);
  } else if constexpr (kBytes == 0) {
    take_steps(p, share);
  } else {
    tokens.length == 1 ? take_one_step<kBytes, kTransposed>(p, share) : take_steps(p, share);
  }

  // The tokens past the last offset get zeros. There is at most one for each sequence.
  if (!p.sequences.packed() || split != 0) return;
  const int owned = p.sequences.offset(p.sequences.count);
  if (sequence < p.sequences.tokens - owned) p.o.store(owned + sequence, head, thread_index(), 0.0F);
}

auto kernel_for(const Memories& initial, const Memories& final) {
  const auto in_vectors = [&](const Memories& memories) {
    const GlobalTensor& states = memories.tensor;
    return !states.present() || (states.vectorized && states.rows % kOuter == 0 &&
                                 states.columns % kInner == 0 && memories.transposed == initial.transposed);
  };
  const int bytes = element_bytes(initial.tensor.dtype);
  if (!in_vectors(initial) || !in_vectors(final) || element_bytes(final.tensor.dtype) < bytes)
    return decode_kernel<0, false>;
  if (bytes == 4) return initial.transposed ? decode_kernel<4, true> : decode_kernel<4, false>;
  return initial.transposed ? decode_kernel<2, true> : decode_kernel<2, false>;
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

  const int threads = std::max(in.rows, in.columns) > kMinThreads ? kMaxThreads : kMinThreads;
  const int column_bits = bits_of(in.columns), row_bits = bits_of(threads * kPatchElements >> column_bits);
  const int bands = ceil_div(in.rows, 1 << row_bits);
  const int64_t states = int64_t{in.sequences.count} * in.heads;
  const int enough = kBlocksPerMultiprocessor * device_limits().multiprocessors;
  int turns = in.reads_rows && (initial.tensor.dtype == DType::kFp32 || initial.transposed) ? 1 : bands;
  while (in.reads_rows && turns > 1 && (bands % turns != 0 || states * (bands / turns) < enough)) --turns;

  const Params p{.splits = Divisor(bands / turns),
                 .heads = Divisor(in.heads),
                 .group = Divisor(in.q.group),
                 .turns = turns,
                 .row_bits = row_bits,
                 .column_bits = column_bits,
                 .erases = in.erases,
                 .reads_rows = in.reads_rows,
                 .slots = in.slots,
                 .sequences = in.sequences,
                 .initial = initial,
                 .final = final,
                 .o = Operand::of_tokens(args.o, in.sequences),
                 .source = TokenSource(in)};
  const size_t shared_bytes = sizeof(Shared) - sizeof(float) * kInner * (kMaxThreads - threads);
  Grid grid{states * p.splits.value, threads, shared_bytes};
  launch(kernel_for(initial, final), grid, stream, p);
}

}  // namespace fla_verify::gpu
