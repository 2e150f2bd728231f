// The formats that a dump may be in, besides safetensors. These throw InputError.
#pragma once

#include <optional>

#include "verify/formats/files/stored.h"

namespace fla_verify {

// NumPy's .npy: one tensor with an empty name; or one value, for a string or None. Nothing for any other
// array of objects, which is a pickle. Records are skipped with a note under `label`.
std::optional<Dump> list_npy(const Source& source, const std::string& label);

// A zip archive's files, each unpacked only when it is read.
Sources list_zip(const Source& archive);

// Opens a file by its path from the description's folder, if it exists.
using OpenBeside = std::function<std::optional<Source>(const std::string& path)>;

// A JSON file: options, and perhaps a description of tensors that lie in raw binary files.
//
//   {"op": "kda", "scale": 0.125,
//    "tensors": {"q": {"file": "q.bin", "dtype": "bf16", "shape": [1, 64, 2, 128]}}}
//
// `stem` is its own name, less its extension. With `lines`, it is JSON Lines. A report of ours gives nothing.
Dump list_description(std::string_view text, const std::string& stem, bool lines, const OpenBeside& open);

// Hidden files and those below a hidden folder, and backups whose names end in "~".
bool is_ignored(const std::filesystem::path& relative);

// Whether a file in no format of dumps is plainly something else, such as a log, a script or a picture. Any
// other may hold results that were meant to be judged.
bool is_document(const std::filesystem::path& name, const Source& source);

// The paths from `folder` of all that lies below it and is neither a folder nor ignored. Links to folders are
// followed.
std::vector<std::filesystem::path> paths_below(const std::filesystem::path& folder);

}  // namespace fla_verify
