// The token-by-token kernels behind recurrence.h. They take arguments that have been checked.
#pragma once

#include "gpu/recurrences/recurrence.h"

namespace fla_verify::gpu {

// The least shared memory of recurrent_forward, or of resume_to_offsets.
size_t recurrent_shared_bytes(const RecurrenceArgs& args, bool resumes = false);
size_t recurrent_workspace_bytes(const RecurrenceArgs& args);
void recurrent_forward(const RecurrenceArgs& args, const Workspace& workspace, Stream stream);

// The forward's form for about one token a sequence, which it calls when that applies.
bool is_decode(const RecurrenceArgs& args);
void decode(const RecurrenceArgs& args, Stream stream);

// Its form for calls that store states along the way, or are batch-invariant.
void take_drafts(const RecurrenceArgs& args, Stream stream);

// Fills checkpoint_state, given the states [N, HV, K, V] at the last multiple of `step` up to each offset.
void resume_to_offsets(const RecurrenceArgs& args, const Input& states, int step, Stream stream);

// Needs nothing from the forward.
size_t recurrent_backward_shared_bytes(const RecurrenceArgs& args);
size_t recurrent_backward_workspace_bytes(const RecurrenceArgs& args);
void recurrent_backward(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                        const Workspace& workspace, Stream stream);

}  // namespace fla_verify::gpu
