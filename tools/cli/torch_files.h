#pragma once

#include "verify/files/dump.h"

namespace fla_verify::cli {

// A TorchReader. The Python on the PATH, or $FLA_VERIFY_PYTHON, loads each file with torch's weights-only
// loader and writes it again as safetensors, in a temporary folder that lives as long as the dumps do.
std::map<std::string, Dump> list_torch_files(const Sources& files);

}  // namespace fla_verify::cli
