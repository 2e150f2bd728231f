#pragma once

#include "verify/formats/files/dump.h"

namespace fla_verify::cli {

// A PickleReader. The Python on the PATH, or $FLA_VERIFY_PYTHON, runs fla_verify/_pickles.py, which writes
// each file again as safetensors, in a temporary folder that lives as long as the dumps do.
std::map<std::string, Dump> list_pickles(const Sources& files);

}  // namespace fla_verify::cli
