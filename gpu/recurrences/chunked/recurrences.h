// The chunked kernels behind recurrences/recurrence.h. They take arguments that have been checked.
#pragma once

#include "gpu/recurrences/recurrence.h"

namespace fla_verify::gpu {

inline constexpr int kChunkTokens = 64;

RecurrencePlan plan_chunked(const RecurrenceArgs& args);
// Rounds each of checkpoint_offsets down to a whole number of chunks, which may be none.
void chunked_forward(const RecurrenceArgs& args, const Workspace& workspace, Stream stream);
void chunked_backward(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                      const Workspace& saved, const Workspace& workspace, Stream stream);

void chunked_summaries(const RecurrenceArgs& args, const Output& summaries, const Workspace& workspace,
                       Stream stream);
void chunked_backward_summaries(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                                const Output& summaries, const Workspace& saved, const Workspace& workspace,
                                Stream stream);

}  // namespace fla_verify::gpu
