// Passes over whole tensors that apply a recurrence's input options, and that take gradients back through
// them. They let a kernel be written for plain inputs alone. What they give past the last offset is
// unspecified.
#pragma once

#include "gpu/core/check.h"
#include "gpu/recurrences/preprocess/tokens.cuh"

namespace fla_verify::gpu {

// unit = x / sqrt(sum(x^2) + 1e-6), for each row of [B, T, H, D].
void normalize_rows(const Input& x, const Output& unit, Stream stream);

// The gradient of x [B, T, H, D], from that of each of the HV heads that use it, normalized or as it is.
// If HV is H, `per_head` may be `dx` itself.
void key_gradient(const Input& x, bool normalized, const Input& per_head, const Output& dx, Stream stream);

// Log decays [B, T, HV] or [B, T, HV, D] from raw gates.
void activate_gates(const Input& raw, const GateRule& rule, const Output& log_decays, Stream stream);

struct RawGateGradients {
  Output raw, A_log, dt_bias;
};

// Scratch memory for raw_gate_gradients.
float2* take_gate_partials(Arena& arena, const Input& raw);

// From the gradient of the log decays. Sums over tokens are in a fixed order.
void raw_gate_gradients(const Input& raw, const GateRule& rule, const Sequences& sequences,
                        const Input& dlog_decays, const RawGateGradients& gradients, float2* partials,
                        Stream stream);

}  // namespace fla_verify::gpu
