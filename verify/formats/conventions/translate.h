// Calls and results between the operators' own form and a convention's.
//
// Some spellings round: exp(g) in fp32, or q times the scale in bf16. Charging that to the kernel would fail
// a correct one. So a call is first made expressible, which does the rounding; the oracle judges that call,
// and spelling it loses nothing more.
#pragma once

#include <string>

#include "reference/core/call.h"
#include "verify/formats/conventions/convention.h"

namespace fla_verify {

// The nearest call that the convention spells exactly.
Call expressible(const Call& call, const Convention& convention);

// Why a kernel of this convention cannot be asked this call. Empty if it can.
std::string obstacle(const Call& call, const Convention& convention);

// An expressible call as the kernel takes it.
Call spell_call(const Call& call, const Convention& convention);

// Any of the results of `call`, which is in the operators' own form. Gradients follow the chain rule.
Tensors spell_results(const Call& call, const Tensors& results, const Convention& convention);
Tensors read_results(const Call& call, const Tensors& spelled, const Convention& convention);

// The inverse of spell_call.
Call read_spelled_call(const Call& spelled, const Convention& convention);

// Whether the two have the same options, and the same tensors bit for bit.
bool same_arguments(const Call& a, const Call& b);

}  // namespace fla_verify
