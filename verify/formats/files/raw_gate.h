// The part of binding that concerns a gate which the kernel activates itself, from A_log and dt_bias.
#pragma once

#include "verify/formats/files/binding.h"

namespace fla_verify {

// Operators activate a gate whenever A_log is given. flash-linear-attention does so only under this flag.
inline constexpr const char* kGateInKernel = "use_gate_in_kernel";

// Makes the tensors say what that metadata key does, and removes it. `rate_is_none` is whether the call is
// known to have had no A_log, which then stands for 0. Throws InputError.
void apply_gate_flag(Bound& bound, bool rate_is_none);

// Gives A_log, dt_bias and their gradients the description's axes. Kernels take them flat, or with axes of
// size 1 for broadcasting.
void restore_gate_shapes(Bound& bound);

}  // namespace fla_verify
