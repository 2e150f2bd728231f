// Picks the kernel for a call of a recurrence.
#include "gpu/recurrences/recurrence.h"

#include <algorithm>

#include "gpu/core/check.h"
#include "gpu/recurrences/arguments.h"
#include "gpu/recurrences/chunked/recurrences.h"
#include "gpu/recurrences/recurrent/kernels.h"

namespace fla_verify::gpu {
namespace {

// A chunk costs the same however few tokens it holds, so below this mean length the recurrent kernel is used.
constexpr int64_t kShortestChunked = 32;

// Why the chunked kernel cannot serve the call; empty if it can.
std::string obstacle_to_chunks(const RecurrenceArgs& args) {
  if (args.beta.rank == 4) return "beta is per channel.";
  if (has_drafts(args)) return "the call needs the state after each token.";
  if (args.checkpoints && args.checkpoint_interval % kChunkTokens != 0)
    return "checkpoint_interval is " + std::to_string(args.checkpoint_interval) + ".";
  if (args.v.dtype != DType::kFp32 && args.q.dtype == args.v.dtype && args.k.dtype == args.v.dtype) return "";
  return "q, k and v are " + dtype_name(args.q.dtype) + ", " + dtype_name(args.k.dtype) + " and " +
         dtype_name(args.v.dtype) + ".";
}

bool prefers_chunks(const RecurrenceArgs& args) {
  const int64_t sequences = args.cu_seqlens ? args.cu_seqlens.shape[0] - 1 : 1;
  return args.batch_invariant || is_summarized(args) || args.q.shape[1] >= kShortestChunked * sequences;
}

// A checkpoint's offset may lie inside a chunk. So the chunked kernel leaves the state before that chunk
// here, and the recurrent one goes on from it.
Output take_states_before_offsets(Arena& arena, const RecurrenceArgs& args) {
  const auto [sequences, heads, keys, values] = args.checkpoint_state.shape;
  Output states = dense(static_cast<void*>(arena.take<float>(sequences * heads * keys * values)),
                        DType::kFp32, {sequences, heads, keys, values});
  if (args.op != Recurrence::kGatedOjaRule) states.strides = {states.strides[0], states.strides[1], 1, keys};
  return states;
}

RecurrencePlan plan_in_chunks(const RecurrenceArgs& args) {
  RecurrencePlan planned = plan_chunked(args);
  Arena arena;
  if (args.checkpoint_state) {
    Checker(traits_of(args.op).name).fits_device(recurrent_shared_bytes(args, true));
    take_states_before_offsets(arena, args);
  }
  planned.forward_workspace_bytes += arena.bytes();
  return planned;
}

void forward_in_chunks(const RecurrenceArgs& args, const Workspace& workspace, Stream stream) {
  if (!args.checkpoint_state) {
    chunked_forward(args, workspace, stream);
    return;
  }
  Arena arena(workspace);
  RecurrenceArgs whole_chunks = args;
  whole_chunks.checkpoint_state = take_states_before_offsets(arena, args);
  chunked_forward(whole_chunks, {arena.take<char>(0), workspace.bytes - arena.bytes()}, stream);
  resume_to_offsets(args, whole_chunks.checkpoint_state, kChunkTokens, stream);
}

RecurrencePlan plan_forward(const RecurrenceArgs& args, const Workspace& workspace) {
  const RecurrencePlan chosen = plan(args);
  Checker(traits_of(args.op).name).workspace("workspace", workspace, chosen.forward_workspace_bytes);
  return chosen;
}

RecurrencePlan plan_backward(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                             const Workspace& saved, const Workspace& workspace) {
  const RecurrencePlan chosen = plan(args);
  check_gradients(args, gradients);
  const Checker check(traits_of(args.op).name);
  check.workspace("saved", saved, chosen.saved_bytes);
  check.workspace("workspace", workspace, chosen.backward_workspace_bytes);
  return chosen;
}

}  // namespace

RecurrencePlan plan(const RecurrenceArgs& args) {
  check_arguments(args);
  const std::string obstacle = obstacle_to_chunks(args);
  if (args.kernel == RecurrenceKernel::kChunk && !obstacle.empty()) {
    Checker(traits_of(args.op).name)
        .unsupported(obstacle,
                     "the chunked kernel needs one 16-bit type and one beta for each head, and has a state "
                     "every 64 tokens.",
                     "use the recurrent kernel, or let the library choose.");
  }
  const bool chunked = args.kernel == RecurrenceKernel::kAuto ? obstacle.empty() && prefers_chunks(args)
                                                              : args.kernel == RecurrenceKernel::kChunk;
  if (is_summarized(args) && !chunked) {
    Checker(traits_of(args.op).name)
        .unsupported("sequences are listed for a summary.", "only the chunked kernel finds those.",
                     "make one call from zeros for E, and one from the identity for F.");
  }
  if (chunked) return plan_in_chunks(args);
  Checker(traits_of(args.op).name)
      .fits_device(std::max(recurrent_shared_bytes(args),
                            args.forward_only ? 0 : recurrent_backward_shared_bytes(args)),
                   "use the chunked kernel, or head sizes of at most 128.");
  return {.kernel = RecurrenceKernel::kRecurrent,
          .forward_workspace_bytes = recurrent_workspace_bytes(args),
          .backward_workspace_bytes = recurrent_backward_workspace_bytes(args)};
}

void recurrence(const RecurrenceArgs& args, const Workspace& workspace, Stream stream) {
  const bool chunked = plan_forward(args, workspace).kernel == RecurrenceKernel::kChunk;
  (chunked ? forward_in_chunks : recurrent_forward)(args, workspace, stream);
}

void recurrence_backward(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                         const Workspace& saved, const Workspace& workspace, Stream stream) {
  if (plan_backward(args, gradients, saved, workspace).kernel == RecurrenceKernel::kChunk) {
    chunked_backward(args, gradients, saved, workspace, stream);
  } else {
    recurrent_backward(args, gradients, workspace, stream);
  }
}

void summarize(const RecurrenceArgs& args, const Output& summaries, const Workspace& workspace,
               Stream stream) {
  plan_forward(args, workspace);
  check_summaries(args, summaries, false);
  chunked_summaries(args, summaries, workspace, stream);
}

void summarize_backward(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                        const Output& summaries, const Workspace& saved, const Workspace& workspace,
                        Stream stream) {
  plan_backward(args, gradients, saved, workspace);
  check_summaries(args, summaries, true);
  chunked_backward_summaries(args, gradients, summaries, saved, workspace, stream);
}

}  // namespace fla_verify::gpu
