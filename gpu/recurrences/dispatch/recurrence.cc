// Picks the kernel for a call of a recurrence.
#include "gpu/recurrences/recurrence.h"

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
  if (args.initial_state.dtype != DType::kFp32 || args.final_state.dtype != DType::kFp32)
    return "a state has 16 bits.";
  if (args.v.dtype != DType::kFp32 && args.q.dtype == args.v.dtype && args.k.dtype == args.v.dtype) return "";
  return "q, k and v are " + dtype_name(args.q.dtype) + ", " + dtype_name(args.k.dtype) + " and " +
         dtype_name(args.v.dtype) + ".";
}

bool fills_chunks(const RecurrenceArgs& args) {
  const int64_t sequences = args.cu_seqlens ? args.cu_seqlens.shape[0] - 1 : 1;
  return args.q.shape[1] >= kShortestChunked * sequences;
}

}  // namespace

RecurrencePlan plan(const RecurrenceArgs& args) {
  check_arguments(args);
  const std::string obstacle = obstacle_to_chunks(args);
  if (args.kernel == RecurrenceKernel::kChunk && !obstacle.empty()) {
    Checker(traits_of(args.op).name)
        .unsupported(obstacle,
                     "the chunked kernel needs one 16-bit type, one beta for each head and fp32 states.",
                     "use the recurrent kernel, or let the library choose.");
  }
  const bool chunked = args.kernel == RecurrenceKernel::kAuto ? obstacle.empty() && fills_chunks(args)
                                                              : args.kernel == RecurrenceKernel::kChunk;
  if (chunked) return plan_chunked(args);
  return {.kernel = RecurrenceKernel::kRecurrent,
          .forward_workspace_bytes = recurrent_workspace_bytes(args),
          .backward_workspace_bytes = recurrent_backward_workspace_bytes(args)};
}

void recurrence(const RecurrenceArgs& args, const Workspace& workspace, Stream stream) {
  const RecurrencePlan chosen = plan(args);
  Checker(traits_of(args.op).name).workspace("workspace", workspace, chosen.forward_workspace_bytes);
  (chosen.kernel == RecurrenceKernel::kChunk ? chunked_forward : recurrent_forward)(args, workspace, stream);
}

void recurrence_backward(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                         const Workspace& saved, const Workspace& workspace, Stream stream) {
  const RecurrencePlan chosen = plan(args);
  check_gradients(args, gradients);
  const Checker check(traits_of(args.op).name);
  check.workspace("saved", saved, chosen.saved_bytes);
  check.workspace("workspace", workspace, chosen.backward_workspace_bytes);
  if (chosen.kernel == RecurrenceKernel::kChunk) {
    chunked_backward(args, gradients, saved, workspace, stream);
  } else {
    recurrent_backward(args, gradients, workspace, stream);
  }
}

}  // namespace fla_verify::gpu
