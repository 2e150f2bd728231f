// Zip archives, as NumPy, torch and people write them: stored or deflated, with or without zip64.
#pragma once

#include "verify/formats/files/io.h"

namespace fla_verify {

// The archive's files, each unpacked only when it is read. Throws InputError.
Sources list_zip(const Source& archive);

}  // namespace fla_verify
