// Passes that take gradients back through a recurrence's input options. What they give past the last offset
// is unspecified.
#pragma once

#include "gpu/core/check.h"
#include "gpu/recurrences/preprocess/tokens.cuh"

namespace fla_verify::gpu {

// The gradient of x [B, T, H, D], from that of each of the HV heads that use it, normalized or as it is.
// If HV is H, `per_head` may be `dx` itself.
void key_gradient(const Input& x, bool normalized, const Input& per_head, const Output& dx, Stream stream);

// Runs of tokens: each chunk slot of the sequences, in this many parts.
struct ChunkSpans {
  Sequences sequences;
  int chunk_size, parts;

  FLA_HOST_DEVICE int64_t count() const { return sequences.chunk_slots(chunk_size) * parts; }
};

// Adds up terms [span, head, channel] of the gradients of dt_bias and of A_log, in a fixed order. Those of
// idle slots are not read.
void sum_gate_partials(const float2* partials, const ChunkSpans& spans, int channels, const Output& dA_log,
                       const Output& ddt_bias, Stream stream);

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
