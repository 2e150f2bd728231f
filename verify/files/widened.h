// The part of binding that concerns types which were widened for saving.
#pragma once

#include "verify/files/binding.h"

namespace fla_verify {

// Undoes a conversion to float32 or float64, which is how bf16 gets into NumPy, where the stored values show
// it. No type is restored that is coarser than a stated precision. With `needs_output`, inputs alone are no
// evidence: someone may have chosen round numbers for an fp32 kernel.
void restore_types(Bound& bound, bool needs_output);

}  // namespace fla_verify
