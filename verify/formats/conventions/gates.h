// A gate between its own form, a natural logarithm per token, and a convention's.
//
//   linear       a = exp(g)                              dg = a da
//   base b, sum  G_t = sum of g_s / ln b over s <= t     dg_t = sum of dG_s / ln b over s >= t
//
// Sums run within a chunk or a sequence. All tensors here are token-major, and `call` gives the sequences.
#pragma once

#include "reference/core/call.h"
#include "verify/formats/conventions/convention.h"

namespace fla_verify {

// The gate that the convention spells differently, or null. A raw gate, which the kernel activates, is not.
const Field* respelled_gate(const Call& call, const Convention& convention);

// The nearest gate whose spelling fp32 holds exactly, however the tokens are later cut into pieces; in fp64.
Tensor expressible_gate(const Call& call, const Tensor& gate, const Convention& convention);

Tensor spell_gate(const Call& call, const Tensor& gate, const Convention& convention);
Tensor read_gate(const Call& call, const Tensor& spelled, const Convention& convention);  // in fp64

// These keep the gradient's type. `gate` is in its own form.
Tensor spell_gate_gradient(const Call& call, const Tensor& gate, const Tensor& gradient,
                           const Convention& convention);
Tensor read_gate_gradient(const Call& call, const Tensor& gate, const Tensor& spelled,
                          const Convention& convention);

}  // namespace fla_verify
