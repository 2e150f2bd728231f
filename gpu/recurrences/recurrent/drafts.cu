// A few tokens for each sequence, with a state stored after any of them, in one launch: see drafts.cuh. The
// state is read once and stays in registers, so the floor is that of writing the stored ones.
#include "gpu/recurrences/recurrent/drafts.cuh"

#include <numeric>

#include "gpu/recurrences/recurrent/kernels.h"

namespace fla_verify::gpu {
namespace {

using namespace recurrent;

template <int kBytes, bool kTransposed, bool kReadsRows>
__global__ void __launch_bounds__(kMaxThreads, 2) drafts_kernel(const __grid_constant__ DraftParams p) {
  const Share share(p);
  if (share.slot >= 0) take_tokens<kBytes, kTransposed, kReadsRows>(p, share);
  share.write_zeros(p);
}

// The kernel for states of any layout has one order of sums, whatever the call.
void launch_drafts(const DraftParams& p, bool reads_rows, bool any_layout, Stream stream) {
  const int bytes = any_layout ? 0 : p.vector_bytes();
  const bool transposed = p.initial.transposed;
  const auto kernel = !reads_rows  ? drafts_kernel<0, false, false>
                      : bytes == 0 ? drafts_kernel<0, false, true>
                      : bytes == 4
                          ? (transposed ? drafts_kernel<4, true, true> : drafts_kernel<4, false, true>)
                          : (transposed ? drafts_kernel<2, true, true> : drafts_kernel<2, false, true>);
  launch(kernel, p.grid(p.sequences.count), stream, p);
}

// One axis, with a stride that divides both the batch's and the token's, numbers all the tokens' states.
void add_token_states(DraftParams& p, const RecurrenceArgs& args, bool reads_rows) {
  Input states = args.token_states;
  const int64_t token_stride = states.strides[0];
  const int64_t batch_stride = args.token_states_batch_stride.value_or(args.q.shape[1] * token_stride);
  states.strides[0] = std::max(std::gcd(batch_stride, token_stride), int64_t{1});
  p.batch_pitch = batch_stride / states.strides[0];
  p.token_pitch = token_stride / states.strides[0];
  p.add(Store::kTokenStates, {states, reads_rows});
}

}  // namespace

void take_drafts(const RecurrenceArgs& args, Stream stream) {
  Steps in(args);
  if (in.sequences.count == 0) zero_unowned_tokens(in.sequences, {args.o}, stream);
  const auto memories = [&](const Input& states) { return Memories(states, in.reads_rows); };
  load_zeros_like(in, args.token_states ? memories(args.token_states) : in.final);
  DraftParams p(in, args.o);
  p.token_slots = args.token_state_indices;
  p.parents = args.parent_tokens;
  p.checkpoints = in.checkpoints;
  if ((args.token_state_indices || args.num_accepted_tokens) && !args.disable_state_update)
    p.add(Store::kTokenSlots, in.initial);
  add_token_states(p, args, in.reads_rows);
  p.add(Store::kIntervals, memories(args.checkpoints));
  p.add(Store::kOffset, memories(args.checkpoint_state));
  if (args.batch_invariant || !launch_drafts_by_rows(in, p, stream))
    launch_drafts(p, in.reads_rows, args.batch_invariant, stream);
}

}  // namespace fla_verify::gpu
