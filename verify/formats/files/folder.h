// The files in a folder of dumps, and which of them may be left unread.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "verify/formats/files/io.h"

namespace fla_verify {

// Hidden files and those below a hidden folder, and backups whose names end in "~".
bool is_ignored(const std::filesystem::path& relative);

// Whether a file in no format of dumps is plainly something else, such as a log, a script or a picture. Any
// other may hold results that were meant to be judged.
bool is_document(const std::filesystem::path& name, const Source& source);

// The paths from `folder` of all that lies below it and is neither a folder nor ignored. Links to folders are
// followed. Throws InputError.
std::vector<std::filesystem::path> paths_below(const std::filesystem::path& folder);

}  // namespace fla_verify
