// The part of binding that concerns stored types which are not the ones that the kernel computed in.
#pragma once

#include "verify/formats/files/binding.h"

namespace fla_verify {

// Undoes a conversion to float32 or float64, which is how bf16 gets into NumPy, where the stored values show
// it. No type is restored that is coarser than a stated precision. With `needs_output`, inputs alone are no
// evidence: someone may have chosen round numbers for an fp32 kernel.
void restore_types(Bound& bound, bool needs_output);

// Under autocast, the inputs of the main type differ among themselves or from the output. They are widened to
// one type, and the narrowest gives the precision unless one is stated.
void unify_types(Bound& bound);

}  // namespace fla_verify
