// The chunked kernels behind recurrences/recurrence.h. They take arguments that have been checked.
#pragma once

#include "gpu/recurrences/recurrence.h"

namespace fla_verify::gpu {

RecurrencePlan plan_chunked(const RecurrenceArgs& args);
void chunked_forward(const RecurrenceArgs& args, const Workspace& workspace, Stream stream);
void chunked_backward(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                      const Workspace& saved, const Workspace& workspace, Stream stream);

}  // namespace fla_verify::gpu
