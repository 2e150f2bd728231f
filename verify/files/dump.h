// Dumps as people save them: safetensors, .npy, .npz, torch.save files, raw binary with a JSON description,
// and folders or zip archives of these. Nothing in a dump is ever executed.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "verify/files/stored.h"

namespace fla_verify {

// Lists torch.save files, all at once because starting torch is slow. It gets each with the name that
// errors should call it, and returns their dumps under those names.
using TorchReader = std::function<std::map<std::string, Dump>(const Sources& files)>;

// Each readable file's dump, by its relative path; a single file is listed by its name. A file that holds
// one bare array gives it the empty name.
using DumpFiles = std::map<std::string, Dump>;

// These throw InputError. In a folder, hidden files and those with other extensions are passed over.
DumpFiles list_dump_files(const std::filesystem::path& path, const TorchReader& torch);
Dump list_dump(const Source& source, const std::string& name, const TorchReader& torch);

// One dump of several files, each under its path less the extension: "inputs.q". A single file's names stay
// as they are.
Dump merge_files(const DumpFiles& files);

}  // namespace fla_verify
