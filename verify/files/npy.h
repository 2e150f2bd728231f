// NumPy's .npy format: a magic string, a version, a header that is a Python dict, then the elements.
#pragma once

#include "verify/files/stored.h"

namespace fla_verify {

// One tensor with an empty name; or one value, for a string. An array of objects is a pickle, and is skipped
// with a note under `label`. Throws InputError.
Dump list_npy(const Source& source, const std::string& label);

}  // namespace fla_verify
