// A JSON file in a dump: options, and perhaps a description of tensors that lie in raw binary files.
//
//   {"op": "kda", "scale": 0.125,
//    "tensors": {"q": {"file": "q.bin", "dtype": "bf16", "shape": [1, 64, 2, 128]}}}
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "verify/formats/files/stored.h"

namespace fla_verify {

// Opens a file by its path from the description's folder, if it exists.
using OpenBeside = std::function<std::optional<Source>(const std::string& path)>;

// `stem` is the description's own name, less its extension. With `lines`, the text is JSON Lines. A report
// of ours gives an empty dump. Throws InputError.
Dump list_description(std::string_view text, const std::string& stem, bool lines, const OpenBeside& open);

}  // namespace fla_verify
