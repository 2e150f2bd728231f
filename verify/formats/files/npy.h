// NumPy's .npy format: a magic string, a version, a header that is a Python dict, then the elements.
#pragma once

#include <optional>

#include "verify/formats/files/stored.h"

namespace fla_verify {

// One tensor with an empty name; or one value, for a string or None. Nothing for any other array of objects,
// which is a pickle. Records are skipped with a note under `label`. Throws InputError.
std::optional<Dump> list_npy(const Source& source, const std::string& label);

}  // namespace fla_verify
