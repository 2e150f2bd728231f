// The kernels behind oja.h. They take arguments that have been checked.
#pragma once

#include "gpu/oja/oja.h"

namespace fla_verify::gpu {

OjaPlan plan_chunked_oja(const OjaArgs& args);
void chunked_oja(const OjaArgs& args, const Workspace& workspace, Stream stream);
void chunked_oja_backward(const OjaArgs& args, const OjaGradients& gradients, const Workspace& saved,
                          const Workspace& workspace, Stream stream);

size_t recurrent_oja_workspace_bytes(const OjaArgs& args);
void recurrent_oja(const OjaArgs& args, const Workspace& workspace, Stream stream);

// The recurrent kernel's form for about one token a sequence, which it calls when that applies.
bool is_oja_decode(const OjaArgs& args);
void decode_oja(const OjaArgs& args, Stream stream);

}  // namespace fla_verify::gpu
