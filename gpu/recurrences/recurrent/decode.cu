// One step of a recurrence for each sequence, in one launch, on bands of the state (band.cuh). A large batch
// is bound by memory: the state streams through registers once, and each of Oja's bands loads while the one
// before it is updated. A small one is bound by latency, so a thread starts every load, of the token and of
// the state, before it waits for any.
//
// States that are not aligned vectors, and packed sequences with more tokens after all, take a slower path.
#include "gpu/recurrences/recurrent/drafts.cuh"
#include "gpu/recurrences/recurrent/kernels.h"

namespace fla_verify::gpu {
namespace {

using namespace recurrent;

template <int kBytes, bool kTransposed, bool kReadsRows>
FLA_DEVICE void take_one_step(const BandParams& p, const BandPlace& place, Position position, int64_t source,
                              int64_t target) {
  Band<kBytes, kTransposed, kReadsRows> band{p};
  const int head = place.head;
  auto loaded = band.start_load(p.initial_lines, source, head, place.first_row);
  p.source.finish(p.fetch(position, head), band.shared.token);
#pragma unroll 1
  for (int left = kReadsRows ? 1 : p.turns, row = place.first_row; left > 0; --left, row += 1 << p.row_bits) {
    band.widen(loaded, p.initial_lines.dtype);
    if (left > 1) loaded = band.start_load(p.initial_lines, source, head, row + (1 << p.row_bits));
    band.step(row, position, head, [&] { band.store(p.final_lines, target, head, row); });
  }
  band.finish_reading(position, head);
}

template <bool kReadsRows>
FLA_OUTLINED void take_slow_steps(const DraftParams& p) {
  take_tokens<0, false, kReadsRows>(p, Share(p));
}

// As many of the largest blocks as the patches in flight leave registers for.
constexpr int resident_blocks(int bytes, bool reads_rows) { return !reads_rows ? 2 : bytes == 4 ? 3 : 4; }

template <int kBytes, bool kTransposed, bool kReadsRows>
__global__ void __launch_bounds__(kMaxThreads, resident_blocks(kBytes, kReadsRows))
    decode_kernel(const __grid_constant__ DraftParams p) {
  const Share share(p);
  if (share.slot >= 0 && share.tokens.length == 1) {
    take_one_step<kBytes, kTransposed, kReadsRows>(p, share, share.position(0), share.source, share.target);
  } else if (share.slot >= 0) {
    take_slow_steps<kReadsRows>(p);
  }
  share.write_zeros(p);
}

// Each sequence has one token, and its own index as its slot. Leaving the rest out of the code saves about
// 1 us at batch 16.
template <int kBytes, bool kTransposed>
__global__ void __launch_bounds__(kMaxThreads, resident_blocks(kBytes, true))
    plain_decode_kernel(const __grid_constant__ BandParams p) {
  const BandPlace place(p);
  const auto slot = static_cast<uint32_t>(place.sequence);
  take_one_step<kBytes, kTransposed, true>(p, place, {place.sequence, 0}, slot, slot);
}

bool is_plain(const RecurrenceArgs& args) {
  return !args.cu_seqlens && !args.state_indices && !args.has_initial_state && args.q.shape[1] == 1;
}

template <int kBytes, bool kTransposed>
void launch_decode(const RecurrenceArgs& args, const DraftParams& p, Stream stream) {
  const Grid grid = p.grid(p.sequences.count);
  if (args.op == Recurrence::kGatedOjaRule) {
    launch(decode_kernel<kBytes, kTransposed, false>, grid, stream, p);
  } else if (!is_plain(args)) {
    launch(decode_kernel<kBytes, kTransposed, true>, grid, stream, p);
  } else {
    launch<BandParams>(plain_decode_kernel<kBytes, kTransposed>, grid, stream, p);
  }
}

}  // namespace

bool is_decode(const RecurrenceArgs& args) {
  const int64_t tokens = args.q.shape[1];
  return tokens <= 1 || (args.cu_seqlens && tokens < args.cu_seqlens.shape[0]);
}

void decode(const RecurrenceArgs& args, Stream stream) {
  Steps in(args);
  load_zeros_like(in, in.final);
  const DraftParams p(in, args.o);
  const int bytes = p.vector_bytes();
  if (bytes == 0 || in.sequences.count == 0) {
    take_drafts(args, stream);
    return;
  }
  if (is_plain(args) && launch_layer_step(in, p, stream)) return;
  if (in.initial.transposed) {
    (bytes == 4 ? launch_decode<4, true> : launch_decode<2, true>)(args, p, stream);
  } else {
    (bytes == 4 ? launch_decode<4, false> : launch_decode<2, false>)(args, p, stream);
  }
}

}  // namespace fla_verify::gpu
